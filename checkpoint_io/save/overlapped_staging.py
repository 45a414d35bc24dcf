"""`use_async="overlap"`: copying weights and optimizer state while the next forward and backward pass run.

Only an optimizer's step should change those tensors, so the next step waits for the copy. To be safe, they are watched
until then, through torch's version counter and a few sampled values. The first save of a tensor is a warm-up, in which
the call waits for the copy. A tensor that is seen to change is copied eagerly from then on, and unless that save was a
warm-up, it fails before it commits.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from booster.checkpoint_io.core.monitor import Monitor
from booster.checkpoint_io.core.streams import Fence
from booster.checkpoint_io.core.torch_internals import disable_dynamo, tensor_version
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError, join_truncated
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.rank_plan import PieceKey
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.save.snapshot import StagedSnapshot
from booster.checkpoint_io.save.staging import Stager, Stages
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.remote import relative

SAMPLES = 4
SMALL_BYTES = 16 << 10
"""A tensor up to this size is cloned at once, which costs no more than sampling it."""

WatchHistory = dict[tuple[str, str], bool]
"""For each tensor that has been watched, by its set's folder and its name: whether it has always stayed unchanged."""


class StepGuard:
    """Makes every optimizer in the process wait for the overlapped copies in flight, before it steps."""

    def __init__(self) -> None:
        self.snapshots: set[OverlappedSnapshot] = set()
        self._hook: RemovableHandle | None = None

    def guard(self, snapshot: "OverlappedSnapshot") -> None:
        self.snapshots.add(snapshot)
        if self._hook is None:
            self._hook = register_optimizer_step_pre_hook(self.before_step)

    @disable_dynamo
    def before_step(self, *_: object) -> None:
        for snapshot in self.snapshots.copy():
            snapshot.before_step()

    def remove_hook(self) -> None:
        """Only the training thread may call this, because a step on that thread iterates over torch's hooks."""
        hook, self._hook = self._hook, None
        if hook is not None:
            hook.remove()


