"""One rank's share of a save: fill, hash and write its files, and send other ranks what theirs need from it."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from booster.checkpoint_io.buffers import WINDOW, Buffer
from booster.checkpoint_io.fragments import Fragment, PieceKey, fragments_of, group_messages, pack
from booster.checkpoint_io.header import DIGEST_BYTES, block_digests, block_size, build_header
from booster.checkpoint_io.index import Receipt
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.plan import FilePlan
from booster.checkpoint_io.storage.direct import WindowWriter, align
from booster.checkpoint_io.storage.paged import releasing
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.workers import Job, Worker, run_jobs


@dataclass
class FileTask:
    plan: FilePlan
    path: Path
    body: dict[str, Any]
    """Booster's description in the header."""


class _OpenFile:
    """A file in the making. The thread that writes its last window adds the header and makes it durable."""

    def __init__(self, task: FileTask) -> None:
        self._task = task
        self._block = block_size(task.plan.size)
        self._digests = bytearray(-(-task.plan.size // self._block) * DIGEST_BYTES)
        self._data_start = len(self._header()[0])
        self._windows_left = max(1, task.plan.windows)
        self._lock = threading.Lock()
        self._writer: WindowWriter | None = None
        self.receipt: Receipt | None = None

    def _header(self) -> tuple[bytes, str]:
        return build_header(self._task.plan.entries, self._task.body, self._block, bytes(self._digests))

    def write(self, number: int, buffer: Buffer) -> None:
        size = self._data_start + self._task.plan.size
        with self._lock:
            writer = self._writer = self._writer or WindowWriter(self._task.path, size)
        start, block = number * WINDOW, self._block
        data = buffer.bytes[: min(WINDOW, self._task.plan.size - start)]
        digests = block_digests(data, block)
        first = start // block * DIGEST_BYTES
        self._digests[first : first + len(digests)] = digests
        writer.write(self._data_start + start, buffer.bytes[: align(len(data))])
        with self._lock:
            self._windows_left -= 1
            if self._windows_left:
                return
        header, digest = self._header()
        for at in range(0, len(header), WINDOW):
            part = header[at : at + WINDOW]
            buffer.bytes[: len(part)] = part
            writer.write(at, buffer.bytes[: len(part)])
        writer.finish()
        self.close()
        self.receipt = Receipt(size, digest)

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
        self, file: _OpenFile | None, number: int, turn: int, sources: dict[int, list[Fragment]], worker: Worker
    ) -> None:
        for rank, fragments in sources.items():
            if rank == self._team.rank:
                targets = [worker.buffer.select(fragment.cut, fragment.dtype) for fragment in fragments]
                self.unless_failed(partial(self._stage, fragments, targets, worker))
            else:
                self._receive(fragments, rank, turn, worker)
        if file is not None:
            self.unless_failed(lambda: file.write(number, worker.buffer))


def write_share(
    team: Team, tasks: Sequence[FileTask], owed: Sequence[FilePlan], pieces: Mapping[PieceKey, Piece]
) -> dict[Path, Receipt]:
    """Write this rank's files durably, and send its pieces of the `owed` files to their owners.

    Owners take their windows, and senders their messages, in the order of (turn, owner). Both sides of the earliest
    unfinished message are therefore always at work on it, and the exchange cannot deadlock.
    """
    writing = _Writing(team, pieces)
    files: dict[Path, _OpenFile] = {}
    writes: list[Job] = []
    for task in sorted(tasks, key=lambda task: task.plan.first_turn):
        with writing.deferring_errors():
            files[task.path] = _OpenFile(task)
        windows = fragments_of(task.plan)
        for number in range(max(1, task.plan.windows)):
            turn = task.plan.first_turn + number
            writes.append(partial(writing.write, files.get(task.path), number, turn, windows[number]))
    messages = [
        (plan.first_turn + number, plan.owner, sources[team.rank])
        for plan in owed
        for number, sources in fragments_of(plan).items()
    ]
    messages.sort(key=lambda message: message[:2])
    sends = [partial(writing.send, fragments, owner, turn) for turn, owner, fragments in messages]
    try:
        with releasing((piece.on_disk for piece in pieces.values()), team.tick) as tick:
            run_jobs([writes, sends], (piece.view for piece in pieces.values()), tick)
    finally:
        for file in files.values():
            with suppress(OSError):
                file.close()
    if writing.errors:
        raise writing.errors[0]
    return {path: file.receipt for path, file in files.items() if file.receipt is not None}
