"""What is kept on disk: a run's folder, checkpoints, logs, a model's record, and migrations."""
