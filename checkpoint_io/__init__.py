"""How state is stored. A plugin describes its pieces through layouts, and `CheckpointIO` does the rest."""

from typing import TYPE_CHECKING

from booster.checkpoint_io.lazy import lazy_exports

if TYPE_CHECKING:
    from booster.checkpoint_io.api.checkpoint_io import CheckpointIO
    from booster.checkpoint_io.api.standalone import save_pretrained
    from booster.checkpoint_io.core.monitor import CheckpointReport
    from booster.checkpoint_io.errors import (
        CheckpointDamagedError,
        CheckpointError,
        CheckpointMismatchError,
        CheckpointMissingError,
        CheckpointTimeoutError,
    )
    from booster.checkpoint_io.layouts.layout import Layouts, ModelLayout, OptimizerLayout
    from booster.checkpoint_io.layouts.pieces import Piece
    from booster.checkpoint_io.layouts.stateful import PerRank
    from booster.checkpoint_io.manager.manager import CheckpointManager
    from booster.checkpoint_io.tools.read import read_tensors
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "booster.checkpoint_io.api.checkpoint_io": ("CheckpointIO",),
            "booster.checkpoint_io.api.standalone": ("save_pretrained",),
            "booster.checkpoint_io.core.monitor": ("CheckpointReport",),
            "booster.checkpoint_io.errors": (
                "CheckpointDamagedError",
                "CheckpointError",
                "CheckpointMismatchError",
                "CheckpointMissingError",
                "CheckpointTimeoutError",
            ),
            "booster.checkpoint_io.layouts.layout": ("Layouts", "ModelLayout", "OptimizerLayout"),
            "booster.checkpoint_io.layouts.pieces": ("Piece",),
            "booster.checkpoint_io.layouts.stateful": ("PerRank",),
            "booster.checkpoint_io.manager.manager": ("CheckpointManager",),
            "booster.checkpoint_io.tools.read": ("read_tensors",),
        },
    )

__all__ = [
    "CheckpointDamagedError",
    "CheckpointError",
    "CheckpointIO",
    "CheckpointManager",
    "CheckpointMismatchError",
    "CheckpointMissingError",
    "CheckpointReport",
    "CheckpointTimeoutError",
    "Layouts",
    "ModelLayout",
    "OptimizerLayout",
    "PerRank",
    "Piece",
    "read_tensors",
    "save_pretrained",
]
