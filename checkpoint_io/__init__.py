"""How state is stored. A plugin describes its pieces through layouts, and `CheckpointIO` does the rest."""

from booster.checkpoint_io.checkpoint_io import CheckpointIO
from booster.checkpoint_io.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointMismatchError,
    CheckpointMissingError,
    CheckpointTimeoutError,
)
from booster.checkpoint_io.layout import ModelLayout, OptimizerLayout
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.stateful import PerRank

__all__ = [
    "CheckpointDamagedError",
    "CheckpointError",
    "CheckpointIO",
    "CheckpointMismatchError",
    "CheckpointMissingError",
    "CheckpointTimeoutError",
    "ModelLayout",
    "OptimizerLayout",
    "PerRank",
    "Piece",
]
