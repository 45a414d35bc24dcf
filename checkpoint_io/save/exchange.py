"""Filling a chunk: from this rank's own pieces, and with those that other ranks send."""

import ctypes
from collections.abc import Mapping
from functools import partial

import torch

from booster.checkpoint_io.core.buffers import Buffer, memory_at
from booster.checkpoint_io.core.deferred_errors import DeferredErrors
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.host_windows import HostWindows
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.fragments import Fragment, group_messages, is_large, pack
from booster.checkpoint_io.planning.rank_plan import PieceKey
from booster.checkpoint_io.storage.direct_io import ALIGNMENT
from booster.checkpoint_io.storage.io_workers import IOWorker

Sources = Mapping[int, list[Fragment]]
"""A chunk's fragments, by the rank that supplies them."""


class ChunkExchange:
    """A rank whose copy fails goes on sending and receiving, so that no other rank is left waiting."""

    def __init__(
        self,
        comm: Communicator,
        pieces: Mapping[PieceKey, Piece],
        windows: HostWindows,
        errors: DeferredErrors,
        chunk_bytes: int,
    ) -> None:
        self._comm, self._pieces, self._windows, self._errors = comm, pieces, windows, errors
        self._chunk_bytes = chunk_bytes

    def find_in_place(self, sources: Sources, length: int) -> memoryview | None:
        """The chunk's bytes, if they lie in this rank's memory just as direct I/O needs them."""
        if sources.keys() != {self._comm.rank} or length % ALIGNMENT:
            return None
        start = None
        for fragment in sources[self._comm.rank]:
            piece = self._pieces[fragment.piece]
            if piece.on_disk is not None or (span := fragment.span(piece)) is None:
                return None
            address = span[0] - fragment.chunk_slice.position
            if address % ALIGNMENT or start not in (None, address):
                return None
            start = address
        return None if start is None else memory_at(start, length)

    def assemble(self, sources: Sources, turn: int, worker: IOWorker) -> memoryview:
        """Put the chunk together in the worker's buffer."""
        chunk = worker.window(self._chunk_bytes)
        for rank, fragments in sources.items():
            if rank == self._comm.rank:
                self._errors.attempt(partial(self._copy_own, fragments, chunk, worker))
            elif self._goes_through_memory(fragments, rank):
                with self._windows.borrow(rank, turn) as window:
                    if window is not None:
                        self._errors.attempt(partial(_unpack, fragments, window, chunk, worker))
            else:
                self._receive(fragments, rank, turn, chunk, worker)
        return chunk.bytes

    def send(self, fragments: list[Fragment], owner: int, turn: int, worker: IOWorker) -> None:
        if self._goes_through_memory(fragments, owner):
            with self._windows.window() as window:
                is_filled = self._errors.attempt(partial(self._fill_window, fragments, window.buffer, worker))
                self._windows.lend(window if is_filled else None, [owner], turn)
            return
        for group in group_messages(fragments):
            message = group[0].as_bytes(self._pieces[group[0].piece]) if len(group) == 1 else None
            if message is None:
                views, message = pack(group, worker.window(self._chunk_bytes))
                self._errors.attempt(partial(self._copy_fragments, group, views, worker))
            self._comm.send(message, owner, turn)

    def _goes_through_memory(self, fragments: list[Fragment], peer: int) -> bool:
        return peer in self._windows.peers and is_large(fragments)

    def _fill_window(self, fragments: list[Fragment], window: Buffer, worker: IOWorker) -> None:
        """Shared memory is not pinned, so a device's tensors pass through the worker's buffer, which is."""
        views, message = pack(fragments, worker.window(self._chunk_bytes) if worker.is_pinned else window)
        self._copy_fragments(fragments, views, worker)
        if worker.is_pinned:
            ctypes.memmove(window.address, message.data_ptr(), message.nbytes)

    def _copy_own(self, fragments: list[Fragment], chunk: Buffer, worker: IOWorker) -> None:
        """Plain host memory is copied by address, which is faster for small tensors."""
        rest = []
        for fragment in fragments:
            if (span := fragment.span(self._pieces[fragment.piece])) is None:
                rest.append(fragment)
            else:
                ctypes.memmove(chunk.address + fragment.chunk_slice.position, *span)
        self._copy_fragments(rest, [chunk.select(fragment.chunk_slice, fragment.dtype) for fragment in rest], worker)

    def _copy_fragments(self, fragments: list[Fragment], targets: list[torch.Tensor], worker: IOWorker) -> None:
        for fragment, target in zip(fragments, targets, strict=True):
            for part, source in fragment.copies(target, self._pieces[fragment.piece]):
                worker.stream.copy(part, source)
        worker.stream.flush()

    def _receive(self, fragments: list[Fragment], rank: int, turn: int, chunk: Buffer, worker: IOWorker) -> None:
        for group in group_messages(fragments):
            if len(group) == 1 and group[0].flat:
                self._comm.receive(chunk.select(group[0].chunk_slice, group[0].dtype).view(torch.uint8), rank, turn)
                continue
            message = worker.receive_window(self._chunk_bytes)
            self._comm.receive(message.tensor[: sum(fragment.nbytes for fragment in group)], rank, turn)
            _unpack(group, message, chunk, worker)


def _unpack(fragments: list[Fragment], message: Buffer, chunk: Buffer, worker: IOWorker) -> None:
    position = 0
    for fragment in fragments:
        if fragment.flat:
            ctypes.memmove(chunk.address + fragment.chunk_slice.position, message.address + position, fragment.nbytes)
        else:
            packed = message.view(position, fragment.dtype, fragment.chunk_slice.part.shape)
            worker.stream.copy(chunk.select(fragment.chunk_slice, fragment.dtype), packed)
        position += fragment.nbytes
