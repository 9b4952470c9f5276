"""Settings, presets and defaults, and how they become the final settings of a run."""
