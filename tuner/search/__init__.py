"""The Optuna study, samplers, run-off and replay. The only importer of optuna."""
