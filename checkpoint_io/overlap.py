"""The time between a save call and the next optimizer step, in which weights and optimizer state are copied.

Nothing should change them in that time. If something does, and that shows in torch's count of in-place edits or in a
few sampled values, the save fails before it commits, and later saves copy that tensor at once.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from booster.checkpoint_io.draft import TensorSet
from booster.checkpoint_io.errors import CheckpointError, listing
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.shares import PieceKey
from booster.checkpoint_io.torch_internals import edit_count, untraced

SAMPLES = 4

_open: list["Window"] = []
_unruly: set[tuple[str, str]] = set()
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
    """Construct it on the training thread. That copies what a forward pass may change, such as buffers."""

    def __init__(self, sets: Sequence[TensorSet], pieces: Mapping[PieceKey, Piece]) -> None:
        self.pieces = dict(pieces)
        """The `deferred` ones are still the live tensors."""
        self.deferred: set[PieceKey] = set()
        self._watched: list[tuple[PieceKey, torch.Tensor, int]] = []
        folders = [each.target.folder.name for each in sets]
        for key, piece in pieces.items():
            view, tensor = piece.view, sets[key[0]].stepped.get(piece.name)
            if piece.on_disk is not None or not piece.authoritative:
                continue
            if tensor is None or view.is_inference() or (folders[key[0]], piece.name) in _unruly:
                self.pieces[key] = replace(piece, view=view.to("cpu", copy=True))
            elif view.numel():
                self.deferred.add(key)
                self._watched += [(key, tensor, edit_count(tensor)), (key, view, edit_count(view))]
        self._folders = folders
        self._samples = _Samples({key: pieces[key].view for key in self.deferred})
        self._before = self._samples.take()
        self._copied, self._lock = threading.Event(), threading.Lock()
        self._changed: set[PieceKey] = set()
        self._closed = False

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

    def close(self) -> None:
        """The next step calls it, or the end of the writing, whichever comes first.

        Not the end of the copying: torch counts an edit only when it is over, and one may be under way just then.
        """
        self._copied.wait()
        with self._lock:
            if not self._closed:
                self._changed |= {key for key, tensor, count in self._watched if edit_count(tensor) != count}
                self._changed |= {key for key, value in self._samples.take().items() if value != self._before[key]}
                self._closed, self._watched, self._samples = True, [], _Samples({})
                _open.remove(self)

    def check(self) -> None:
        self.close()
        if self._changed:
            _unruly.update((self._folders[number], name) for number, name, _ in self._changed)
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
