"""The arguments of a transformers decoder layer that have an entry for each token."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from booster.plugins.hybrid.context.attention import SEQUENCE, Sequence
from booster.plugins.torch_internals import map_tensors

Select = Callable[[torch.Tensor, int], torch.Tensor]
"""Takes some tokens of a tensor, given the dimension that counts them."""

_TOKEN_DIMS = {"position_ids": -1, "cache_position": -1, "position_embeddings": -2}


@cache
def _argument_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


class LayerCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: list[str]

    @classmethod
    def of(cls, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LayerCall":
        return cls(args, kwargs, _argument_names(type(layer).forward))

    def get(self, name: str) -> Any:
        return {**dict(zip(self.names, self.args, strict=False)), **self.kwargs}.get(name)

    @property
    def hidden(self) -> torch.Tensor:
        hidden: torch.Tensor = self.get(self.names[0])
        return hidden

    def replacing(self, name: str, value: Any) -> "LayerCall":
        args = list(self.args)
        if name in self.names[: len(args)]:
            args[self.names.index(name)] = value
            return self._replace(args=tuple(args))
        return self._replace(kwargs={**self.kwargs, name: value})

    def with_hidden(self, hidden: torch.Tensor) -> "LayerCall":
        return self.replacing(self.names[0], hidden)

    def for_tokens(self, select: Select, sequence: Sequence) -> "LayerCall":
        """With the positions of only some tokens. The mask stays whole, as attention sees all tokens."""
        call = self.replacing(SEQUENCE, sequence)
        for name, dim in _TOKEN_DIMS.items():
            if (value := self.get(name)) is not None:
                call = call.replacing(name, map_tensors(partial(_select, select, dim, sequence.length), value))
        return call


def _select(select: Select, dim: int, length: int, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim < -dim or tensor.shape[dim] != length:
        raise ValueError(f"its positions have the shape {list(tensor.shape)} for sequences of {length} tokens")
    return select(tensor, dim)


def first_output(outputs: Any) -> torch.Tensor:
    hidden: torch.Tensor = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
    return hidden
