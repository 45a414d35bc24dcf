"""Carrying out a `SaveRequest` on all ranks. Start at `pipeline.save`."""
