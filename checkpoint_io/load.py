"""A load from start to end: check that everything fits, read and verify the tensors, then restore the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError, name_ranks
from booster.checkpoint_io.geometry import Box
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.storage.paged import releasing
from booster.checkpoint_io.stored import Mode, Read, Source, StoredTensor
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.workers import THREADS, Job, run_jobs

Fill = tuple[StoredTensor, Piece]


@dataclass
class Restore:
    """What one rank will do to load one object. Preparing it changes nothing."""

    identity: str
    """Tells this save from others, so that ranks cannot load different ones."""
    fills: list[Fill] = field(default_factory=list)
    apply: Callable[[], object] = lambda: None
    """Runs once the tensors of all objects on all ranks have been verified."""
    elements: int = 0
    """How many the checkpoint holds for this object."""


def _jobs(fills: Iterable[Fill], mode: Mode) -> list[Job]:
    reads: dict[Source, list[Read]] = defaultdict(list)
    for tensor, target in fills:
        wanted = target.box
        for box, source, key in tensor.pieces:
            if box.intersect(wanted) is not None:
                reads[source].append(Read(key, tensor.dtype, box, target))
    return [job for source, wanted_reads in reads.items() for job in source.jobs(wanted_reads, mode)]


def read_box(tensor: StoredTensor, box: Box | None = None) -> torch.Tensor:
    """Read part of a tensor, or all of it, into new host memory, on this rank alone."""
    box = box or Box.whole(tensor.shape)
    result = torch.empty(box.shape, dtype=tensor.dtype, device="cpu")
    read_into(tensor, Piece("", tensor.shape, box.offset, result))
    return result


def read_into(tensor: StoredTensor, piece: Piece) -> None:
    with releasing([piece.on_disk], lambda: None) as tick:
        run_jobs([_jobs([(tensor, piece)], Mode.SHARED)], (), tick)


def run_load(
    team: Team, prepare: Callable[[], Sequence[Restore]], *, threads: int = THREADS, verify_first: bool = False
) -> None:
    """Tensors are read into place, since a second copy may not fit.

    Damage can thus be met when some have changed. `verify_first` rules that out by reading everything twice.
    """

    restores = team.run(prepare)
    fills = [fill for restore in restores for fill in restore.fills]
    demand = _Demand(
        [restore.identity for restore in restores],
        sum(piece.box.numel for _, piece in fills),
        sum(restore.elements for restore in restores),
    )
    mode = team.lead(demand, _compare)
    jobs = team.run(lambda: _jobs(fills, mode))
    if verify_first:
        team.run(lambda: run_jobs([_jobs(fills, Mode.VERIFY)], (), team.tick, threads))
    try:
        with releasing((piece.on_disk for _, piece in fills), team.tick) as tick:
            team.run(lambda: run_jobs([jobs], (piece.view for _, piece in fills), tick, threads))
    except CheckpointDamagedError as error:
        raise CheckpointDamagedError(f"{error} Some tensors were already loaded: do not train on from them.") from None
    team.run(lambda: [restore.apply() for restore in restores])


class _Demand(NamedTuple):
    identities: list[str]
    wanted: int
    stored: int


def _compare(demands: list[_Demand]) -> list[Mode]:
    """Check that all ranks load the same, and tell them whether their reads overlap."""
    odd = [rank for rank, demand in enumerate(demands) if demand.identities != demands[0].identities]
    if odd:
        raise CheckpointError(
            f"Rank 0 and {name_ranks(odd)} opened different checkpoints, or load different objects, so nothing was "
            "loaded. Pass the same path and state on every rank."
        )
    shared = sum(demand.wanted for demand in demands) > 1.25 * demands[0].stored
    return [Mode.SHARED if shared else Mode.ALONE] * len(demands)
