"""`CheckpointIO`, which checks a call's arguments and runs one save or load."""