class OverlappedSnapshot(StagedSnapshot):
    def __init__(
        self,
        request: SaveRequest,
        stager: Stages,
        folder: Path | None,
        monitor: Monitor,
        history: WatchHistory,
        guard: StepGuard,
    ) -> None:
        """Construct it on the training thread. It sorts the pieces by when they are copied, and clones small ones."""
        super().__init__(request, stager, folder)
        self._monitor, self._history, self._guard = monitor, history, guard
        self._eager: dict[PieceKey, Piece] = {}
        self._deferred: dict[PieceKey, tuple[str, str]] = {}
        """The pieces that are copied in the background, each with its key in the history."""
        self._versions: list[tuple[PieceKey, torch.Tensor, int]] = []
        folders = [relative(s.target.folder, request.root) if request.root else s.target.kind for s in request.sets]
        for key, piece in list(self.pieces.items()):
            if piece.on_disk is not None or not piece.authoritative:
                continue
            view, tensor = piece.view, request.sets[key[0]].optimizer_updated.get(piece.name)
            name = folders[key[0]], piece.name
            if view.nbytes <= SMALL_BYTES:
                self.pieces[key] = replace(piece, view=view.clone())
            elif tensor is None or view.is_inference() or not history.get(name, True):
                self._eager[key] = piece  # A forward pass may change it.
            else:
                if view is tensor:  # An assignment to its `.data` must not reach the save.
                    self.pieces[key] = replace(piece, view=view.detach())
                self._deferred[key] = name
                self._versions += [(key, tensor, tensor_version(tensor)), (key, view, tensor_version(view))]
        self.is_warmup = any(name not in history for name in self._deferred.values())
        self._samples = _Samples({key: self.pieces[key].view for key in self._deferred})
        self._samples_at_call = self._samples.copy()
        self._samples_of_copies: dict[PieceKey, bytes] = {}
        self._fence = Fence(piece.view for piece in self.pieces.values())
        self._changed: set[PieceKey] = set()
        self._watching, self._is_staged, self._abandoned = True, False, False
        self._copy_ended, self._lock = threading.Event(), threading.Lock()

    def stage_eager(self, comm: Communicator, stager: Stager) -> None:
        """On the training thread, copy what cannot wait, into a `stager` of its own. Agree on any warm-up."""
        self._freeze_mapped(self.pieces.values())
        if self._eager:
            self.pieces |= stager.stage(self._eager, {}, comm.on_progress, self._folder)
            self._eager = {}
        self.holds_up_training = self.is_warmup = comm.broadcast(any(comm.gather(self.is_warmup)))

    def reading(self) -> AbstractContextManager[None]:
        self._fence.wait()
        return self._fence.on_copy_streams()

    def stage(self, needed: Mapping[PieceKey, int], on_progress: OnProgress) -> None:
        self.pieces = {key: self.pieces[key] for key in needed}
        # The small clones leave the device too, so that the write does not queue behind the training that follows.
        left = {key: piece for key, piece in self.pieces.items() if key in self._deferred or not piece.view.is_cpu}
        copies = self._stager.stage(
            left if isinstance(self._stager, Stager) else self.pieces, needed, on_progress, self._folder, self._fence
        )
        self.pieces |= copies
        # Sampling the copies catches a change that is undone again before the next step.
        self._samples_of_copies = _Samples({key: copies[key].view for key in copies.keys() & self._deferred}).take()
        self._is_staged = True
        self._copy_ended.set()

    def before_step(self) -> None:
        if not self._copy_ended.is_set():
            started = time.perf_counter()
            self._copy_ended.wait()
            self._monitor.training_waited(time.perf_counter() - started)
        self._stop_watching()

    def _look_for_changes(self) -> None:
        """The caller holds the lock."""
        self._changed |= {key for key, tensor, version in self._versions if tensor_version(tensor) != version}
        with self._fence.on_callers_streams():  # An edit that is queued there must be over.
            at_call, now = self._samples_at_call.take(), self._samples.take()
        for samples in (self._samples_of_copies, now):
            self._changed |= {key for key, value in samples.items() if value != at_call[key]}

    def _stop_watching(self) -> None:
        """Compare the live tensors once more, at the next step or the end of the write, whichever comes first.

        The end of the copy would be too early: torch counts an edit when it is over, and one may be under way then.
        """
        with self._lock:
            if not self._watching:
                return
            try:
                self._look_for_changes()
                if self._is_staged:
                    self._history.update({name: self._history.get(name, True) for name in self._deferred.values()})
                    self._history.update({self._deferred[key]: False for key in self._changed})
            except BaseException:
                self._abandoned = True  # The tensors cannot be compared later, so the save must not commit.
                raise
            finally:
                self._watching, self._versions, self._samples = False, [], _Samples({})
                self._guard.snapshots.discard(self)

    def abandon(self) -> None:
        """Called if the call is interrupted, so that the copy may never begin. If it does begin, the save fails."""
        self._abandoned = True
        self.close()

    def verify_copies(self) -> None:
        """The tensors stay watched, so that those that a forward pass changes are known by the next save."""
        with self._lock:
            if self._watching and not self.is_warmup:
                self._look_for_changes()
        self._raise_if_spoiled()

    def verify(self) -> None:
        self._stop_watching()
        super().verify()
        self._raise_if_spoiled()

    def _raise_if_spoiled(self) -> None:
        if self._abandoned:
            raise CheckpointError("The save was interrupted, so nothing was saved. Save again.")
        if self._changed and not self.is_warmup:
            names = join_truncated(sorted({f"'{name}'" for _, name, _ in self._changed}), 4)
            raise CheckpointError(
                f"{names} changed between the save call and the next optimizer step, so nothing was saved. Later saves "
                "will copy such tensors at once. To spare this one, make the change before saving, or after wait()."
            )

    def close(self) -> None:
        self._copy_ended.set()
        self._stop_watching()


class _Samples:
    """A few elements of each tensor, from its first to its last, fetched in one operation for each device and type."""

    def __init__(self, tensors: Mapping[PieceKey, torch.Tensor]) -> None:
        self._groups: dict[tuple[torch.device, torch.dtype], dict[PieceKey, torch.Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            # The samples lie on the diagonal, so that they are the same elements whatever the strides.
            stride = sum(
                (size - 1) // (SAMPLES - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            self._groups[tensor.device, tensor.dtype][key] = tensor.as_strided((SAMPLES,), (stride,))

    def copy(self) -> "_Samples":
        """The present values. They stay on their devices, so that the host does not wait."""
        copied = _Samples({})
        for kind, views in self._groups.items():
            copied._groups[kind] = dict(zip(views, torch.cat(list(views.values())).split(SAMPLES), strict=True))
        return copied

    def take(self) -> dict[PieceKey, bytes]:
        taken: dict[PieceKey, bytes] = {}
        for (_, dtype), views in self._groups.items():
            data, size = (
                torch.cat(list(views.values())).cpu().view(torch.uint8).numpy().tobytes(),
                SAMPLES * dtype.itemsize,
            )
            taken |= {key: data[number * size : (number + 1) * size] for number, key in enumerate(views)}
        return taken
