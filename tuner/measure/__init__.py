"""Workers, test data, verification and timing: turns a plan into a trial."""
