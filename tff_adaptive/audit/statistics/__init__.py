"""The statistics of the audit, which know nothing of a run."""
