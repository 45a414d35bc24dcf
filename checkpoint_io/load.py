"""A load from start to end: check that everything fits, read and verify the tensors, then restore the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from booster.checkpoint_io.errors import CheckpointError, CheckpointTimeoutError, name_ranks
from booster.checkpoint_io.geometry import Box
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.storage.paged import releasing
from booster.checkpoint_io.storage.parallel import in_parallel
from booster.checkpoint_io.stored import Mode, Read, Source, StoredTensor
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.workers import Job, run_jobs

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


def _jobs(fills: Iterable[Fill], *modes: Mode) -> list[list[Job]]:
    reads: dict[Source, list[Read]] = defaultdict(list)
    for tensor, target in fills:
        for box, source, key in tensor.overlapping(target.box):
            reads[source].append(Read(key, tensor.dtype, box, target))
    in_parallel(lambda source: source.open(), [source for source in reads if source.is_far])
    return [[job for source, wanted in reads.items() for job in source.jobs(wanted, mode)] for mode in modes]


def read_box(tensor: StoredTensor, box: Box | None = None) -> torch.Tensor:
    """Read part of a tensor, or all of it, into new host memory, on this rank alone."""
    box = box or Box.whole(tensor.shape)
    result = torch.empty(box.shape, dtype=tensor.dtype, device="cpu")
    read_into(tensor, Piece("", tensor.shape, box.offset, result))
    return result


def read_into(tensor: StoredTensor, piece: Piece) -> None:
    with releasing([piece.on_disk], lambda: None) as tick:
        run_jobs(_jobs([(tensor, piece)], Mode.SHARED), (), tick)


class Load:
    """Constructing it checks all that can be checked without reading tensors, and changes nothing."""

    def __init__(self, team: Team, prepare: Callable[[], Sequence[Restore]], *, verify_first: bool = False) -> None:
        self._team, self._restores = team, team.run(prepare)
        self._fills = [fill for restore in self._restores for fill in restore.fills]
        demand = _Demand(
            [restore.identity for restore in self._restores],
            sum(piece.box.numel for _, piece in self._fills),
            sum(restore.elements for restore in self._restores),
        )
        mode = team.lead(demand, _compare)
        self._jobs, *self._checks = team.run(lambda: _jobs(self._fills, mode, *[Mode.VERIFY] * verify_first))

    def run(self, threads: int) -> None:
        """Tensors are read into place, since a second copy may not fit.

        Damage can thus be met when some have changed. `verify_first` rules that out by reading everything twice.
        """
        team, pieces = self._team, [piece for _, piece in self._fills]
        if self._checks:
            team.run(lambda: run_jobs(self._checks, (), team.tick, threads))
        try:
            with releasing((piece.on_disk for piece in pieces), team.tick) as tick:
                team.run(lambda: run_jobs([self._jobs], (piece.view for piece in pieces), tick, threads))
        except CheckpointTimeoutError:
            raise
        except CheckpointError as error:
            raise type(error)(
                f"{error} Some tensors were already loaded: do not train on from them."
            ) from error.__cause__
        team.run(lambda: [restore.apply() for restore in self._restores])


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
