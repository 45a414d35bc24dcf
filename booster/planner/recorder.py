"""Counting the bytes that a forward and a backward pass allocate and free, block by block."""

import weakref
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from booster.planner import phantoms
from booster.planner.torch_internals import CAST, TorchDispatchMode
from booster.plugins.torch_internals import next_node_number, running_node_number, tensors_in


@dataclass
class Cost:
    """What a part of a pass does to memory, in bytes from where it began."""

    activations: int = 0
    casts: int = 0
    """The half-precision copies of weights that autocast makes."""
    gradients: int = 0
    peak: int = 0
    """The most at any time, if each gradient is added to one that exists already."""
    peak_with_gradients: int = 0
    """The same if the gradients are new, and so stay."""

    def add(self, size: int, *, cast: bool = False) -> None:
        self.casts += size * cast
        self.activations += size * (not cast)
        self.peak = max(self.peak, self.activations + self.casts)
        self.peak_with_gradients = max(self.peak_with_gradients, self.activations + self.casts + self.gradients)


@dataclass
class Span:
    """One call of a block, or what runs between two blocks."""

    block: str | None
    forward: Cost = field(default_factory=Cost)
    backward: Cost = field(default_factory=Cost)
    release: Cost = field(default_factory=Cost)
    """What it allocated and the end of the forward pass frees, such as its part of a cache."""
    input_bytes: int = 0
    """What a pipeline stage that began with this block would have to receive."""


@dataclass
class _Allocation:
    size: int
    span: Span
    is_cast: bool
    is_output: bool = False


class Recorder(TorchDispatchMode):
    """Runs each operator on phantoms, and charges its results to the span that is running."""

    def __init__(self, parameters: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.spans = [Span(None)]
        self.in_backward = False
        self._weights = {id(phantoms.storage_of(parameter)) for parameter in parameters}
        self._first_nodes = [0]
        self._span = self.spans[0]
        self._ended_at: int | None = None
        """The number of the next autograd node when the latest block ended, if no span has begun since."""
        self._live: dict[int, _Allocation] = {}

    def begin(self, block: str | None, input_bytes: int = 0) -> Span:
        self._first_nodes.append(next_node_number() if self._ended_at is None else self._ended_at)
        self._span, self._ended_at = Span(block, input_bytes=input_bytes), None
        self.spans.append(self._span)
        return self._span

    def end(self, outputs: Any) -> None:
        """What is freed before the next operator still counts for this span, as the block's input often is."""
        self._ended_at = next_node_number()
        for tensor in tensors_in(outputs):
            if allocation := self._live.get(id(phantoms.storage_of(tensor))):
                allocation.is_output = True

    def take_gradient(self, parameter: torch.Tensor) -> None:
        """Count it apart from the activations, as each plugin keeps gradients in its own way."""
        parameter.grad = None
        self._span.backward.gradients += parameter.nbytes
        self._span.backward.add(0)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.in_backward:
            # A node belongs to the span that made it. Those that accumulate gradients have the highest number.
            if 0 <= (node := running_node_number()) < self._first_nodes[-1]:
                self._span = self.spans[bisect_right(self._first_nodes, node) - 1]
        elif self._ended_at is not None:
            self.begin(None)
        results = phantoms.run(operator, args, kwargs or {})
        if not operator.is_view:
            inputs = {id(phantoms.storage_of(tensor)) for tensor in tensors_in((args, kwargs))}
            for storage in map(phantoms.storage_of, tensors_in(results)):
                if id(storage) not in inputs and id(storage) not in self._live:
                    self._allocate(storage, is_cast=operator is CAST and inputs <= self._weights)
        return results

    def begin_backward(self) -> None:
        self.in_backward = True
        self._first_nodes.append(next_node_number())

    def stop(self) -> None:
        """Later frees do not count."""
        self._live.clear()

    def _cost(self) -> Cost:
        return self._span.backward if self.in_backward else self._span.forward

    def _allocate(self, storage: torch.UntypedStorage, *, is_cast: bool) -> None:
        self._live[id(storage)] = _Allocation(storage.nbytes(), self._span, is_cast)
        self._cost().add(storage.nbytes(), cast=is_cast)
        weakref.finalize(storage, self._free, id(storage))

    def _free(self, key: int) -> None:
        if (allocation := self._live.pop(key, None)) is not None:
            lingered = not self.in_backward and allocation.span is not self._span and not allocation.is_output
            cost = allocation.span.release if lingered else self._cost()
            cost.add(-allocation.size, cast=allocation.is_cast)
