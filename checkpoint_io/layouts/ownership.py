"""Which ranks hold which entries of a model or an optimizer. They differ if each rank has a stage of a pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Ownership:
    """One rank's view. By default, all ranks hold the same entries."""

    rank: int = 0
    first_holders: Mapping[str, int] = field(default_factory=dict)
    """The lowest rank that holds each entry."""
    elsewhere: frozenset[str] = frozenset()
    """The entries that only other ranks hold."""
    in_conflict: bool = False
    """Whether a tensor that should be a replica has other values on some rank."""

    def is_first(self, name: str) -> bool:
        return self.first_holders.get(name, 0) == self.rank

    @property
    def is_first_of_any(self) -> bool:
        return self.rank == 0 or self.rank in self.first_holders.values()


class Inventory(NamedTuple):
    """What one rank holds of an object that no plugin has placed."""

    names: list[str]
    unproven: dict[str, torch.Tensor]
    """Parameters that are saved as replicas, although nothing is known to keep them equal on all ranks."""
    trained: bool
    """Whether any parameter is trainable."""
    buffers: Mapping[str, torch.Tensor] = {}
    """They may differ between replicas, but two stages should not each have their own under one name."""
