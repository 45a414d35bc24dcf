"""Work on checkpoints in one process, with no model: what the command line and `read_tensors` do."""
