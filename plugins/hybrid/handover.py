"""What one pipeline stage gives the next, and its form, which stays the same from batch to batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io.core.geometry import Shape
from booster.plugins.torch_internals import map_leaves, tensors_in


@dataclass(frozen=True)
class Slot:
    """The place of a tensor that travels."""

    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class Blank:
    """The place of a tensor that stays behind, since later stages need only its shape."""

    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class Withheld:
    """The place of any other object that stays behind."""


class Handover(NamedTuple):
    outputs: dict[str, list[Any]]
    """What the modules of earlier stages returned in each of their calls, with a `Blank` for most tensors."""
    router_logits: tuple[torch.Tensor, ...]
    """The router logits of all layers so far: transformers computes one auxiliary loss over them."""


class Form(NamedTuple):
    """A `Handover` without its values."""

    outline: Any
    slots: tuple[Slot, ...]

    @classmethod
    def of(cls, handover: Handover) -> "Form":
        outline = replace_leaves(torch.Tensor, _slot, handover)
        return cls(outline, tuple(map(_slot, tensors_in(handover))))

    def build(self, tensors: Iterable[torch.Tensor]) -> Handover:
        values = iter(tensors)
        handover: Handover = replace_leaves(Slot, lambda _: next(values), self.outline)
        return handover


def _slot(tensor: torch.Tensor) -> Slot:
    return Slot(tuple(tensor.shape), tensor.dtype)


def replace_leaves(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree, lambda _: False)


def keeping(outputs: Any, *, whole: bool = False, main: torch.Tensor | None = None) -> Any:
    """A module's outputs for later stages: the `whole` of them, or only the `main` tensor and the integers.

    No placeholder could mark an integer as unknown. Tensors are copied, as the model may go on to change them in place.
    """

    def keep(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            travels = whole or leaf is main or not leaf.is_floating_point()
            return leaf.clone() if travels else Blank(tuple(leaf.shape), leaf.dtype)
        if isinstance(leaf, Blank | Withheld | bool | int | float | str | torch.Size | None):
            return leaf
        if whole:
            raise TypeError(
                f"A module returned a {type(leaf).__name__}, which cannot go to the next stage. Return tensors, or "
                "tuples, lists or dicts of them, and turn any cache off with use_cache=False."
            )
        return Withheld()

    return map_leaves(keep, outputs, lambda _: False)


def replayed(outputs: Any, device: torch.device) -> Any:
    """A blank becomes NaN, so that a model which needs more than its shape cannot go wrong unnoticed."""

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, Blank):
            filler = float("nan") if leaf.dtype.is_floating_point else 0
            return torch.full(leaf.shape, filler, dtype=leaf.dtype, device=device)
        return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(fill, outputs, lambda _: False)
