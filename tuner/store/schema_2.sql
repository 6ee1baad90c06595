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
