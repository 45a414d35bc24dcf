"""The directory of a run's checkpoints: listing, pruning and mirroring them."""
