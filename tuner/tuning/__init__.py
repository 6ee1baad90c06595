"""The public searches, with their optimizer, scheduler and run-off. Also `check` and `replay`."""
