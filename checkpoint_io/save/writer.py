"""Writing one rank's files: it fills, hashes and writes their chunks, and sends other ranks the pieces they need."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from booster.checkpoint_io.core.buffers import CHUNK_BYTES, Buffer
from booster.checkpoint_io.core.dtypes import PACKED_FP4
from booster.checkpoint_io.core.monitor import Monitor
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import compact_json
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.formats.safetensors_header import DIGEST_BYTES, block_digests, block_size, build_header
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.fragments import Fragment, fragments_of, group_messages, pack
from booster.checkpoint_io.planning.rank_plan import FilePlan, PieceKey
from booster.checkpoint_io.save.non_finite import NonFiniteCheck
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import FileWriter
from booster.checkpoint_io.storage.direct_io import align
from booster.checkpoint_io.storage.io_workers import THREADS, IOWorker, Job, run_jobs, threads_for
from booster.checkpoint_io.storage.mmap_file import releasing_pages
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

    def header(self, digests: bytes) -> tuple[bytes, str]:
        return build_header(self.plan.derive(describe_entries), self.plan.size, self.body, digests)


class _HashedFile:
    """Computes a file's checksums without writing it."""

    def __init__(self, task: FileTask) -> None:
        self.task = task
        self._block = block_size(task.plan.size)
        self.digests = bytearray(-(-task.plan.size // self._block) * DIGEST_BYTES)

    def write(self, number: int, buffer: Buffer) -> None:
        start = number * CHUNK_BYTES
        digests = block_digests(buffer.bytes[: min(CHUNK_BYTES, self.task.plan.size - start)], self._block)
        first = start // self._block * DIGEST_BYTES
        self.digests[first : first + len(digests)] = digests

    def abandon(self) -> None:
        """Called when a chunk has failed, so that the file cannot be finished."""

    def close(self) -> None:
        """Called when all threads have ended."""


class _OpenFile(_HashedFile):
    """A file that is being written. The thread that writes its last chunk makes it durable.

    The header holds the data's checksums, so it is written last, unless an earlier pass has computed them.
    """

    def __init__(self, task: FileTask, *, sequential: bool) -> None:
        super().__init__(task)
        self._sequential = sequential
        self._data_start = len(task.header(bytes(self.digests))[0])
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
                self._writer = fs.open_writer(self.task.path, size, sequential=self._sequential)
                if self._sequential:
                    self._writer.write(0, memoryview(self.task.header(self.task.digests or b"")[0]))
            return self._writer

    def write(self, number: int, buffer: Buffer) -> None:
        writer, start, size = self._open(), number * CHUNK_BYTES, self.task.plan.size
        super().write(number, buffer)
        self.task.non_finite.check(number, buffer.bytes)
        writer.write(self._data_start + start, buffer.bytes[: align(min(CHUNK_BYTES, size - start))])
        with self._lock:
            self._chunks_left -= 1
            if self._chunks_left:
                return
        header, digest = self.task.header(bytes(self.digests))
        if self._sequential and bytes(self.digests) != self.task.digests:
            raise CheckpointError(f"A tensor of {self.task.path} changed while it was being saved.")
        for at in range(0, 0 if self._sequential else len(header), CHUNK_BYTES):
            part = header[at : at + CHUNK_BYTES]
            buffer.bytes[: len(part)] = part
            writer.write(at, buffer.bytes[: len(part)])
        writer.finish()
        self.close()
        self.info = FileInfo(self._data_start + size, digest)

    def abandon(self) -> None:
        with self._lock:
            self._abandoned = True
        if self._sequential:  # This releases the threads that are waiting for the failed chunk.
            self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


class _ChunkExchange:
    """A rank whose disk or copy fails goes on sending and receiving, so that no other rank is left waiting."""

    def __init__(self, comm: Communicator, pieces: Mapping[PieceKey, Piece]) -> None:
        self._comm, self._pieces = comm, pieces
        self.errors: list[Exception] = []

    def unless_failed(self, action: Callable[[], None]) -> None:
        if not self.errors:
            with self.deferring_errors():
                action()

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors.append(error)

    def _copy_own(self, fragments: list[Fragment], worker: IOWorker) -> None:
        """Copy into the worker's chunk. Plain host memory is copied by address, which is faster for small tensors."""
        rest = []
        for fragment in fragments:
            if (span := fragment.span(self._pieces[fragment.piece])) is None:
                rest.append(fragment)
            else:
                ctypes.memmove(worker.buffer.address + fragment.chunk_slice.position, *span)
        self._copy_fragments(
            rest, [worker.buffer.select(fragment.chunk_slice, fragment.dtype) for fragment in rest], worker
        )

    def _copy_fragments(self, fragments: list[Fragment], targets: list[torch.Tensor], worker: IOWorker) -> None:
        for fragment, target in zip(fragments, targets, strict=True):
            for part, source in fragment.copies(target, self._pieces[fragment.piece]):
                worker.stream.copy(part, source)
        worker.stream.flush()

    def send(self, fragments: list[Fragment], owner: int, turn: int, worker: IOWorker) -> None:
        for group in group_messages(fragments):
            message = group[0].as_bytes(self._pieces[group[0].piece]) if len(group) == 1 else None
            if message is None:
                views, message = pack(group, worker.buffer)
                self.unless_failed(partial(self._copy_fragments, group, views, worker))
            self._comm.send(message, owner, turn)

    def _receive(self, fragments: list[Fragment], rank: int, turn: int, worker: IOWorker) -> None:
        for group in group_messages(fragments):
            targets = [worker.buffer.select(fragment.chunk_slice, fragment.dtype) for fragment in group]
            if len(group) == 1 and group[0].flat:
                self._comm.receive(targets[0].view(torch.uint8), rank, turn)
                continue
            views, message = pack(group, worker.receive_buffer)
            self._comm.receive(message, rank, turn)
            for target, view in zip(targets, views, strict=True):
                worker.stream.copy(target, view)

    def write(
        self, file: _HashedFile | None, number: int, turn: int, sources: dict[int, list[Fragment]], worker: IOWorker
    ) -> None:
        try:
            for rank, fragments in sources.items():
                if rank == self._comm.rank:
                    self.unless_failed(partial(self._copy_own, fragments, worker))
                else:
                    self._receive(fragments, rank, turn, worker)
            if file is not None:
                self.unless_failed(lambda: file.write(number, worker.buffer))
        except Exception as error:
            self.errors.append(error)
            raise
        finally:
            if self.errors and file is not None:
                file.abandon()


F = TypeVar("F", bound=_HashedFile)
Pieces = Mapping[PieceKey, Piece]


def write_files(
    comm: Communicator,
    tasks: Sequence[FileTask],
    files_to_send: Sequence[FilePlan],
    pieces: Pieces,
    monitor: Monitor,
    *,
    sequential: bool,
) -> dict[Location, FileInfo]:
    """Write this rank's files durably, and send its pieces of `files_to_send` to the ranks that write those."""
    if sequential:  # The header is written first, so its checksums take a pass of their own.
        for hashed in _assemble(comm, tasks, files_to_send, pieces, _HashedFile, THREADS, monitor):
            hashed.task.digests = bytes(hashed.digests)
        comm.barrier()
    threads = max((threads_for(task.path) for task in tasks), default=THREADS)
    files = _assemble(comm, tasks, files_to_send, pieces, partial(_OpenFile, sequential=sequential), threads, monitor)
    return {file.task.path: file.info for file in files if file.info is not None}


def _assemble(
    comm: Communicator,
    tasks: Sequence[FileTask],
    files_to_send: Sequence[FilePlan],
    pieces: Pieces,
    open_file: Callable[[FileTask], F],
    threads: int,
    monitor: Monitor,
) -> list[F]:
    """Assemble each file's chunks from the pieces of all ranks.

    Owners take their chunks, and senders their messages, in the order of (turn, owner). Both sides of the
    earliest unfinished message are therefore always at work on it, and the exchange cannot deadlock.
    """
    exchange = _ChunkExchange(comm, pieces)
    files: dict[Location, F] = {}
    writes: list[Job] = []
    senders: set[int] = set()
    for task in sorted(tasks, key=lambda task: task.plan.first_turn):
        with exchange.deferring_errors():
            files[task.path] = open_file(task)
        chunks = fragments_of(task.plan)
        senders.update(*chunks.values())
        for number in range(max(1, task.plan.chunks)):
            turn = task.plan.first_turn + number
            writes.append(partial(exchange.write, files.get(task.path), number, turn, chunks.get(number, {})))
    messages = [
        (plan.first_turn + number, plan.owner, sources[comm.rank])
        for plan in files_to_send
        for number, sources in fragments_of(plan).items()
    ]
    messages.sort(key=lambda message: message[:2])
    sends = [partial(exchange.send, fragments, owner, turn) for turn, owner, fragments in messages]
    comm.link(senders.union(owner for _, owner, _ in messages))
    advance = monitor.count_jobs(len(writes) + len(sends), comm.on_progress)
    try:
        with releasing_pages((piece.on_disk for piece in pieces.values()), advance) as on_progress:
            run_jobs([writes, sends], (piece.view for piece in pieces.values()), on_progress, threads, comm.disconnect)
    finally:
        for file in files.values():
            with suppress(OSError):
                file.close()
    if exchange.errors:
        raise exchange.errors[0]
    return list(files.values())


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
