"""Writing one rank's files and stripes, chunk by chunk, while it sends other ranks the pieces that they need."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

from booster.checkpoint_io.core.deferred_errors import DeferredErrors
from booster.checkpoint_io.core.monitor import Monitor
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.host_windows import HostWindows
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.fragments import fragments_of
from booster.checkpoint_io.planning.rank_plan import FilePlan, PieceKey
from booster.checkpoint_io.save.exchange import ChunkExchange, Sources
from booster.checkpoint_io.storage.io_workers import IOWorker, Job, run_jobs
from booster.checkpoint_io.storage.mmap_file import releasing_pages


class Destination(Protocol):
    """A file or a stripe, which takes its chunks in any order and from any thread."""

    @property
    def plan(self) -> FilePlan: ...

    def write(self, number: int, chunk: memoryview) -> None:
        """The chunk is aligned for direct I/O, and may be longer than the plan says."""

    def abandon(self) -> None:
        """Called when a chunk has failed, so that the file cannot be finished."""

    def close(self) -> None:
        """Called when all threads have ended."""


class Writer:
    def __init__(
        self, comm: Communicator, pieces: Mapping[PieceKey, Piece], threads: int, monitor: Monitor, *, are_copies: bool
    ) -> None:
        """Pieces that `are_copies` are written from where they lie. Live tensors pass through a buffer, so that the
        checksums fit the data even if another thread or process is changing them."""
        self._comm, self._pieces, self._threads, self._monitor = comm, pieces, threads, monitor
        self._are_copies = are_copies

    def run(self, destinations: Sequence[Destination], files_to_send: Sequence[FilePlan]) -> None:
        """Every rank calls it, with nothing that could fail since the last agreement.

        Writers take their chunks, and senders their messages, in the order of (turn, writer). Both sides of the
        earliest unfinished message are therefore always at work on it, and the exchange cannot deadlock.
        """
        comm, errors, plans = self._comm, DeferredErrors(), [*(each.plan for each in destinations), *files_to_send]
        chunks = [
            (each, number, fragments_of(each.plan).get(number, {}))
            for each in sorted(destinations, key=lambda each: each.plan.first_turn)
            for number in range(max(1, each.plan.chunks))
        ]
        messages = [
            (plan.first_turn + number, plan.owner, sources[comm.rank])
            for plan in files_to_send
            for number, sources in fragments_of(plan).items()
        ]
        messages.sort(key=lambda message: message[:2])
        if not plans:
            return
        peers = {rank for _, _, sources in chunks for rank in sources} | {owner for _, owner, _ in messages}
        peers.discard(comm.rank)
        comm.link(peers)
        with HostWindows(comm, self._threads, plans[0].chunk_bytes) as windows, _closing_all(destinations):
            windows.start_over_links(peers)
            exchange = ChunkExchange(comm, self._pieces, windows, errors, plans[0].chunk_bytes)
            writes: list[Job] = [partial(self._write, exchange, errors, *chunk) for chunk in chunks]
            sends: list[Job] = [partial(exchange.send, fragments, owner, turn) for turn, owner, fragments in messages]
            advance = self._monitor.count_jobs(len(writes) + len(sends), comm.on_progress)
            pieces = self._pieces.values()
            with releasing_pages((piece.on_disk for piece in pieces), advance) as on_progress:
                run_jobs([writes, sends], (piece.view for piece in pieces), on_progress, self._threads, windows.leave)
        errors.raise_first()

    def _write(
        self,
        exchange: ChunkExchange,
        errors: DeferredErrors,
        destination: Destination,
        number: int,
        sources: Sources,
        worker: IOWorker,
    ) -> None:
        plan = destination.plan
        try:
            chunk = exchange.find_in_place(sources, plan.length_of(number)) if self._are_copies else None
            if chunk is None:
                chunk = exchange.assemble(sources, plan.first_turn + number, worker)
            errors.attempt(partial(destination.write, number, chunk))
        except Exception as error:
            errors.errors.append(error)
            raise
        finally:
            if errors.errors:
                destination.abandon()


@contextmanager
def _closing_all(destinations: Sequence[Destination]) -> Iterator[None]:
    try:
        yield
    finally:
        for each in destinations:
            with suppress(OSError):
                each.close()
