"""Copies of a rank's pieces in host memory that is kept from one background save to the next."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch

from booster.checkpoint_io.buffers import Buffer
from booster.checkpoint_io.fragments import PieceKey
from booster.checkpoint_io.geometry import range_boxes
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.workers import Job, Worker, run_jobs

_SLAB = 1 << 30
_STRIDE = 32 << 20
"""Bytes to a copy, so that threads can share one large tensor."""


class Arena:
    def __init__(self) -> None:
        self._slabs: list[Buffer] = []
        self.question: object = None
        """What the last background save was planned from."""
        self.needed: list[PieceKey] = []
        """The pieces which that plan has this rank write or send."""

    def snapshot(self, pieces: Mapping[PieceKey, Piece], tick: Callable[[], None]) -> dict[PieceKey, Piece]:
        """Copy the pieces. This overwrites the snapshot before."""
        views = self._allocate([piece.view for piece in pieces.values()])
        copies = {key: replace(piece, view=view) for (key, piece), view in zip(pieces.items(), views, strict=True)}
        jobs: list[Job] = []
        batch: list[tuple[torch.Tensor, torch.Tensor]] = []
        size = 0
        for key, piece in pieces.items():
            box, step = piece.box, _STRIDE // piece.view.element_size()
            for start in range(0, box.numel, step):
                for part in range_boxes(box, start, min(box.numel, start + step)):
                    batch.append((copies[key].select(part), piece.select(part)))
                    size += batch[-1][0].nbytes
                if size >= _STRIDE:
                    jobs.append(partial(_copy, batch))
                    batch, size = [], 0
        run_jobs([[*jobs, partial(_copy, batch)]], (piece.view for piece in pieces.values()), tick)
        return copies

    def _allocate(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        pinned = any(not tensor.is_cpu for tensor in tensors)
        if pinned:
            self._slabs = [slab for slab in self._slabs if slab.pinned]
        sizes = [-(-tensor.nbytes // 64) * 64 for tensor in tensors]
        left, used, views = sum(sizes), [0] * len(self._slabs), []
        for tensor, size in zip(tensors, sizes, strict=True):
            number = next((n for n, slab in enumerate(self._slabs) if used[n] + size <= slab.size), len(used))
            if number == len(used):
                # torch rounds pinned allocations up to a power of two, so all of that is put to use.
                self._slabs.append(Buffer(1 << (max(size, min(left, _SLAB), 4096) - 1).bit_length(), pinned=pinned))
                used.append(0)
            views.append(self._slabs[number].view(used[number], tensor.dtype, tuple(tensor.shape)))
            used[number] += size
            left -= size
        return views


def _copy(pairs: list[tuple[torch.Tensor, torch.Tensor]], worker: Worker) -> None:
    for target, source in pairs:
        worker.mover.copy(target, source)
    worker.mover.flush()
