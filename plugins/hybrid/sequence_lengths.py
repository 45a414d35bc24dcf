"""The whole length of a sequence of which this rank has a part. Parts differ in length, so one does not tell."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.shard_spec import DimRanges
from booster.plugins.torch_internals import next_node_number, running_node_number

_KEPT_PASSES = 1024


class SequenceLengths:
    """The stage that splits a sequence knows its length. A later one asks its peers, once in a pass."""

    def __init__(self, peers: ParallelGroup) -> None:
        self._peers = peers
        self.current: int | None = None
        """That of the forward pass under way, once it is known."""
        self._earlier: deque[tuple[range, int | None]] = deque(maxlen=_KEPT_PASSES)
        """For activation checkpointing: the numbers of each pass's autograd nodes, and its length."""
        self._in_pass = False

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        first_node, self.current, self._in_pass = next_node_number(), None, True
        try:
            yield
        finally:
            self._in_pass = False
            if torch.is_grad_enabled():
                self._earlier.appendleft((range(first_node, next_node_number()), self.current))

    def whole(self, part: int) -> int:
        """All peers must call it, each with the length of its part."""
        node = running_node_number()
        known = self.current if self._in_pass else next((n for nodes, n in self._earlier if node in nodes), None)
        if known is None or DimRanges.chunk(0, known, self._peers).ranges[0][1] != part:
            known = self.current = self._peers.total(part)
        return known
