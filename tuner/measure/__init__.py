"""Worker processes, verification and timing: plan to trial."""
