"""The search: optimizer, scheduler, run-off, batches and replay."""
