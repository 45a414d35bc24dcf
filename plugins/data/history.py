"""Which batches a loader has given to this rank, so that results can be put back in the order of the data."""

from dataclasses import dataclass
from typing import NamedTuple


class BatchInfo(NamedTuple):
    samples: int
    is_padding: bool = False
    """Whether the batch only repeats data, because this rank would otherwise have had none for the step."""


Batches = list[tuple[BatchInfo, int]]
"""Consecutive batches, each with how often it occurs in a row. An endless stream thus takes constant memory."""


class LoopHistory:
    """The batches of one loop over a loader."""

    def __init__(self, *, interleaved: bool) -> None:
        self.interleaved = interleaved
        """Whether a step's samples are dealt to the replicas one at a time, rather than as whole batches."""
        self.ended = False
        self._all: Batches = []
        self._recent: Batches = []
        self._gathered = False

    def add(self, batch: BatchInfo) -> None:
        if self._gathered:
            self._recent, self._gathered = [], False
        for batches in (self._all, self._recent):
            earlier = batches.pop()[1] if batches and batches[-1][0] == batch else 0
            batches.append((batch, earlier + 1))

    def start_gather(self) -> list[Batches]:
        """The batches that a value gathered now may come from, the likeliest choice first.

        Within the loop, that is those since the previous gather, or the last one alone. After it, it is all of them, or
        those that the loop's last gather has left over.
        """
        if self.ended:
            return [self._all] if self._gathered or self._recent == self._all else [self._all, self._recent]
        self._gathered = True
        return [self._recent, [(batch, 1) for batch, _ in self._recent[-1:]]]


@dataclass
class LatestLoop:
    """Shared by a plugin's loaders. It points to the loop that gave the most recent batch."""

    history: LoopHistory | None = None
    steps: int = 0
    """How many steps the plugin's optimizers have taken in this process."""
