"""The memory tier: the newest state of a run, in shared memory that outlives its processes."""
