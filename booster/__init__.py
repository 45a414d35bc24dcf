"""Train PyTorch models under any parallelism, with checkpoints that move between them."""

from typing import TYPE_CHECKING

from booster import plugins as plugins
from booster.checkpoint_io.lazy import lazy_exports
from booster.checkpoint_io.version import LIBRARY_VERSION

if TYPE_CHECKING:
    from booster.booster import Booster
    from booster.checkpoint_io import (
        CheckpointDamagedError,
        CheckpointError,
        CheckpointManager,
        CheckpointMismatchError,
        CheckpointMissingError,
        CheckpointReport,
        CheckpointTimeoutError,
        PerRank,
        read_tensors,
        save_pretrained,
    )
    from booster.colossalai_names import (
        CosineAnnealingWarmupLR,
        DPPluginBase,
        GeneralCheckpointIO,
        HybridAdam,
        LazyInitContext,
        LinearWarmupLR,
        disable_existing_loggers,
        get_accelerator,
        get_current_device,
        get_dist_logger,
    )
    from booster.coordinator import DistCoordinator
    from booster.launchers import launch, launch_from_openmpi, launch_from_slurm, launch_from_torch
    from booster.planner.api import plan
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "booster.booster": ("Booster",),
            "booster.checkpoint_io": (
                "CheckpointDamagedError",
                "CheckpointError",
                "CheckpointManager",
                "CheckpointMismatchError",
                "CheckpointMissingError",
                "CheckpointReport",
                "CheckpointTimeoutError",
                "PerRank",
                "read_tensors",
                "save_pretrained",
            ),
            "booster.colossalai_names": (
                "CosineAnnealingWarmupLR",
                "DPPluginBase",
                "GeneralCheckpointIO",
                "HybridAdam",
                "LazyInitContext",
                "LinearWarmupLR",
                "disable_existing_loggers",
                "get_accelerator",
                "get_current_device",
                "get_dist_logger",
            ),
            "booster.coordinator": ("DistCoordinator",),
            "booster.launchers": ("launch", "launch_from_openmpi", "launch_from_slurm", "launch_from_torch"),
            "booster.planner.api": ("plan",),
        },
    )

__version__ = LIBRARY_VERSION

__all__ = [
    "Booster",
    "CheckpointDamagedError",
    "CheckpointError",
    "CheckpointManager",
    "CheckpointMismatchError",
    "CheckpointMissingError",
    "CheckpointReport",
    "CheckpointTimeoutError",
    "CosineAnnealingWarmupLR",
    "DPPluginBase",
    "DistCoordinator",
    "GeneralCheckpointIO",
    "HybridAdam",
    "LazyInitContext",
    "LinearWarmupLR",
    "PerRank",
    "disable_existing_loggers",
    "get_accelerator",
    "get_current_device",
    "get_dist_logger",
    "launch",
    "launch_from_openmpi",
    "launch_from_slurm",
    "launch_from_torch",
    "plan",
    "read_tensors",
    "save_pretrained",
]
