"""Booster's checkpoints in other libraries' training loops. Each module imports its library."""
