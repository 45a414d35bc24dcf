"""The time between a save call and the next optimizer step, in which weights and optimizer state are copied.

Nothing should change them in that time. A tensor's first save is a trial: it is copied before the call returns, and
only watched. A change shows in torch's count of in-place edits or in a few sampled values. After one, that tensor is
always copied at once, and unless it was a trial, the save fails before it commits.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from booster.checkpoint_io.draft import Draft
from booster.checkpoint_io.errors import CheckpointError, listing
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.shares import PieceKey
from booster.checkpoint_io.storage.url import relative
from booster.checkpoint_io.torch_internals import edit_count, untraced

SAMPLES = 4
SMALL = 16 << 10
"""Up to this many bytes, a copy costs no more than a sample."""

_open: list["Window"] = []
_quiet: dict[tuple[str, str], bool] = {}
"""For each tensor that has been watched, whether it has always kept still."""
os.register_at_fork(after_in_child=_open.clear)


@untraced
def before_step(*_: object) -> None:
    """Wait until the tensors may change."""
    for window in _open.copy():
        window.close()


@cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(before_step)


class Window:
    """Construct it on the training thread. That sorts the pieces, and clones the small ones."""

    def __init__(self, draft: Draft, pieces: Mapping[PieceKey, Piece]) -> None:
        self.pieces = dict(pieces)
        self.urgent: dict[PieceKey, Piece] = {}
        """These may change in a forward pass, so the caller copies them at once."""
        self.deferred: dict[PieceKey, tuple[str, str]] = {}
        """These are copied later. The values name them from one save to the next."""
        self._watched: list[tuple[PieceKey, torch.Tensor, int]] = []
        parts = [relative(s.target.folder, draft.root) if draft.root else s.target.kind for s in draft.sets]
        for key, piece in pieces.items():
            if piece.on_disk is not None or not piece.authoritative:
                continue
            view, tensor = piece.view, draft.sets[key[0]].stepped.get(piece.name)
            name = parts[key[0]], piece.name
            if view.nbytes <= SMALL:
                self.pieces[key] = replace(piece, view=view.clone())
            elif tensor is None or view.is_inference() or not _quiet.get(name, True):
                self.urgent[key] = piece
            else:
                if view is tensor:  # an assignment to its `.data` must not reach the save
                    self.pieces[key] = replace(piece, view=view.detach())
                self.deferred[key] = name
                self._watched += [(key, tensor, edit_count(tensor)), (key, view, edit_count(view))]
        self.on_trial = any(name not in _quiet for name in self.deferred.values())
        self._samples = _Samples({key: self.pieces[key].view for key in self.deferred})
        self._before = self._samples.take()
        self._copied, self._lock = threading.Event(), threading.Lock()
        self._changed: set[PieceKey] = set()
        self._abandoned = False

    def open(self) -> None:
        _hook_all_optimizers()
        _open.append(self)

    def compare(self, copies: Mapping[PieceKey, Piece]) -> None:
        """This catches a change that was undone again after the copy."""
        samples = _Samples({key: piece.view for key, piece in copies.items()}).take()
        self._changed |= {key for key, value in samples.items() if value != self._before[key]}
        self.release()

    def release(self) -> None:
        """The copying has ended, well or not."""
        self._copied.set()

    def abandon(self) -> None:
        """For when the copying may never begin. If it does, the save fails."""
        self._abandoned = True
        self.release()
        self.close()

    def close(self) -> None:
        """The next step calls it, or the end of the writing, whichever comes first.

        Not the end of the copying: torch counts an edit only when it is over, and one may be under way just then.
        """
        self._copied.wait()
        with self._lock:
            if self not in _open:
                return
            abandoned, self._abandoned = self._abandoned, True  # until the tensors have been looked at
            try:
                self._changed |= {key for key, tensor, count in self._watched if edit_count(tensor) != count}
                self._changed |= {key for key, value in self._samples.take().items() if value != self._before[key]}
                self._abandoned = abandoned
            finally:
                self._watched, self._samples = [], _Samples({})
                _open.remove(self)

    def check(self) -> None:
        self.close()
        if self._abandoned:
            raise CheckpointError("The save was interrupted, so nothing was saved. Save again.")
        _quiet.update(dict.fromkeys(self.deferred.values(), True))
        _quiet.update({self.deferred[key]: False for key in self._changed})
        if self._changed and not self.on_trial:
            names = listing(sorted({f"'{name}'" for _, name, _ in self._changed}), 4)
            raise CheckpointError(
                f"{names} changed between the save call and the next optimizer step, so nothing was saved. Later saves "
                "will copy such tensors at once. To spare this one, make the change before saving, or after wait()."
            )


class _Samples:
    """A few elements of each tensor, from its first to its last, fetched in one operation for each device and type."""

    def __init__(self, tensors: Mapping[PieceKey, torch.Tensor]) -> None:
        self._groups: dict[tuple[torch.device, torch.dtype], dict[PieceKey, torch.Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            # Along the diagonal, as that is the same elements whatever the strides.
            stride = sum(
                (size - 1) // (SAMPLES - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            self._groups[tensor.device, tensor.dtype][key] = tensor.as_strided((SAMPLES,), (stride,))

    def take(self) -> dict[PieceKey, bytes]:
        taken: dict[PieceKey, bytes] = {}
        for (_, dtype), views in self._groups.items():
            data, size = (
                torch.cat(list(views.values())).cpu().view(torch.uint8).numpy().tobytes(),
                SAMPLES * dtype.itemsize,
            )
            taken |= {key: data[number * size : (number + 1) * size] for number, key in enumerate(views)}
        return taken
