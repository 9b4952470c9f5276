"""A run: its configuration, round loop, checkpoints and monitoring."""
