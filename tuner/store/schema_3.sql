-- JSON: with several kernels, each one's median time by its name, summed over all repetitions.
ALTER TABLE trials ADD COLUMN launch_ms TEXT NOT NULL DEFAULT '{}';
ALTER TABLE finalists ADD COLUMN launch_ms TEXT NOT NULL DEFAULT '{}';

-- As in format 2, with that column.
DROP VIEW runners_up;
DROP VIEW winners;

CREATE VIEW winners AS
SELECT search_id, config, plan_key, time_ms, upload_ms, kernel_ms, download_ms, low_ms, high_ms,
       -id AS rank, metrics, launch_ms
FROM finalists AS own
WHERE won AND NOT EXISTS (
    SELECT 1 FROM finalists AS failed
    WHERE failed.search_id = own.search_id AND failed.config = own.config
      AND failed.status != 'ok' AND failed.run_id >= own.run_id
);

CREATE VIEW runners_up AS
SELECT id, search_id, config, plan_key, time_ms, upload_ms, kernel_ms, download_ms, time_ms AS rank,
       metrics, launch_ms
FROM trials AS own
WHERE status = 'ok' AND NOT EXISTS (
    SELECT 1 FROM finalists AS failed
    WHERE failed.search_id = own.search_id AND failed.config = own.config
      AND failed.status != 'ok' AND failed.run_id >= own.run_id
);

-- The kernels of a user's own spaces: each search's first trial, and each that led for a time.
-- They are only ever shown as text, and never compiled.
CREATE TABLE sources (
    program_key TEXT PRIMARY KEY, -- the second part of a trial's plan_key
    source TEXT NOT NULL,
    options TEXT NOT NULL         -- of the compiler
);
