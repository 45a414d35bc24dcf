"""A load from its requests to the restored objects: `plan_load` changes nothing, and `load` does the rest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from booster.checkpoint_io.core.monitor import Monitor
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError, CheckpointTimeoutError, name_ranks
from booster.checkpoint_io.formats.stored import Fill, ReadMode, read_jobs
from booster.checkpoint_io.storage.io_workers import Job, run_jobs
from booster.checkpoint_io.storage.mmap_file import releasing_pages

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


class LoadPlan(NamedTuple):
    requests: Sequence[LoadRequest]
    verify_jobs: list[Job] | None
    read_jobs: list[Job]


class _Demand(NamedTuple):
    identities: list[str]
    nbytes: int


def plan_load(comm: Communicator, requests: Sequence[LoadRequest], *, verify_first: bool) -> LoadPlan:
    """Check that all ranks load the same checkpoint, and that its files hold what the requests expect."""
    fills = [fill for request in requests for fill in request.fills]
    wanted = sum(piece.box.numel * tensor.dtype.itemsize for tensor, piece in fills)
    demands = comm.gather_alike(_Demand([request.identity for request in requests], wanted))
    if others := [rank for rank, demand in enumerate(demands) if demand.identities != demands[0].identities]:
        raise CheckpointError(
            f"Rank 0 and {name_ranks(others)} opened different checkpoints, or load different objects, so nothing was "
            "loaded. Pass the same path and state on every rank."
        )
    reads_overlap = sum(demand.nbytes for demand in demands) > 1.25 * sum(request.nbytes for request in requests)
    mode = comm.broadcast(ReadMode.SHARED if reads_overlap else ReadMode.ALONE)
    verified = fills + [fill for request in requests for fill in request.read_later]
    plan = LoadPlan(requests, read_jobs(verified, ReadMode.VERIFY) if verify_first else None, read_jobs(fills, mode))
    comm.barrier()
    return plan


def load(comm: Communicator, plan: LoadPlan, threads: int, monitor: Monitor) -> None:
    """Every rank calls it.

    Tensors are read into place, since a second copy may not fit in memory. Damage may therefore show after some have
    changed. Verifying first rules that out, by reading everything twice.
    """
    pieces = [piece for request in plan.requests for _, piece in request.fills]
    with comm.sharing_errors():
        if plan.verify_jobs is not None:
            with monitor.phase("verify"):
                run_jobs([plan.verify_jobs], (), monitor.count_jobs(len(plan.verify_jobs), comm.on_progress), threads)
                comm.barrier()

        with monitor.phase("read"), _warning_of_partial_load(), comm.sharing_errors():
            advance = monitor.count_jobs(len(plan.read_jobs), comm.on_progress)
            with releasing_pages((piece.on_disk for piece in pieces), advance) as on_progress:
                run_jobs([plan.read_jobs], (piece.view for piece in pieces), on_progress, threads)
            comm.barrier()

        monitor.close_progress_bar()  # The user's code may print.
        with monitor.phase("apply"):
            for request in plan.requests:
                request.apply()
            monitor.nbytes = comm.broadcast(sum(request.nbytes for request in plan.requests))


@contextmanager
def _warning_of_partial_load() -> Iterator[None]:
    try:
        yield
    except CheckpointTimeoutError:
        raise
    except CheckpointError as error:
        raise type(error)(f"{error}{PARTLY_LOADED}") from error.__cause__
