SELECT device, size, objective, time_ms, config FROM best WHERE space = 'convolution';

SELECT config ->> 'memory_in' AS strategy, min(upload_ms)
FROM trials WHERE status = 'ok' GROUP BY strategy;

SELECT best.config ->> 'vec' AS vec, best.config, best.size
FROM best JOIN searches ON searches.id = best.search_id
WHERE best.space = :space AND best.device_id = :device AND best.dtype = :dtype
  AND best.objective = 'call'
ORDER BY best.size != :size, max(bytes / :bytes, :bytes / bytes), NOT confirmed, search_id DESC
LIMIT 1;
