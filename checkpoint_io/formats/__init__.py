"""The files of a checkpoint: their names, their contents, and reading them in one process."""
