"""Noticing that replicas of a model differ. A save takes a share of the weights from each, which would mix them."""

import warnings
from collections.abc import Mapping, Sequence

from xxhash import xxh3_64_digest

from booster.checkpoint_io.core.sampling import sample_digests
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.rank_plan import PieceKey
from booster.checkpoint_io.save.request import SaveRequest

_SAMPLED_ELEMENTS = 1 << 17

Summary = dict[bytes, bytes]
"""For each group of a rank's pieces, a hash of their names and boxes, and one of their values."""

Drift = tuple[bytes, int, int]
"""A group, and two ranks whose values for it differ."""


class ReplicaSamples:
    """Samples of one rank's weights, in two groups for each model, so that a rank sends only a few bytes.

    Whole tensors and shards form separate groups, because more ranks hold the same whole tensors than the same shards.
    """

    def __init__(self, request: SaveRequest, pieces: Mapping[PieceKey, Piece]) -> None:
        weights = {
            key: piece
            for key, piece in pieces.items()
            if request.sets[key[0]].whole and piece.authoritative and piece.on_disk is None
        }
        digests = sample_digests([piece.view for piece in weights.values()], _SAMPLED_ELEMENTS)
        groups: dict[tuple[int, bool], dict[PieceKey, bytes]] = {}
        for (key, piece), digest in zip(weights.items(), digests, strict=True):
            groups.setdefault((key[0], piece.box.shape == piece.global_shape), {})[key] = digest
        self._groups = {xxh3_64_digest(ascii(list(group)).encode()): group for group in groups.values()}

    def summary(self) -> Summary:
        return {name: xxh3_64_digest(b"".join(group.values())) for name, group in self._groups.items()}

    def warn(self, comm: Communicator, drift: Drift) -> None:
        """All ranks call it. The coordinator names a tensor that differs."""
        group, first, second = drift
        by_rank = comm.gather(self._groups[group] if comm.rank in (first, second) else {})
        if comm.is_coordinator:
            name = next(key[1] for key, digest in by_rank[first].items() if by_rank[second][key] != digest)
            warnings.warn(
                f"'{name}' differs between ranks {first} and {second}, so the replicas have drifted apart, and those "
                "of the lowest rank are saved. Make every rank take the same steps: for one, give a scheduler such as "
                "ReduceLROnPlateau a metric from booster.reduce().",
                stacklevel=1,
            )
        comm.barrier()


def find_drift(summaries: Sequence[Summary]) -> Drift | None:
    first: dict[bytes, int] = {}
    for rank, summary in enumerate(summaries):
        for group, digest in summary.items():
            if summaries[first.setdefault(group, rank)][group] != digest:
                return group, first[group], rank
    return None
