"""`CheckpointManager`, which decides when a run saves, resumes and stops."""
