"""The tensors that a save writes: the live ones, or copies that let training go on."""

import threading
from collections.abc import Iterable
from pathlib import Path

from booster.checkpoint_io.core.monitor import Monitor
from booster.checkpoint_io.core.torch_internals import tensor_version
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.rank_plan import PieceKey
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.save.staging import Stager


class Snapshot:
    """The live tensors, for a save during which training waits."""

    def __init__(self, request: SaveRequest) -> None:
        self.pieces = request.pieces()

    def verify(self) -> None:
        """Raise if the values may have changed since the save was called. It is called before the commit."""

    def close(self) -> None:
        """Called when the save ends, however it ends."""


class StagedSnapshot(Snapshot):
    """For `use_async=True`: the background thread copies the tensors while the caller waits."""

    def __init__(self, request: SaveRequest, stager: Stager, folder: Path | None, monitor: Monitor) -> None:
        """The copies go to a file in `folder`, or to memory without one."""
        super().__init__(request)
        self._stager, self._folder, self._monitor = stager, folder, monitor
        self._mapped_versions: dict[Piece, int] = {}
        self._copy_ended = threading.Event()
        self._staged = self._abandoned = False

    def hand_over(self) -> None:
        """Called on the training thread, just before the background thread starts."""

    def stage(self, comm: Communicator, needed: list[PieceKey]) -> None:
        """Copy the pieces that the plan needs from this rank."""
        pieces = {key: self.pieces[key] for key in needed}
        self._freeze_mapped(pieces.values())
        self.pieces = self._stager.stage(pieces, comm.on_progress, self._folder)
        comm.barrier()  # If any rank is out of memory, the call itself raises on all of them.

    def release_training(self) -> None:
        self._staged = True
        self._monitor.training_resumes()
        self._copy_ended.set()

    def _freeze_mapped(self, pieces: Iterable[Piece]) -> None:
        """State that is offloaded to a file is not copied. Its owner leaves it unchanged instead."""
        for piece in pieces:
            if piece.on_disk is not None:
                piece.on_disk.freeze()
                self._mapped_versions[piece] = tensor_version(piece.view)

    def wait_until_training_may_resume(self) -> bool:
        """Called on the training thread. Returns False if the save has failed, and the call should raise its error."""
        self._copy_ended.wait()
        return self._staged

    def abandon(self) -> None:
        """Called if the caller stops waiting, as on Ctrl-C. Training may then change what is not yet copied."""
        self._abandoned = not self._staged

    def verify(self) -> None:
        if self._abandoned:
            raise CheckpointError("The save was interrupted, so nothing was saved. Save again.")
        for piece, version in self._mapped_versions.items():
            if tensor_version(piece.view) != version:
                raise CheckpointError(
                    f"'{piece.name}' lies on the disk, and was changed while a background save was reading it, so "
                    "nothing was saved. Call booster.wait() before editing offloaded state."
                )

    def close(self) -> None:
        self._copy_ended.set()
