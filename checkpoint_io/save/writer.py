"""Writing one rank's files: it fills, hashes and writes their chunks, and sends other ranks the pieces they need."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import torch

from booster.checkpoint_io.core.monitor import Monitor
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.fragments import Fragment, fragments_of, group_messages, pack
from booster.checkpoint_io.planning.rank_plan import FilePlan, PieceKey
from booster.checkpoint_io.save.cowriting import CowrittenFile, hand_over_digests
from booster.checkpoint_io.save.open_file import FileTask, HashedFile, OpenFile
from booster.checkpoint_io.storage.io_workers import THREADS, IOWorker, Job, run_jobs, threads_for
from booster.checkpoint_io.storage.mmap_file import releasing_pages
from booster.checkpoint_io.storage.remote import Location

AnyFile = HashedFile | CowrittenFile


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
        self, file: AnyFile | None, number: int, turn: int, sources: dict[int, list[Fragment]], worker: IOWorker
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


F = TypeVar("F", bound=HashedFile)
Pieces = Mapping[PieceKey, Piece]


def write_files(
    comm: Communicator,
    tasks: Sequence[FileTask],
    files_to_send: Sequence[FilePlan],
    pieces: Pieces,
    monitor: Monitor,
    *,
    sequential: bool,
    cowritten: Sequence[CowrittenFile] | None = None,
) -> dict[Location, FileInfo]:
    """Write this rank's files durably, and send its pieces of `files_to_send` to the ranks that write those.

    Into those that are `cowritten`, it writes what it can itself. If any rank passes a list of them, all must.
    """
    if sequential:  # The header is written first, so its checksums take a pass of their own.
        for hashed in _assemble(comm, tasks, files_to_send, (), pieces, HashedFile, THREADS, monitor):
            hashed.task.digests = bytes(hashed.digests)
        comm.barrier()
    threads = max((threads_for(task.path) for task in tasks), default=THREADS)
    open_file = partial(OpenFile, sequential=sequential)
    files = _assemble(comm, tasks, files_to_send, cowritten or (), pieces, open_file, threads, monitor)
    if cowritten is not None:
        digests = hand_over_digests(comm, cowritten)
        jobs = [partial(_complete, file, digests.get(file.task.plan.key, {})) for file in files if file.task.cowriters]
        run_jobs([jobs], (), comm.on_progress, threads)
    return {file.task.path: file.info for file in files if file.info is not None}


def _complete(file: OpenFile, digests: Mapping[int, bytes], worker: IOWorker) -> None:
    file.complete(digests, worker.buffer)


def _assemble(
    comm: Communicator,
    tasks: Sequence[FileTask],
    files_to_send: Sequence[FilePlan],
    cowritten: Sequence[CowrittenFile],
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
        chunks = task.division.edges
        senders.update(*chunks.values())
        for number in range(max(1, task.plan.chunks)):
            turn = task.plan.first_turn + number
            writes.append(partial(exchange.write, files.get(task.path), number, turn, chunks.get(number, {})))
    for shared in cowritten:
        for number, interiors in shared.division.interiors.items():
            writes.append(partial(exchange.write, shared, number, 0, {comm.rank: interiors}))
    edges = {shared.plan.key: shared.division.edges for shared in cowritten}
    messages = [
        (plan.first_turn + number, plan.owner, sources[comm.rank])
        for plan in files_to_send
        for number, sources in edges.get(plan.key, fragments_of(plan)).items()
    ]
    messages.sort(key=lambda message: message[:2])
    sends = [partial(exchange.send, fragments, owner, turn) for turn, owner, fragments in messages]
    comm.link(senders.union(owner for _, owner, _ in messages))
    advance = monitor.count_jobs(len(writes) + len(sends), comm.on_progress)
    try:
        with releasing_pages((piece.on_disk for piece in pieces.values()), advance) as on_progress:
            run_jobs([writes, sends], (piece.view for piece in pieces.values()), on_progress, threads, comm.disconnect)
    finally:
        opened: list[AnyFile] = [*files.values(), *cowritten]
        for file in opened:
            with suppress(OSError):
                file.close()
    if exchange.errors:
        raise exchange.errors[0]
    return list(files.values())
