"""A run's folder: its format, checkpoints, logs and model card. docs/runs.md describes it."""
