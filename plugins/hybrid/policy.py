"""Policies: how a model may be split."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

Cut = int | tuple[int, int]
"""A dimension, or a dimension and the number of equal matrices that lie end to end along it."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Modules are named as in `named_modules()`, and `*` stands for any one part of a name."""

    tensor: Mapping[str, str] = field(default_factory=dict)
    """For `tp_size`: a style for each Linear or Embedding to split. docs/models.md lists the styles."""
    divide: Sequence[str] = ()
    """Integer attributes to divide by `tp_size`, such as "blocks.*.attention.heads"."""
    shard: Mapping[str, Cut] = field(default_factory=dict)
    """Parameters that have an entry for each head or channel, each with the dimension to split by `tp_size`."""
    layers: str | Sequence[str] | None = None
    """For `pp_size`: the list of layers that the model calls in turn, each on the output of the one before. Several
    lists, such as an encoder's and a decoder's, come in the order in which they run."""
    first: Sequence[str] = ()
    """What runs only before the layers, and so belongs to the first stage."""
    carried: Sequence[str] = ()
    """The modules whose outputs later stages need too, and so receive."""
    last: Sequence[str] = ()
    """What runs only after the layers. Parameters of anything else are kept on every stage."""
    experts: Sequence[str] = ()
    """For `ep_size`: the modules that are called as `experts(tokens, indices, weights)`."""

    def __post_init__(self) -> None:
        for name in ("divide", "first", "carried", "last", "experts"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, [value])

    @property
    def layer_lists(self) -> list[str]:
        return [self.layers] if isinstance(self.layers, str) else list(self.layers or ())


def dim_and_parts(cut: Cut) -> tuple[int, int]:
    return (cut, 1) if isinstance(cut, int) else cut


def matching(root: nn.Module, pattern: str) -> dict[str, nn.Module]:
    if "*" not in pattern:
        try:
            return {pattern: root.get_submodule(pattern)}
        except AttributeError:
            return {}
    expression = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
    return {name: module for name, module in root.named_modules() if expression.fullmatch(name)}


def select(root: nn.Module, pattern: str) -> dict[str, nn.Module]:
    if not (found := matching(root, pattern)):
        raise ValueError(f"The policy names '{pattern}', but the model has no such module. See model.named_modules().")
    return found


def is_within(name: str, parent: str) -> bool:
    """Whether a module is another, or lies inside it."""
    return not parent or f"{name}.".startswith(f"{parent}.")


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def ancestors(name: str) -> list[str]:
    """From the root down to the module itself."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
