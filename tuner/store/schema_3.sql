-- JSON: with several kernels, each one's median time by its name, summed over all repetitions.
ALTER TABLE trials ADD COLUMN launch_ms TEXT NOT NULL DEFAULT '{}';
ALTER TABLE finalists ADD COLUMN launch_ms TEXT NOT NULL DEFAULT '{}';
