"""Tracing only a few of a model's equal blocks. The others hand their input on, and get the cost of a traced one."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from booster.planner.recorder import Recorder, Span
from booster.plugins.torch_internals import map_leaves, map_tensors, tensors_in

_TRACED = 3
"""The first and the last of equal blocks also allocate or free what all share. The one between is typical."""


@dataclass
class _Kind:
    """The calls of blocks that are built alike, with inputs of the same shapes."""

    spans: list[Span] = field(default_factory=list)
    outputs: Any = None
    """Those of a traced call, with the position of a matching input for each tensor. None if one has no match."""


class Repeats:
    def __init__(self, blocks: dict[str, nn.Module], recorder: Recorder) -> None:
        self._recorder = recorder
        self._kinds: dict[Hashable, _Kind] = defaultdict(_Kind)
        for name, block in blocks.items():
            block.forward = partial(self._call, name, _structure(block), block.forward)

    def _call(self, name: str, structure: Hashable, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._recorder.in_backward:  # Activation checkpointing runs the block again.
            return forward(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        kind = self._kinds[structure, tuple(map(_outline, inputs))]
        computed = {*inputs[:1], *(tensor for tensor in inputs if tensor.requires_grad)}  # Each stage makes the masks.
        kind.spans.append(self._recorder.begin(name, sum(tensor.nbytes for tensor in computed)))
        if len(kind.spans) > _TRACED and kind.outputs is not None:
            outputs = kind.outputs(inputs)
        else:
            outputs = forward(*args, **kwargs)
            kind.outputs = _hand_on(inputs, outputs) if len(kind.spans) <= _TRACED else None
        self._recorder.end(outputs)
        return outputs

    def spans(self) -> list[Span]:
        """Those of the whole model, as if every block had run."""
        models: dict[int, Span] = {}
        for kind in self._kinds.values():
            if kind.outputs is not None and len(kind.spans) > _TRACED:
                _, typical, last, *_ = kind.spans
                models |= {id(span): typical for span in kind.spans[1:-1]} | {id(kind.spans[-1]): last}
        return [replace(models.get(id(span), span), block=span.block) for span in self._recorder.spans]


def _outline(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.requires_grad


def _structure(block: nn.Module) -> Hashable:
    switches = tuple(value for value in vars(block).values() if isinstance(value, bool))
    return tuple(map(type, block.modules())), tuple(map(_outline, block.parameters())), switches


def _hand_on(inputs: list[torch.Tensor], outputs: Any) -> Callable[[list[torch.Tensor]], Any] | None:
    """A function that builds such outputs from a call's inputs, if each of them looks like an input."""
    outlines = list(map(_outline, inputs))
    if not (results := tensors_in(outputs)) or any(_outline(result) not in outlines for result in results):
        return None
    positions = map_tensors(lambda result: _Position(outlines.index(_outline(result))), outputs)  # type: ignore[arg-type,return-value]
    return lambda tensors: map_leaves(
        lambda leaf: tensors[leaf] if isinstance(leaf, _Position) else leaf, positions, lambda _: False
    )


class _Position(int):
    """Stands for one of a call's input tensors."""
