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
