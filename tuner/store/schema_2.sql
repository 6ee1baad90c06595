-- What a range search ends with. Its trials are stored as searches of single sizes.
CREATE TABLE rules (
    id INTEGER PRIMARY KEY,
    space TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    device_id TEXT NOT NULL REFERENCES devices (id),
    driver TEXT NOT NULL,
    sizes TEXT NOT NULL,          -- m=1..4096,n=1..4096,k=64
    dtype TEXT NOT NULL,
    objective TEXT NOT NULL,
    configs TEXT NOT NULL,        -- JSON: a list of configs
    tree TEXT NOT NULL,           -- JSON: a decision tree, whose leaves hold indices into configs
    share REAL,                   -- of each size's own best speed, on held-out sizes
    UNIQUE (space, device_id, fingerprint, driver, sizes, dtype, objective)
);

-- How a search's winner moves arrays from `Tuned.empty` fastest.
CREATE TABLE direct_winners (
    search_id INTEGER PRIMARY KEY REFERENCES searches (id),
    config TEXT NOT NULL,         -- JSON: the winner's kernel, with other strategies and chunks
    time_ms REAL NOT NULL,
    upload_ms REAL NOT NULL,
    kernel_ms REAL NOT NULL,
    download_ms REAL NOT NULL
);

-- What a search on two devices ends with: a row for each kind of caller.
CREATE TABLE shares (
    key TEXT PRIMARY KEY,         -- of the source, the devices, their configs, the size and the arrays
    space TEXT NOT NULL,
    devices TEXT NOT NULL,
    size TEXT NOT NULL,
    dtype TEXT NOT NULL,
    arrays TEXT NOT NULL,         -- ordinary, new results or direct
    share REAL NOT NULL,          -- the first device's part of the rows, from 0 to 1
    time_ms REAL NOT NULL
);

-- JSON: the user's own figures by name. Where energy was measured, also energy_j and watts.
ALTER TABLE trials ADD COLUMN metrics TEXT NOT NULL DEFAULT '{}';
ALTER TABLE finalists ADD COLUMN metrics TEXT NOT NULL DEFAULT '{}';

-- The views of format 1, each with the metrics as its last column.
DROP VIEW best;
DROP VIEW runners_up;
DROP VIEW winners;

-- What may be served, the best first by rank: run-off winners from the newest back, and then the
-- fastest trials. A config that failed a run-off is out, until a later run finds it right.
CREATE VIEW winners AS
SELECT search_id, config, plan_key, time_ms, upload_ms, kernel_ms, download_ms, low_ms, high_ms,
       -id AS rank, metrics
FROM finalists AS own
WHERE won AND NOT EXISTS (
    SELECT 1 FROM finalists AS failed
    WHERE failed.search_id = own.search_id AND failed.config = own.config
      AND failed.status != 'ok' AND failed.run_id >= own.run_id
);

CREATE VIEW runners_up AS
SELECT id, search_id, config, plan_key, time_ms, upload_ms, kernel_ms, download_ms, time_ms AS rank,
       metrics
FROM trials AS own
WHERE status = 'ok' AND NOT EXISTS (
    SELECT 1 FROM finalists AS failed
    WHERE failed.search_id = own.search_id AND failed.config = own.config
      AND failed.status != 'ok' AND failed.run_id >= own.run_id
);

-- One row for each search. `confirmed` is 0 where no run-off has ended yet.
CREATE VIEW best AS
SELECT searches.space, devices.name AS device, devices.kind, searches.driver, searches.size,
       searches.dtype, searches.objective,
       ifnull(winner.config, trial.config) AS config,
       ifnull(winner.time_ms, trial.time_ms) AS time_ms, winner.low_ms, winner.high_ms,
       ifnull(winner.upload_ms, trial.upload_ms) AS upload_ms,
       ifnull(winner.kernel_ms, trial.kernel_ms) AS kernel_ms,
       ifnull(winner.download_ms, trial.download_ms) AS download_ms,
       winner.id IS NOT NULL AS confirmed,
       searches.fingerprint, searches.device_id, searches.id AS search_id,
       ifnull(winner.metrics, trial.metrics) AS metrics
FROM searches
JOIN devices ON devices.id = searches.device_id
LEFT JOIN finalists AS winner
    ON winner.id = (SELECT -min(rank) FROM winners WHERE search_id = searches.id)
LEFT JOIN trials AS trial
    ON trial.id = (SELECT id FROM runners_up WHERE search_id = searches.id ORDER BY rank LIMIT 1)
WHERE winner.id IS NOT NULL OR trial.id IS NOT NULL;
