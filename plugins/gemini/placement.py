"""Dividing optimizer state into chunks, and choosing each chunk's tier."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from booster.checkpoint_io.torch_internals import local_tensor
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


class Policy(Protocol):
    measures: bool
    """Whether it must be asked again once a forward and backward pass have run."""

    def tiers(self, sizes: list[int], staging: int, *, warm: bool) -> list[Tier]:
        """For chunks of these sizes. A step needs `staging` bytes of the device besides."""


@dataclass
class Static:
    off_device: float
    on_disk: float
    measures = False

    def tiers(self, sizes: list[int], staging: int, *, warm: bool) -> list[Tier]:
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
        self._promised = dict.fromkeys(Tier, 0)
        """To the optimizers before this one, whose state the peak may not show yet."""

    def _room(self, device: torch.device, budget: float | None, tier: Tier, staging: int) -> float:
        allowed, needed = memory.budget_bytes(device, budget), memory.peak(device) + staging
        if budget is not None and needed > allowed:
            warnings.warn(
                f"Without any optimizer state, training needs {needed / 1e9:.2f} GB on the {tier.name.lower()}, and "
                f"the budget is {allowed / 1e9:.2f} GB. Use smaller batches, more ranks or activation checkpointing.",
                stacklevel=1,
            )
        return allowed - needed - self._promised[tier]

    def tiers(self, sizes: list[int], staging: int, *, warm: bool) -> list[Tier]:
        if not warm:
            memory.reset_peak(self._device)
            return [self._cold] * len(sizes)
        rooms = {Tier.DEVICE: self._room(self._device, self._budget, Tier.DEVICE, staging)}
        if self._device.type != "cpu":
            rooms[Tier.HOST] = self._room(torch.device("cpu"), self._host_budget, Tier.HOST, 0)
        tiers = []
        for size in sizes:
            tiers.append(tier := next((tier for tier, room in rooms.items() if size <= room), Tier.DISK))
            self._promised[tier] += size
            if tier in rooms:
                rooms[tier] -= size
        return tiers
