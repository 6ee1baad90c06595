PRAGMA application_id = 1129075790;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE devices (
    id TEXT PRIMARY KEY,          -- one model of device, under any driver
    name TEXT NOT NULL,
    vendor TEXT NOT NULL,
    kind TEXT NOT NULL,           -- cpu, apu or dgpu, or empty where another tuner measured it
    architecture TEXT NOT NULL,
    limits TEXT NOT NULL          -- JSON
);
INSERT INTO "devices" VALUES('5565bb01ae25','AMD EPYC','AMD','cpu','haswell','{"compute_units": 2, "vector_width": 8, "max_group_size": 4096, "local_memory": 524288, "constant_memory": 524288, "global_memory": 23126052864, "cache": 33554432, "max_buffer": 8589934592, "max_group_shape": [4096, 4096, 4096], "max_image": [16384, 16384], "float64": true, "memory": {"copy": 23126052864, "map": 23126052864, "pinned": 23126052864, "alloc_host": 23126052864, "use_host": 23126052864, "svm_coarse": 23126052864, "svm_fine": 23126052864}}');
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
INSERT INTO "finalists" VALUES(1,1,1,'{"A": 0, "B": 0}','7d9010a601d1db4a-2b19bc90d9ea8b12','ok','',0.001302,0.0,0.001302,0.0,'[[0.0, 0.001934, 0.0], [0.0, 0.001543, 0.0]]',0.001272,0.001342,1);
INSERT INTO "finalists" VALUES(2,1,1,'{"A": 38, "B": 37}','7d9010a601d1db4a-2b19bc90d9ea8b12','ok','',0.001362,0.0,0.001362,0.0,'[[0.0, 0.015429, 0.0], [0.0, 0.001273, 0.0]]',0.001312,0.001442,0);
CREATE TABLE probes (
    id INTEGER PRIMARY KEY,
    device_id TEXT NOT NULL REFERENCES devices (id),
    driver TEXT NOT NULL,
    started TEXT NOT NULL DEFAULT (datetime('now')),
    figures TEXT NOT NULL         -- JSON, as `cltune probe --json` prints it under that name
);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    search_id INTEGER NOT NULL REFERENCES searches (id),
    started TEXT NOT NULL DEFAULT (datetime('now')),
    fresh INTEGER NOT NULL,       -- 1: later runs do not resume from trials before this one
    timeout_s REAL NOT NULL,
    check_key TEXT NOT NULL       -- of the reference and the tolerance
);
INSERT INTO "runs" VALUES(1,1,'2026-12-25 19:16:18',0,30.0,'78c07c82ecc06421');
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
INSERT INTO "searches" VALUES(1,'many','c84038b269995858','5565bb01ae25','Portable Computing Language 3.1+debian','n=1000','float32','kernel',NULL,8000.0);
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
INSERT INTO "trials" VALUES(1,1,1,'{"A": 0, "B": 0}','7d9010a601d1db4a-2b19bc90d9ea8b12','ok','',0.001303,0.0,0.001303,0.0,'[[0.0, 0.002454, 0.0], [0.0, 0.006452, 0.0]]');
INSERT INTO "trials" VALUES(2,1,1,'{"A": 38, "B": 37}','7d9010a601d1db4a-2b19bc90d9ea8b12','ok','',0.011491,0.0,0.011491,0.0,'[[0.0, 0.002906, 0.0], [0.0, 0.001893, 0.0]]');
CREATE INDEX runs_by_search ON runs (search_id);
CREATE INDEX trials_by_time ON trials (search_id, status, time_ms);
CREATE INDEX finalists_by_config ON finalists (search_id, config);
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
COMMIT;
