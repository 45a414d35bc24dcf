"""A file that its owner is writing: its chunks, their checksums, and its header."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from booster.checkpoint_io.core.buffers import CHUNK_BYTES, pooled_buffer
from booster.checkpoint_io.core.dtypes import PACKED_FP4
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import compact_json
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.formats.safetensors_header import DIGEST_BYTES, block_digests, block_size, build_header
from booster.checkpoint_io.planning.rank_plan import FilePlan
from booster.checkpoint_io.save.non_finite import NonFiniteCheck
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import FileWriter
from booster.checkpoint_io.storage.direct_io import ALIGNMENT, align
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
    smallest_block: int = ALIGNMENT
    info: FileInfo | None = None
    """Set once the file is durable."""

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

    @property
    def file_size(self) -> int:
        return self.data_start + self.plan.size


class HashedFile:
    """Computes a file's checksums without writing it."""

    def __init__(self, task: FileTask, plan: FilePlan | None = None) -> None:
        """`plan` is for the chunks that this object gets. It starts where the file's data does."""
        self.task, self.plan = task, plan or task.plan
        self._block = task.block
        self.digests = bytearray(task.digest_bytes)

    def write(self, number: int, chunk: memoryview) -> None:
        digests = block_digests(chunk[: self.plan.length_of(number)], self._block)
        self._note_digests(number * self.plan.chunk_bytes, digests)

    def _note_digests(self, start: int, digests: bytes) -> None:
        first = start // self._block * DIGEST_BYTES
        self.digests[first : first + len(digests)] = digests

    def abandon(self) -> None:
        """No thread waits for a chunk, so there is none to release."""

    def close(self) -> None:
        """Nothing is open."""


class OpenFile(HashedFile):
    """A file that is being written. The thread that writes its last chunk makes it durable.

    The header holds the data's checksums, so it is written last, unless an earlier pass has computed them.
    """

    def __init__(
        self,
        task: FileTask,
        plan: FilePlan | None = None,
        *,
        sequential: bool = False,
        open_writer: Callable[[], FileWriter] | None = None,
        digests_of_rest: Mapping[int, bytes] | None = None,
    ) -> None:
        """If the plan is only for the head, the rest has been written, and `open_writer` opens the existing file."""
        super().__init__(task, plan)
        self._sequential, self._digests_of_rest = sequential, digests_of_rest or {}
        self._open_writer = open_writer or (lambda: fs.open_writer(task.path, task.file_size, sequential=sequential))
        self._chunks_left = max(1, self.plan.chunks)
        self._lock = threading.Lock()
        self._writer: FileWriter | None = None
        self._abandoned = False

    def _open(self) -> FileWriter:
        with self._lock:
            if self._abandoned:
                raise WriteAborted
            if self._writer is None:
                self._writer = self._open_writer()
                if self._sequential:
                    self._writer.write(0, memoryview(self.task.header(self.task.digests or b"")[0]))
            return self._writer

    def write(self, number: int, chunk: memoryview) -> None:
        writer, length = self._open(), self.plan.length_of(number)
        super().write(number, chunk)
        if length:
            self.task.non_finite.check(number, chunk[:length])
            writer.write(self.task.data_start + number * self.plan.chunk_bytes, chunk[: align(length)])
        with self._lock:
            self._chunks_left -= 1
            if self._chunks_left:
                return
        self._finish(writer)

    def _finish(self, writer: FileWriter) -> None:
        self._add_digests_of_rest()
        header, digest = self.task.header(bytes(self.digests))
        if self._sequential and bytes(self.digests) != self.task.digests:
            raise CheckpointError(f"A tensor of {self.task.path} changed while it was being saved.")
        with pooled_buffer(pinned=False) as buffer:
            for at in range(0, 0 if self._sequential else len(header), CHUNK_BYTES):
                part = header[at : at + CHUNK_BYTES]
                buffer.bytes[: len(part)] = part
                writer.write(at, buffer.bytes[: len(part)])
        writer.finish()
        self.close()
        self.task.info = FileInfo(self.task.file_size, digest)

    def _add_digests_of_rest(self) -> None:
        end = self.plan.size
        for start, digests in sorted(self._digests_of_rest.items()):
            if start != end:
                break
            self._note_digests(start, digests)
            end = min(self.task.plan.size, start + len(digests) // DIGEST_BYTES * self._block)
        if end != self.task.plan.size:
            raise CheckpointError(f"The ranks disagree about who writes which part of {self.task.path}.")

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
