"""One rank's share of a save: fill, hash and write its files, and send other ranks what theirs need from it."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from booster.checkpoint_io.buffers import WINDOW, Buffer
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.fragments import Fragment, fragments_of, group_messages, pack
from booster.checkpoint_io.header import DIGEST_BYTES, block_digests, block_size, build_header, describe_entries
from booster.checkpoint_io.index import Receipt
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.shares import FilePlan, PieceKey
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.direct import align
from booster.checkpoint_io.storage.paged import releasing
from booster.checkpoint_io.storage.sequential import Abandoned
from booster.checkpoint_io.storage.url import Location, Writer
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.workers import THREADS, Job, Worker, run_jobs, threads_for


@dataclass
class FileTask:
    plan: FilePlan
    path: Location
    body: dict[str, Any]
    """Booster's description in the header."""
    digests: bytes | None = None
    """Those of the data's blocks, once `hash_share` has found them."""

    def header(self, digests: bytes) -> tuple[bytes, str]:
        return build_header(self.plan.derive(describe_entries), self.plan.size, self.body, digests)


class _HashedFile:
    """The checksums of a file that is not being written."""

    def __init__(self, task: FileTask) -> None:
        self.task = task
        self._block = block_size(task.plan.size)
        self.digests = bytearray(-(-task.plan.size // self._block) * DIGEST_BYTES)

    def write(self, number: int, buffer: Buffer) -> None:
        start = number * WINDOW
        digests = block_digests(buffer.bytes[: min(WINDOW, self.task.plan.size - start)], self._block)
        first = start // self._block * DIGEST_BYTES
        self.digests[first : first + len(digests)] = digests

    def abandon(self) -> None:
        """A window will never come."""

    def close(self) -> None:
        """All threads have ended."""


class _OpenFile(_HashedFile):
    """A file in the making. The thread that writes its last window makes it durable.

    The header holds the data's checksums, so it is written last, unless a pass before has found them.
    """

    def __init__(self, task: FileTask, *, in_order: bool) -> None:
        super().__init__(task)
        self._in_order = in_order
        self._data_start = len(task.header(bytes(self.digests))[0])
        self._windows_left = max(1, task.plan.windows)
        self._lock = threading.Lock()
        self._writer: Writer | None = None
        self._abandoned = False
        self.receipt: Receipt | None = None

    def _open(self) -> Writer:
        with self._lock:
            if self._abandoned:
                raise Abandoned
            if self._writer is None:
                size = self._data_start + self.task.plan.size
                self._writer = access.open_writer(self.task.path, size, in_order=self._in_order)
                if self._in_order:
                    self._writer.write(0, memoryview(self.task.header(self.task.digests or b"")[0]))
            return self._writer

    def write(self, number: int, buffer: Buffer) -> None:
        writer, start, size = self._open(), number * WINDOW, self.task.plan.size
        super().write(number, buffer)
        writer.write(self._data_start + start, buffer.bytes[: align(min(WINDOW, size - start))])
        with self._lock:
            self._windows_left -= 1
            if self._windows_left:
                return
        header, digest = self.task.header(bytes(self.digests))
        if self._in_order and bytes(self.digests) != self.task.digests:
            raise CheckpointError(f"A tensor of {self.task.path} changed while it was being saved.")
        for at in range(0, 0 if self._in_order else len(header), WINDOW):
            part = header[at : at + WINDOW]
            buffer.bytes[: len(part)] = part
            writer.write(at, buffer.bytes[: len(part)])
        writer.finish()
        self.close()
        self.receipt = Receipt(self._data_start + size, digest)

    def abandon(self) -> None:
        with self._lock:
            self._abandoned = True
        if self._in_order:  # threads with later windows are waiting for that one
            self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


class _Writing:
    """A rank whose disk or copy fails goes on sending and receiving, so that no other rank is left waiting."""

    def __init__(self, team: Team, pieces: Mapping[PieceKey, Piece]) -> None:
        self._team, self._pieces = team, pieces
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

    def _stage_own(self, fragments: list[Fragment], worker: Worker) -> None:
        """Into the window. For plain host memory, making views of it would take longer than copying small tensors."""
        rest = []
        for fragment in fragments:
            if (span := fragment.span(self._pieces[fragment.piece])) is None:
                rest.append(fragment)
            else:
                ctypes.memmove(worker.buffer.address + fragment.cut.position, *span)
        self._stage(rest, [worker.buffer.select(fragment.cut, fragment.dtype) for fragment in rest], worker)

    def _stage(self, fragments: list[Fragment], targets: list[torch.Tensor], worker: Worker) -> None:
        for fragment, target in zip(fragments, targets, strict=True):
            for part, source in fragment.copies(target, self._pieces[fragment.piece]):
                worker.mover.copy(part, source)
        worker.mover.flush()

    def send(self, fragments: list[Fragment], owner: int, turn: int, worker: Worker) -> None:
        for group in group_messages(fragments):
            message = group[0].as_bytes(self._pieces[group[0].piece]) if len(group) == 1 else None
            if message is None:
                views, message = pack(group, worker.buffer)
                self.unless_failed(partial(self._stage, group, views, worker))
            self._team.send(message, owner, turn)

    def _receive(self, fragments: list[Fragment], rank: int, turn: int, worker: Worker) -> None:
        for group in group_messages(fragments):
            targets = [worker.buffer.select(fragment.cut, fragment.dtype) for fragment in group]
            if len(group) == 1 and group[0].flat:
                self._team.receive(targets[0].view(torch.uint8), rank, turn)
                continue
            views, message = pack(group, worker.inbox)
            self._team.receive(message, rank, turn)
            for target, view in zip(targets, views, strict=True):
                worker.mover.copy(target, view)

    def write(
        self, file: _HashedFile | None, number: int, turn: int, sources: dict[int, list[Fragment]], worker: Worker
    ) -> None:
        try:
            for rank, fragments in sources.items():
                if rank == self._team.rank:
                    self.unless_failed(partial(self._stage_own, fragments, worker))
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


def hash_share(team: Team, tasks: Sequence[FileTask], owed: Sequence[FilePlan], pieces: Pieces) -> None:
    """Find the checksums of this rank's files without writing them. All ranks take part, as in `write_share`."""
    for file in _assemble(team, tasks, owed, pieces, _HashedFile, THREADS):
        file.task.digests = bytes(file.digests)


def write_share(
    team: Team, tasks: Sequence[FileTask], owed: Sequence[FilePlan], pieces: Pieces, *, in_order: bool = False
) -> dict[Location, Receipt]:
    """Write this rank's files durably, and send its pieces of the `owed` files to their owners.

    Writing `in_order` takes the checksums from `hash_share`.
    """
    threads = max((threads_for(task.path) for task in tasks), default=THREADS)
    files = _assemble(team, tasks, owed, pieces, partial(_OpenFile, in_order=in_order), threads)
    return {file.task.path: file.receipt for file in files if file.receipt is not None}


def _assemble(
    team: Team,
    tasks: Sequence[FileTask],
    owed: Sequence[FilePlan],
    pieces: Pieces,
    open_file: Callable[[FileTask], F],
    threads: int,
) -> list[F]:
    """Owners take their windows, and senders their messages, in the order of (turn, owner).

    Both sides of the earliest unfinished message are therefore always at work on it, and the exchange cannot deadlock.
    """
    writing = _Writing(team, pieces)
    files: dict[Location, F] = {}
    writes: list[Job] = []
    for task in sorted(tasks, key=lambda task: task.plan.first_turn):
        with writing.deferring_errors():
            files[task.path] = open_file(task)
        windows = fragments_of(task.plan)
        for number in range(max(1, task.plan.windows)):
            turn = task.plan.first_turn + number
            writes.append(partial(writing.write, files.get(task.path), number, turn, windows.get(number, {})))
    messages = [
        (plan.first_turn + number, plan.owner, sources[team.rank])
        for plan in owed
        for number, sources in fragments_of(plan).items()
    ]
    messages.sort(key=lambda message: message[:2])
    sends = [partial(writing.send, fragments, owner, turn) for turn, owner, fragments in messages]
    try:
        with releasing((piece.on_disk for piece in pieces.values()), team.tick) as tick:
            run_jobs([writes, sends], (piece.view for piece in pieces.values()), tick, threads)
    finally:
        for file in files.values():
            with suppress(OSError):
                file.close()
    if writing.errors:
        raise writing.errors[0]
    return list(files.values())
