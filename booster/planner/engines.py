"""When each engine allocates and frees gradients, gathered weights and the buffers of its collectives."""

from dataclasses import dataclass

import torch

from booster.planner.holdings import Group, Holdings
from booster.planner.layout import Layout
from booster.planner.recorder import Cost, Span
from booster.plugins import distributed


@dataclass
class Meter:
    """The bytes on a device besides the weights and the optimizer's state, and the most that there have been."""

    gradients: int = 0
    activations: int = 0
    buffers: int = 0
    peak: int = 0
    most_activations: int = 0
    most_buffers: int = 0

    def touch(self, activations: int = 0, buffers: int = 0) -> None:
        """So much more is needed for a moment."""
        self.peak = max(self.peak, self.gradients + self.activations + activations + self.buffers + buffers)
        self.most_activations = max(self.most_activations, self.activations + activations)
        self.most_buffers = max(self.most_buffers, self.buffers + buffers)

    def allocate(self, buffers: int) -> None:
        self.buffers += buffers
        self.touch()

    def spend(self, cost: Cost, *, keeps_gradients: bool = False) -> None:
        peak = cost.peak_with_gradients if keeps_gradients else cost.peak
        self.peak = max(self.peak, self.gradients + self.activations + self.buffers + peak)
        self.most_activations = max(self.most_activations, self.activations + cost.peak - max(0, cost.casts))
        self.activations += cost.activations
        self.allocate(cost.casts)


class Replicated:
    """ZeRO's stages 0 and 1, in which the weights and gradients of a rank's part of the model are whole."""

    def __init__(self, meter: Meter, holdings: Holdings, layout: Layout) -> None:
        self._meter, self._layout, self._groups = meter, layout, holdings.groups
        self._trained = [size for group in holdings.groups for size in group.trained]
        if layout.gradients_in_buckets:
            meter.gradients = sum(self._trained)
        elif layout.has_ddp_buckets:
            meter.allocate(sum(self._trained))

    def forward(self, spans: list[Span]) -> None:
        for span in spans:
            self._meter.spend(span.forward)

    def backward(self, spans: list[Span]) -> None:
        is_first = not self._meter.gradients
        for span in reversed(spans):
            self._meter.spend(span.backward, keeps_gradients=is_first)
            self._meter.gradients += span.backward.gradients * is_first
        self._meter.gradients = sum(self._trained)  # Other batches may use weights that this one does not.

    def finish(self) -> None:
        """Under `hybrid`, gradients move out of their buckets one bucket at a time."""
        for peers in {group.peers for group in self._groups if self._layout.is_hybrid} - {1}:
            sizes = [size for group in self._groups if group.peers == peers for size in group.trained]
            self._meter.touch(buffers=largest_bucket(sizes))


class Sharded:
    """FSDP2, which gathers a block's weights into a buffer and copies them out, and averages gradients in another."""

    def __init__(self, meter: Meter, holdings: Holdings, layout: Layout) -> None:
        self._meter, self._units, self._reshards = meter, holdings.units, layout.zero_stage == 3
        self._gathered: set[str | None] = set()
        self._reduced: set[str | None] = set()
        self._gather_buffer = self._reduce_buffer = 0

    def forward(self, spans: list[Span]) -> None:
        self._reshard(*self._gathered)
        self._gather(None)
        for span in spans:
            if is_block := span.block is not None and span.block in self._units:
                self._gather(span.block)
            self._meter.spend(span.forward)
            if is_block and self._reshards:
                self._reshard(span.block)
        self._replace_gather_buffer(0)

    def backward(self, spans: list[Span]) -> None:
        blocks = [span.block for span in spans if span.block is not None and span.block in self._units]
        self._unshard(None, blocks)
        of_root = 0
        for span in reversed(spans):
            if is_block := bool(blocks) and span.block == blocks[-1]:
                self._unshard(blocks.pop(), blocks)
            self._meter.spend(span.backward, keeps_gradients=True)
            self._meter.allocate(span.backward.gradients)
            if is_block:
                self._reduce(span.block, span.backward.gradients)
            else:
                of_root += span.backward.gradients
        self._reduce(None, of_root)
        self._meter.allocate(-self._reduce_buffer)
        self._reduce_buffer = 0
        self._meter.gradients = sum(sum(g.trained) for groups in self._units.values() for g in groups if not g.on_host)

    def finish(self) -> None:
        """The backward pass has left nothing to do."""

    def _replace_gather_buffer(self, size: int) -> None:
        self._meter.allocate(size)
        self._meter.allocate(-self._gather_buffer)
        self._gather_buffer = size

    def _gather(self, unit: str | None) -> None:
        """In the forward pass, a buffer stays until the next one is filled."""
        if unit not in self._gathered:
            self._gathered.add(unit)
            for group in reversed(self._units[unit]):
                self._replace_gather_buffer(_buffer_size(group))
                self._meter.allocate(group.gathered)

    def _unshard(self, unit: str | None, earlier: list[str]) -> None:
        """In the backward pass, the buffer of the block before is filled ahead."""
        if not self._gather_buffer:
            self._gather(unit)
        elif unit not in self._gathered:
            self._gathered.add(unit)
            self._meter.allocate(sum(group.gathered for group in self._units[unit]))
        self._replace_gather_buffer(0)
        if earlier and earlier[-1] not in self._gathered and self._units[earlier[-1]]:
            self._replace_gather_buffer(_buffer_size(self._units[earlier[-1]][-1]))

    def _reshard(self, *units: str | None) -> None:
        for unit in self._gathered.intersection(units):
            self._gathered.remove(unit)
            self._meter.allocate(-sum(group.gathered for group in self._units[unit]))

    def _reduce(self, unit: str | None, gradients: int) -> None:
        """Each buffer stays until the next one is needed."""
        self._reshard(unit)
        for group in self._units[unit]:
            self._meter.allocate(group.reduced - self._reduce_buffer)
            self._reduce_buffer = group.reduced
            self._meter.allocate(-gradients)
            gradients = 0
            if unit in self._reduced or group.on_host:
                self._meter.touch(buffers=sum(group.trained))
            else:
                self._meter.gradients += sum(group.trained)
                self._meter.touch()
        self._meter.allocate(-gradients)
        self._reduced.add(unit)


def _buffer_size(group: Group) -> int:
    return group.gathered if group.peers > 1 else 0


def largest_bucket(sizes: list[int]) -> int:
    tensors = (torch.empty(size, dtype=torch.uint8, device="meta") for size in sizes)
    return max((sum(map(len, bucket)) for bucket in distributed.buckets(tensors)), default=0)
