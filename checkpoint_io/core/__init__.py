"""Building blocks that know nothing of checkpoints' files: boxes, buffers, threads and monitoring."""
