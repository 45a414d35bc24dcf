"""From the nested `state` of a whole-run checkpoint to a flat list of parts, each with its kind and place."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from booster.checkpoint_io.errors import CheckpointError, listing
from booster.checkpoint_io.naming import MANIFEST, METADATA, SOURCES, part_name
from booster.checkpoint_io.stateful import PerRank, Stateful

MAX_NESTING = 16
TENSORS_SUFFIX, RANKS_SUFFIX = ".tensors", ".ranks"


class Part(NamedTuple):
    name: str
    """Its path within the checkpoint."""
    label: str
    """How the user would write it: state['models'][0]."""
    kind: str
    """"model", "optimizer", "lr_scheduler", "object" or "per_rank"."""
    value: Any


class _TensorState(Stateful):
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"value": self._tensor.detach()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._tensor.detach().copy_(state["value"])

    def misfit(self, state: Any) -> str | None:
        saved = state.get("value") if isinstance(state, dict) else None
        fits = isinstance(saved, torch.Tensor) and saved.shape == self._tensor.shape
        return None if fits else f"it is not a tensor of the shape {list(self._tensor.shape)}"


class _GeneratorState(Stateful):
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"generator": self._generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._generator.set_state(state["generator"])


def _has_state(value: object) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))


def find_parts(state: Mapping[str, Any]) -> list[Part]:
    """Sorted by name, so that the order of a dict does not matter between ranks."""
    if not isinstance(state, Mapping):
        raise CheckpointError(f"state must be a dict such as {{'model': model}}, not a {type(state).__name__}.")
    parts = sorted(_walk(state, (), per_rank=False), key=lambda part: part.name)
    taken = dict.fromkeys((MANIFEST, METADATA, SOURCES), "Booster's own file")
    for part in parts:
        # Case is folded because some file systems do that.
        for name in (part.name.lower() + suffix for suffix in ("", TENSORS_SUFFIX, RANKS_SUFFIX)):
            others = [
                label
                for other, label in taken.items()
                if f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/")
            ]
            if others:
                raise CheckpointError(
                    f"{part.label} and {listing(others, 1)} would share the path {part.name}. Rename it."
                )
            taken[name] = part.label
    return parts


def _walk(value: Any, keys: tuple[object, ...], *, per_rank: bool) -> Iterator[Part]:
    label = "state" + "".join(f"[{key!r}]" for key in keys)
    if len(keys) > MAX_NESTING:
        raise CheckpointError(f"{label} is nested over {MAX_NESTING} levels deep, or contains itself.")
    if isinstance(value, PerRank):
        yield from _walk(value.value, keys, per_rank=True)
    elif isinstance(value, torch.Tensor):
        yield from _walk(_TensorState(value), keys, per_rank=per_rank)
    elif isinstance(value, torch.Generator):
        yield from _walk(_GeneratorState(value), keys, per_rank=per_rank)
    elif keys and _has_state(value):
        yield Part(part_name(*keys), label, "per_rank" if per_rank else _kind_of(value), value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(key, str | int):
                raise CheckpointError(f"{label} has the key {key!r}. Use strings or integers.")
            yield from _walk(item, (*keys, key), per_rank=per_rank)
    elif isinstance(value, DataLoader):
        raise CheckpointError(
            f"{label} is a plain DataLoader, which has no position. Use the one that boost() returns."
        )
    elif value is not None and not callable(value):  # a function, as a criterion may be, has no state
        raise CheckpointError(
            f"{label} is a {type(value).__name__}, which cannot be restored in place. Give it state_dict() and "
            "load_state_dict(), or pass plain values as metadata."
        )


def _kind_of(value: object) -> str:
    for kind, name in ((nn.Module, "model"), (Optimizer, "optimizer"), (LRScheduler, "lr_scheduler")):
        if isinstance(value, kind):
            return name
    own = value.per_rank if isinstance(value, Stateful) else isinstance(value, DataLoader)  # as torchdata's is
    return "per_rank" if own else "object"
