"""Copying a rank's pieces into the mapped files of a slot. Each chunk is hashed while it is still in the cache."""

import ctypes
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from booster.checkpoint_io.core.buffers import CHUNK_BYTES, Buffer
from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.fragments import Fragment, fragments_of
from booster.checkpoint_io.planning.rank_plan import FilePlan, PieceKey
from booster.checkpoint_io.save.non_finite import NonFiniteCheck
from booster.checkpoint_io.save.open_file import FileTask, HashedFile
from booster.checkpoint_io.storage.io_workers import IOWorker, Job

_BLOCK_BYTES = 256 << 10
"""Blocks are larger than on the disk, as that makes hashing cheaper, and reading too much of memory costs little."""


def file_task(plan: FilePlan, name: str, trainable: Collection[str]) -> FileTask:
    return FileTask(plan, Path(name), {"kind": "shard"}, NonFiniteCheck(plan, trainable), smallest_block=_BLOCK_BYTES)


class MappedFile(HashedFile):
    def __init__(self, task: FileTask, memory: Buffer) -> None:
        super().__init__(task)
        self._memory, self._data = memory, memory.from_offset(task.data_start)

    def jobs(self, pieces: Mapping[PieceKey, Piece]) -> list[Job]:
        chunks = fragments_of(self.task.plan)
        return [partial(self._fill, number, chunks[number][self.task.plan.owner], pieces) for number in sorted(chunks)]

    def _fill(self, number: int, fragments: list[Fragment], pieces: Mapping[PieceKey, Piece], worker: IOWorker) -> None:
        chunk, indirect = self._data.from_offset(number * CHUNK_BYTES), []
        for fragment in fragments:
            piece = pieces[fragment.piece]
            if (span := fragment.span(piece)) is not None:
                ctypes.memmove(chunk.address + fragment.chunk_slice.position, *span)
                continue
            # Shared memory is not pinned, so a device's tensors pass through the worker's buffer, which is.
            staged = worker.buffer.select(fragment.chunk_slice, fragment.dtype)
            for target, source in fragment.copies(staged, piece):
                worker.stream.copy(target, source)
            indirect.append((fragment.chunk_slice.position, staged.nbytes))
        worker.stream.flush()
        for position, length in indirect:
            ctypes.memmove(chunk.address + position, worker.buffer.address + position, length)
        self.write(number, chunk.bytes)
        self.task.non_finite.check(number, chunk.bytes[:CHUNK_BYTES])

    def finish(self) -> FileInfo:
        header, digest = self.task.header(bytes(self.digests))
        self._memory.bytes[: len(header)] = header
        return FileInfo(self._memory.size, digest)

    def copies(self, pieces: Mapping[PieceKey, Piece]) -> dict[PieceKey, Piece]:
        """The file's pieces, with the file's memory in place of their own."""
        copies = {}
        for entry in self.task.plan.entries:
            if entry.sources:
                key = self.task.plan.set_index, entry.name, entry.box
                view = self._data.view(entry.start, DTYPES[entry.dtype], entry.box.shape)
                copies[key] = replace(pieces[key], view=view)
        return copies
