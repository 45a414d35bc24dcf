"""Train PyTorch models under any parallelism, with checkpoints that move between them."""

from booster.booster import Booster
from booster.checkpoint_io import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointMismatchError,
    CheckpointMissingError,
    CheckpointTimeoutError,
    PerRank,
)
from booster.checkpoint_io.version import LIBRARY_VERSION
from booster.coordinator import DistCoordinator
from booster.launch import launch_from_torch
from booster.manager import CheckpointManager

__version__ = LIBRARY_VERSION

__all__ = [
    "Booster",
    "CheckpointDamagedError",
    "CheckpointError",
    "CheckpointManager",
    "CheckpointMismatchError",
    "CheckpointMissingError",
    "CheckpointTimeoutError",
    "DistCoordinator",
    "PerRank",
    "launch_from_torch",
]
