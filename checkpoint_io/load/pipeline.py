"""A load from its requests to the restored objects: `plan_load` changes nothing, and `load` does the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from booster.checkpoint_io.core.monitor import Monitor
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.host_windows import Address, HostWindows
from booster.checkpoint_io.errors import CheckpointError, CheckpointTimeoutError, name_ranks
from booster.checkpoint_io.formats.stored import Fill, ReadMode, read_jobs
from booster.checkpoint_io.formats.window_read import WindowRead
from booster.checkpoint_io.load.host_reads import read_as_a_host
from booster.checkpoint_io.storage import fs, posix
from booster.checkpoint_io.storage.io_workers import Job
from booster.checkpoint_io.storage.mmap_file import releasing_pages
from booster.checkpoint_io.storage.ranges import REQUEST_BYTES
from booster.checkpoint_io.storage.spool import Spool
from booster.checkpoint_io.storage.tuning import MAX_THREADS, window_bytes

PARTLY_LOADED = " Some tensors were already loaded: do not train on from them."


@dataclass
class LoadRequest:
    """What one rank will do to load one object. Building it changes nothing."""

    identity: str
    """Identifies the save that it comes from, so that ranks cannot load different ones."""
    fills: list[Fill] = field(default_factory=list)
    apply: Callable[[], object] = lambda: None
    """Hands the values to the object, once all ranks have read and verified all tensors."""
    nbytes: int = 0
    """The size of the object's stored tensors."""
    read_later: list[Fill] = field(default_factory=list)
    """What `apply` is likely to read by itself. These are only verified."""
    new_fills: list[Fill] = field(default_factory=list)
    """Fills of memory that nothing uses before `apply`. Reading into it changes nothing."""


class _Pass(NamedTuple):
    jobs: list[Job]
    fills: list[Fill]
    """Those that the jobs carry out."""


class LoadPlan(NamedTuple):
    requests: Sequence[LoadRequest]
    verify: _Pass | None
    read: _Pass
    windows: HostWindows
    ranks_on_host: int


class _Demand(NamedTuple):
    identities: list[str]
    nbytes: int
    host: str
    address: Address


def plan_load(
    comm: Communicator, requests: Sequence[LoadRequest], cleanup: ExitStack, *, verify_first: bool
) -> LoadPlan:
    """Check that all ranks load the same checkpoint, and that its files hold what the requests expect."""
    windows = cleanup.enter_context(HostWindows(comm, MAX_THREADS, window_bytes(REQUEST_BYTES)))
    fills = [fill for request in requests for fill in request.fills]
    new_fills = [fill for request in requests for fill in request.new_fills]
    wanted = sum(piece.box.numel * tensor.dtype.itemsize for tensor, piece in fills + new_fills)
    identities = [request.identity for request in requests]
    demands = comm.gather_alike(_Demand(identities, wanted, posix.host_id(), windows.address))
    if others := [rank for rank, demand in enumerate(demands) if demand.identities != demands[0].identities]:
        raise CheckpointError(
            f"Rank 0 and {name_ranks(others)} opened different checkpoints, or load different objects, so nothing was "
            "loaded. Pass the same path and state on every rank."
        )
    reads_overlap = sum(demand.nbytes for demand in demands) > 1.25 * sum(request.nbytes for request in requests)
    addresses: dict[str, dict[int, Address]] = defaultdict(dict)
    for rank, demand in enumerate(demands):
        addresses[demand.host][rank] = demand.address
    mode, on_this_host = comm.scatter(
        [(ReadMode.SHARED if reads_overlap else ReadMode.ALONE, addresses[demand.host]) for demand in demands]
    )
    if verify_first:
        verified = fills + [fill for request in requests for fill in request.read_later]
        verify = _Pass(read_jobs(new_fills, mode) + read_jobs(verified, ReadMode.VERIFY), new_fills)
    else:
        verify, fills = None, fills + new_fills
    plan = LoadPlan(requests, verify, _Pass(read_jobs(fills, mode), fills), windows, len(on_this_host))
    neighbours = {rank: address for rank, address in on_this_host.items() if rank != comm.rank}
    are_able = comm.gather(windows.open(neighbours))
    able = {host: [rank for rank in ranks if are_able[rank]] for host, ranks in addresses.items()}
    peers = comm.scatter([able[demand.host] for demand in demands])
    windows.start(set(peers) - {comm.rank} if comm.rank in peers else ())
    return plan


def load(comm: Communicator, plan: LoadPlan, threads: int, monitor: Monitor) -> None:
    """Every rank calls it.

    Tensors are read into place, since a second copy may not fit in memory. Damage may therefore show after some have
    changed. Verifying first rules that out. It reads new memory into place, and leaves the rest in the page cache or
    in a spool, so that storage is still read once.
    """
    with comm.sharing_errors(), ExitStack() as cleanup:
        if plan.verify is not None:
            with monitor.phase("verify"):
                _add_spool([*plan.verify.jobs, *plan.read.jobs], plan.ranks_on_host, cleanup)
                _run(comm, plan.verify, plan.windows, threads, monitor)

        with monitor.phase("read"), _warning_of_partial_load(), comm.sharing_errors():
            _run(comm, plan.read, plan.windows, threads, monitor)

        monitor.close_progress_bar()  # The user's code may print.
        with monitor.phase("apply"):
            for request in plan.requests:
                request.apply()
            monitor.nbytes = comm.broadcast(sum(request.nbytes for request in plan.requests))


def _run(comm: Communicator, reading: _Pass, windows: HostWindows, threads: int, monitor: Monitor) -> None:
    pieces = [piece for _, piece in reading.fills]
    advance = monitor.count_jobs(len(reading.jobs), comm.on_progress)
    with releasing_pages((piece.on_disk for piece in pieces), advance) as on_progress:
        read_as_a_host(comm, windows, reading.jobs, (piece.view for piece in pieces), on_progress, threads)
    comm.barrier()


def _add_spool(jobs: list[Job], ranks_on_host: int, cleanup: ExitStack) -> None:
    downloads = [job for job in jobs if isinstance(job, WindowRead) and fs.is_remote(job.file.source)]
    size = sum(stop - start for job in downloads if job.mode is ReadMode.VERIFY for start, stop in job.runs)
    if size and (spool := Spool.if_there_is_room(size * ranks_on_host)) is not None:
        cleanup.enter_context(closing(spool))
        for job in downloads:
            job.spool = spool


@contextmanager
def _warning_of_partial_load() -> Iterator[None]:
    try:
        yield
    except CheckpointTimeoutError:
        raise
    except CheckpointError as error:
        raise type(error)(f"{error}{PARTLY_LOADED}") from error.__cause__
