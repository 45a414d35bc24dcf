"""A file that its owner is writing: its chunks, their checksums, and its header."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from booster.checkpoint_io.core.buffers import CHUNK_BYTES, Buffer
from booster.checkpoint_io.core.dtypes import PACKED_FP4
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import compact_json
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.formats.safetensors_header import DIGEST_BYTES, block_digests, block_size, build_header
from booster.checkpoint_io.planning.fragments import fragments_of
from booster.checkpoint_io.planning.interiors import Division, Range, divide, range_of, ranges_between
from booster.checkpoint_io.planning.rank_plan import FilePlan
from booster.checkpoint_io.save.non_finite import NonFiniteCheck
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import FileWriter
from booster.checkpoint_io.storage.direct_io import ALIGNMENT, DirectWriter, align
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.sequential import WriteAborted


@dataclass
class FileTask:
    plan: FilePlan
    path: Location
    body: dict[str, Any]
    """Booster's description in the header."""
    non_finite: NonFiniteCheck
    digests: bytes | None = None
    """The checksums of the data's blocks, if a pass before the write has computed them."""
    created: Path | None = None
    """The file, if it exists already, because it was offered to co-writers."""
    cowriters: frozenset[int] = frozenset()
    smallest_block: int = ALIGNMENT

    @property
    def block(self) -> int:
        return block_size(self.plan.size, self.smallest_block)

    def header(self, digests: bytes) -> tuple[bytes, str]:
        return build_header(self.plan.derive(describe_entries), self.plan.size, self.body, digests, self.block)

    @property
    def digest_bytes(self) -> int:
        return -(-self.plan.size // self.block) * DIGEST_BYTES

    @cached_property
    def data_start(self) -> int:
        return len(self.header(bytes(self.digest_bytes))[0])

    @cached_property
    def division(self) -> Division:
        if not self.cowriters:
            return Division(fragments_of(self.plan), {})
        return divide(self.plan, self.cowriters, self.block)

    def own_ranges(self, number: int) -> list[Range]:
        length = min(CHUNK_BYTES, self.plan.size - number * CHUNK_BYTES)
        return ranges_between(self.division.interiors.get(number, []), length)


class HashedFile:
    """Computes a file's checksums without writing it."""

    def __init__(self, task: FileTask) -> None:
        self.task = task
        self._block = task.block
        self.digests = bytearray(task.digest_bytes)

    def write(self, number: int, buffer: Buffer) -> None:
        for start, stop in self.task.own_ranges(number):
            self._note_digests(number * CHUNK_BYTES + start, block_digests(buffer.bytes[start:stop], self._block))

    def _note_digests(self, start: int, digests: bytes) -> None:
        first = start // self._block * DIGEST_BYTES
        self.digests[first : first + len(digests)] = digests

    def abandon(self) -> None:
        """Called when a chunk has failed, so that the file cannot be finished."""

    def close(self) -> None:
        """Called when all threads have ended."""


class OpenFile(HashedFile):
    """A file that is being written. The thread that writes its last chunk makes it durable.

    The header holds the data's checksums, so it is written last, unless an earlier pass has computed them. With
    co-writers, that waits for `complete`.
    """

    def __init__(self, task: FileTask, *, sequential: bool) -> None:
        super().__init__(task)
        self._sequential = sequential
        self._data_start = task.data_start
        self._chunks_left = max(1, task.plan.chunks)
        self._lock = threading.Lock()
        self._writer: FileWriter | None = None
        self._abandoned = False
        self.info: FileInfo | None = None

    def _open(self) -> FileWriter:
        with self._lock:
            if self._abandoned:
                raise WriteAborted
            if self._writer is None:
                size = self._data_start + self.task.plan.size
                if self.task.created is None:
                    self._writer = fs.open_writer(self.task.path, size, sequential=self._sequential)
                else:
                    self._writer = DirectWriter(self.task.created, size, exists=True)
                if self._sequential:
                    self._writer.write(0, memoryview(self.task.header(self.task.digests or b"")[0]))
            return self._writer

    def write(self, number: int, buffer: Buffer) -> None:
        writer = self._open()
        super().write(number, buffer)
        for start, stop in self.task.own_ranges(number):
            self.task.non_finite.check(number, buffer.bytes, start, stop)
            writer.write(self._data_start + number * CHUNK_BYTES + start, buffer.bytes[start : align(stop)])
        with self._lock:
            self._chunks_left -= 1
            if self._chunks_left:
                return
        if self.task.cowriters:
            self.close()  # A rank may own more files than it has descriptors.
        else:
            self._finish(writer, buffer)

    def complete(self, others: Mapping[int, bytes], buffer: Buffer) -> None:
        """Finish the file, given the checksums of the co-writers' ranges by their starts."""
        interiors = self.task.division.interiors
        starts = {number * CHUNK_BYTES + range_of(each)[0] for number in interiors for each in interiors[number]}
        if others.keys() != starts:
            raise CheckpointError(f"The ranks disagree about who writes which part of {self.task.path}.")
        for start, digests in others.items():
            self._note_digests(start, digests)
        try:
            self._finish(self._open(), buffer)
        finally:
            self.close()

    def _finish(self, writer: FileWriter, buffer: Buffer) -> None:
        header, digest = self.task.header(bytes(self.digests))
        if self._sequential and bytes(self.digests) != self.task.digests:
            raise CheckpointError(f"A tensor of {self.task.path} changed while it was being saved.")
        for at in range(0, 0 if self._sequential else len(header), CHUNK_BYTES):
            part = header[at : at + CHUNK_BYTES]
            buffer.bytes[: len(part)] = part
            writer.write(at, buffer.bytes[: len(part)])
        writer.finish()
        self.close()
        self.info = FileInfo(self._data_start + self.task.plan.size, digest)

    def abandon(self) -> None:
        with self._lock:
            self._abandoned = True
        if self._sequential:  # This releases the threads that are waiting for the failed chunk.
            self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


def describe_entries(plan: FilePlan) -> str:
    """The tensors' part of a safetensors header, as JSON without the outer braces."""
    table: dict[str, Any] = {}
    for entry in plan.entries:
        if entry.key in table or entry.key == "__metadata__":
            raise CheckpointError(f"The name '{entry.key}' is reserved or used twice. Rename that tensor.")
        offsets = [entry.start, entry.start + entry.nbytes]
        shape = entry.box.shape
        if entry.dtype == PACKED_FP4:
            if not shape:
                raise CheckpointError(f"'{entry.key}' is a scalar of two 4-bit values. Give it a dimension.")
            shape = (*shape[:-1], 2 * shape[-1])
        table[entry.key] = {"dtype": entry.dtype, "shape": shape, "data_offsets": offsets}
    return compact_json(table)[1:-1]
