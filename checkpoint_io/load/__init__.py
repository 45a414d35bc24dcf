"""Carrying out `LoadRequest`s on all ranks. Start at `pipeline.load`."""
