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
from booster.checkpoint_io.tools.reading import read_tensors
from booster.checkpoint_io.version import LIBRARY_VERSION
from booster.colossalai_names import HybridAdam, LazyInitContext
from booster.coordinator import DistCoordinator
from booster.launchers import launch, launch_from_openmpi, launch_from_slurm, launch_from_torch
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
    "HybridAdam",
    "LazyInitContext",
    "PerRank",
    "launch",
    "launch_from_openmpi",
    "launch_from_slurm",
    "launch_from_torch",
    "read_tensors",
]
