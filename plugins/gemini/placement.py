"""Dividing optimizer state into chunks, and choosing each chunk's tier."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch

from booster.checkpoint_io.core.torch_internals import local_tensor
from booster.plugins.gemini import memory
from booster.plugins.gemini.tiers import Tier


class Chunk(NamedTuple):
    """Consecutive parameters of one group. Their state shares a tier, and is moved and stepped together."""

    group: int
    parameters: list[torch.Tensor]


def make_chunks(groups: Iterable[Iterable[torch.Tensor]], elements: int) -> Iterator[Chunk]:
    """A parameter whose shard has more than `elements` is a chunk by itself."""
    for number, parameters in enumerate(groups):
        chunk, filled = Chunk(number, []), 0
        for parameter in parameters:
            size = local_tensor(parameter).numel()
            if chunk.parameters and filled + size > elements:
                yield chunk
                chunk, filled = Chunk(number, []), 0
            chunk.parameters.append(parameter)
            filled += size
        if chunk.parameters:
            yield chunk


class PlacementPolicy(Protocol):
    measures: bool
    """Whether it must be asked again once a forward and backward pass have run."""

    def tiers(self, sizes: list[int], staging: int, owner: object, *, warm: bool) -> list[Tier]:
        """For an optimizer's chunks of these sizes. A step needs `staging` bytes of the device besides."""


@dataclass
class Static:
    off_device: float
    on_disk: float
    measures = False

    def tiers(self, sizes: list[int], staging: int, owner: object, *, warm: bool) -> list[Tier]:
        tiers, before, total = [], 0, sum(sizes)
        for size in sizes:
            middle = min((before + size / 2) / (total or 1), 1 - 1e-9)
            tiers.append(Tier.DISK if middle < self.on_disk else Tier.HOST if middle < self.off_device else Tier.DEVICE)
            before += size
        return tiers


class Auto:
    """Fills the device up to its budget, then host memory up to its own, and leaves the rest to the disk."""

    measures = True

    def __init__(self, device: torch.device, budget: float | None, host_budget: float | None, cold: Tier) -> None:
        """`cold` is where state waits that is loaded before anything is measured."""
        self._device, self._budget, self._host_budget, self._cold = device, budget, host_budget, cold
        self._placed: WeakKeyDictionary[Any, Counter[Tier]] = WeakKeyDictionary()
        self._needed: dict[Tier, int] = {}
        """The highest peak so far, without any optimizer's state."""

    def _room(self, device: torch.device, budget: float | None, tier: Tier, staging: int, owner: object) -> float:
        resident = sum(placed[tier] for placed in self._placed.values())
        needed = self._needed[tier] = max(self._needed.get(tier, 0), memory.peak(device) - resident)
        allowed = memory.budget_bytes(device, budget)
        if budget is not None and needed + staging > allowed:
            warnings.warn(
                f"Without any optimizer state, training needs {(needed + staging) / 1e9:.2f} GB on the "
                f"{tier.name.lower()}, and the budget is {allowed / 1e9:.2f} GB. Use smaller batches, more ranks or "
                "activation checkpointing.",
                stacklevel=1,
            )
        return allowed - needed - staging - sum(each[tier] for key, each in self._placed.items() if key is not owner)

    def tiers(self, sizes: list[int], staging: int, owner: object, *, warm: bool) -> list[Tier]:
        if not warm:
            memory.reset_peak(self._device)
            return [self._cold] * len(sizes)
        rooms = {Tier.DEVICE: self._room(self._device, self._budget, Tier.DEVICE, staging, owner)}
        if self._device.type != "cpu":
            rooms[Tier.HOST] = self._room(torch.device("cpu"), self._host_budget, Tier.HOST, 0, owner)
        tiers, placed = [], Counter[Tier]()
        for size in sizes:
            tiers.append(next((tier for tier, room in rooms.items() if placed[tier] + size <= room), Tier.DISK))
            placed[tiers[-1]] += size
        self._placed[owner] = placed
        return tiers
