CREATE TABLE devices (
    id TEXT PRIMARY KEY,          -- one model of device, under any driver
    name TEXT NOT NULL,
    vendor TEXT NOT NULL,
    kind TEXT NOT NULL,           -- cpu, apu or dgpu, or empty where another tuner measured it
    architecture TEXT NOT NULL,
    limits TEXT NOT NULL          -- JSON
);

-- Timings are comparable within one search, and only there.
CREATE TABLE searches (
    id INTEGER PRIMARY KEY,
    space TEXT NOT NULL,
    fingerprint TEXT NOT NULL,    -- of the source, its includes and the compiler options
    device_id TEXT NOT NULL REFERENCES devices (id),
    driver TEXT NOT NULL,
    size TEXT NOT NULL,           -- height=2048,width=2048,filter=7
    dtype TEXT NOT NULL,
    objective TEXT NOT NULL,
    flops REAL,
    bytes REAL,
    UNIQUE (space, device_id, fingerprint, driver, size, dtype, objective)
);

-- One start of a search.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    search_id INTEGER NOT NULL REFERENCES searches (id),
    started TEXT NOT NULL DEFAULT (datetime('now')),
    fresh INTEGER NOT NULL,       -- 1: later runs do not resume from trials before this one
    timeout_s REAL NOT NULL,
    check_key TEXT NOT NULL       -- of the reference and the tolerance
);
CREATE INDEX runs_by_search ON runs (search_id);

CREATE TABLE trials (
    id INTEGER PRIMARY KEY,
    search_id INTEGER NOT NULL REFERENCES searches (id),
    run_id INTEGER NOT NULL REFERENCES runs (id),
    config TEXT NOT NULL,         -- JSON, with sorted keys
    plan_key TEXT NOT NULL,       -- of the generated source and the launches
    status TEXT NOT NULL,
    message TEXT NOT NULL,
    time_ms REAL,                 -- medians, NULL after a failure
    upload_ms REAL,
    kernel_ms REAL,
    download_ms REAL,
    samples TEXT NOT NULL         -- JSON: [upload_ms, kernel_ms, download_ms] for each run
);
CREATE INDEX trials_by_time ON trials (search_id, status, time_ms);

-- The entrants of each run-off.
CREATE TABLE finalists (
    id INTEGER PRIMARY KEY,
    search_id INTEGER NOT NULL REFERENCES searches (id),
    run_id INTEGER NOT NULL REFERENCES runs (id),
    config TEXT NOT NULL,
    plan_key TEXT NOT NULL,
    status TEXT NOT NULL,
    message TEXT NOT NULL,
    time_ms REAL,
    upload_ms REAL,
    kernel_ms REAL,
    download_ms REAL,
    samples TEXT NOT NULL,
    low_ms REAL,                  -- the 95% interval of time_ms
    high_ms REAL,
    won INTEGER NOT NULL          -- 1: it became or stayed the search's winner
);
CREATE INDEX finalists_by_config ON finalists (search_id, config);

-- What `cltune probe` measured.
CREATE TABLE probes (
    id INTEGER PRIMARY KEY,
    device_id TEXT NOT NULL REFERENCES devices (id),
    driver TEXT NOT NULL,
    started TEXT NOT NULL DEFAULT (datetime('now')),
    figures TEXT NOT NULL         -- JSON, as `cltune probe --json` prints it under that name
);

-- What may be served, the best first by rank: run-off winners from the newest back, and then the
-- fastest trials. A config that failed a run-off is out, until a later run finds it right.
CREATE VIEW winners AS
SELECT search_id, config, plan_key, time_ms, upload_ms, kernel_ms, download_ms, low_ms, high_ms,
       -id AS rank
FROM finalists AS own
WHERE won AND NOT EXISTS (
    SELECT 1 FROM finalists AS failed
    WHERE failed.search_id = own.search_id AND failed.config = own.config
      AND failed.status != 'ok' AND failed.run_id >= own.run_id
);

CREATE VIEW runners_up AS
SELECT id, search_id, config, plan_key, time_ms, upload_ms, kernel_ms, download_ms, time_ms AS rank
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
       searches.fingerprint, searches.device_id, searches.id AS search_id
FROM searches
JOIN devices ON devices.id = searches.device_id
LEFT JOIN finalists AS winner
    ON winner.id = (SELECT -min(rank) FROM winners WHERE search_id = searches.id)
LEFT JOIN trials AS trial
    ON trial.id = (SELECT id FROM runners_up WHERE search_id = searches.id ORDER BY rank LIMIT 1)
WHERE winner.id IS NOT NULL OR trial.id IS NOT NULL;
