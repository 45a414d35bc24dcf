"""Staging: copying a rank's pieces to host memory, or to a file, which is reused by each background save."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import torch

from booster.checkpoint_io.core.buffers import CHUNK_BYTES, Buffer
from booster.checkpoint_io.core.geometry import range_boxes
from booster.checkpoint_io.core.streams import Fence
from booster.checkpoint_io.core.torch_internals import empty_host_cache
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.rank_plan import PieceKey
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.direct_io import ALIGNMENT
from booster.checkpoint_io.storage.io_workers import IOWorker, Job, run_jobs
from booster.checkpoint_io.storage.mmap_file import MmapBacking, MmapFile, releasing_pages

_SLAB = 1 << 30
_STRIDE = 32 << 20
"""Bytes in one copy job, so that threads can share one large tensor."""
_PADDED_FROM = 256 << 10
"""A smaller tensor is not worth up to a page of padding."""


class Stages(Protocol):
    """A `Stager`, or the memory tier in its place."""

    def stage(
        self,
        all_pieces: Mapping[PieceKey, Piece],
        offsets: Mapping[PieceKey, int],
        on_progress: OnProgress,
        folder: Path | None,
        fence: Fence | None = None,
    ) -> dict[PieceKey, Piece]: ...


class Stager:
    def __init__(self) -> None:
        self._slabs: list[Buffer] = []
        self._file: MmapFile | None = None

    def release(self) -> None:
        """Give the memory or the file back. The next save allocates anew."""
        pinned = any(slab.pinned for slab in self._slabs)
        self._slabs, self._file = [], None
        if pinned:
            empty_host_cache()

    def stage(
        self,
        all_pieces: Mapping[PieceKey, Piece],
        offsets: Mapping[PieceKey, int],
        on_progress: OnProgress,
        folder: Path | None,
        fence: Fence | None = None,
    ) -> dict[PieceKey, Piece]:
        """Copy the pieces that are not memory-mapped, over the last copies. With a `folder`, they go to a file.

        In memory, they are aligned as their `offsets` in the checkpoint's files are, so that direct I/O can write them
        from there. The copies follow `fence`, or without one, all that this thread has queued.
        """
        pieces = {key: piece for key, piece in all_pieces.items() if piece.on_disk is None}
        tensors = [piece.view for piece in pieces.values()]
        if folder is None:
            views, backing = self._allocate(tensors, [offsets.get(key, 0) for key in pieces]), None
        else:
            views, backing = self._allocate_file(tensors, folder)
        copies = {
            key: replace(piece, view=view, on_disk=backing)
            for (key, piece), view in zip(pieces.items(), views, strict=True)
        }
        stride = _STRIDE if backing is None else CHUNK_BYTES
        jobs: list[Job] = []
        batch: list[tuple[torch.Tensor, torch.Tensor]] = []
        size = 0
        for key, piece in pieces.items():
            box, step = piece.box, stride // piece.view.element_size()
            for start in range(0, box.numel, step):
                for part in range_boxes(box, start, min(box.numel, start + step)):
                    batch.append((copies[key].select(part), piece.select(part)))
                    size += batch[-1][0].nbytes
                if size >= stride:
                    jobs.append(partial(_copy, batch))
                    batch, size = [], 0
        with releasing_pages([backing], on_progress) as progress:
            run_jobs([[*jobs, partial(_copy, batch)]], fence or tensors, progress)
        return {**all_pieces, **copies}

    def _allocate_file(self, tensors: list[torch.Tensor], folder: Path) -> tuple[list[torch.Tensor], MmapBacking]:
        *starts, size = accumulate(map(_aligned_size, tensors), initial=0)
        self._slabs = []
        if self._file is None or self._file.folder != folder or self._file.size < size:
            self._file = None
            self._file = MmapFile(folder, size)
        views = [self._file.view(start, t.dtype, tuple(t.shape)) for start, t in zip(starts, tensors, strict=True)]
        return views, MmapBacking(self._file, lambda: None)

    def _allocate(self, tensors: list[torch.Tensor], offsets: list[int]) -> list[torch.Tensor]:
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
        pinned = device is not None
        if pinned:
            self._slabs = [slab for slab in self._slabs if slab.pinned]
        left, used, views = sum(map(_aligned_size, tensors)), [0] * len(self._slabs), []
        for tensor, offset in zip(tensors, offsets, strict=True):
            size = tensor.nbytes
            starts = [_next_start(end, tensor, offset) for end in (*used, 0)]
            number = next((n for n, slab in enumerate(self._slabs) if starts[n] + size <= slab.size), len(used))
            if number == len(used):
                # torch rounds pinned allocations up to a power of two, so all of that is put to use.
                slab_size = 1 << (max(starts[number] + size, min(left, _SLAB), 4096) - 1).bit_length()
                # Pinning opens a context on the current device.
                with torch.accelerator.device_index(device.index if device else None):
                    self._slabs.append(Buffer(slab_size, pinned=pinned))
                used.append(0)
            views.append(self._slabs[number].view(starts[number], tensor.dtype, tuple(tensor.shape)))
            used[number] = starts[number] + size
            left -= _aligned_size(tensor)
        return views


def _next_start(end: int, tensor: torch.Tensor, offset: int) -> int:
    """Where a tensor goes in a slab that is used up to `end`. Neighbours in a file become neighbours here."""
    if offset % tensor.element_size():  # It is stored as a smaller type, and so is copied again anyway.
        offset = 0
    return end + (offset - end) % (ALIGNMENT if tensor.nbytes >= _PADDED_FROM else 64)


def _aligned_size(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // 64) * 64


def _copy(pairs: list[tuple[torch.Tensor, torch.Tensor]], worker: IOWorker) -> None:
    for target, source in pairs:
        worker.stream.copy(target, source)
    worker.stream.flush()
