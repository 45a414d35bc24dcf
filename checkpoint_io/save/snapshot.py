"""The tensors that a save writes: the live ones, or copies that let training go on."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from booster.checkpoint_io.core.torch_internals import tensor_version
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.rank_plan import PieceKey
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.save.staging import Stages
from booster.checkpoint_io.storage.base import OnProgress


class Snapshot:
    """The live tensors, for a save during which training waits."""

    def __init__(self, request: SaveRequest) -> None:
        self.pieces = request.pieces()

    def reading(self) -> AbstractContextManager[None]:
        """Surrounds any look at the tensors' values before they are staged."""
        return nullcontext()

    def verify(self) -> None:
        """Raise if the values may have changed since the save was called. It is called before the commit."""

    def close(self) -> None:
        """Called when a background save to the disk ends, or any background save fails."""


class StagedSnapshot(Snapshot):
    """For `use_async=True`: the tensors are copied before the call returns."""

    holds_up_training = True
    """Whether the call waits for `stage`."""

    def __init__(self, request: SaveRequest, stager: Stages, folder: Path | None) -> None:
        """The copies go to a file in `folder`, or to memory without one."""
        super().__init__(request)
        self._stager, self._folder = stager, folder
        self._mapped_versions: dict[Piece, int] = {}

    def stage(self, needed: Mapping[PieceKey, int], on_progress: OnProgress) -> None:
        """Copy the pieces that the plan needs from this rank. Each comes with its offset in its file."""
        pieces = {key: self.pieces[key] for key in needed}
        self._freeze_mapped(pieces.values())
        self.pieces = self._stager.stage(pieces, needed, on_progress, self._folder)

    def verify_copies(self) -> None:
        """Raise if the staged copies may not have the values of the call."""

    def _freeze_mapped(self, pieces: Iterable[Piece]) -> None:
        """State that is offloaded to a file is not copied. Its owner leaves it unchanged instead."""
        for piece in pieces:
            if piece.on_disk is not None:
                piece.on_disk.freeze()
                self._mapped_versions[piece] = tensor_version(piece.view)

    def verify(self) -> None:
        for piece, version in self._mapped_versions.items():
            if tensor_version(piece.view) != version:
                raise CheckpointError(
                    f"'{piece.name}' lies on the disk, and was changed while a background save was reading it, so "
                    "nothing was saved. Call booster.wait() before editing offloaded state."
                )
