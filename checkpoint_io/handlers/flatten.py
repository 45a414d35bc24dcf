"""Flattening the nested `state` of a whole-run checkpoint into a list of objects, each with its handler and name."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from booster.checkpoint_io.errors import CheckpointError, join_truncated
from booster.checkpoint_io.formats.filenames import MANIFEST, METADATA, RANKS_SUFFIX, SOURCES, TENSORS_SUFFIX, item_name
from booster.checkpoint_io.handlers.base import StateItem
from booster.checkpoint_io.handlers.objects import PerRankHandler
from booster.checkpoint_io.handlers.registry import HANDLERS, handler_for
from booster.checkpoint_io.layouts.stateful import PerRank, ValidatedStateful

MAX_NESTING = 16


_MODULE_IN_MANIFESTS = "booster.checkpoint_io.parts"
"""Manifests record each object's class, and have always had this module for the two classes below."""


class _TensorState(ValidatedStateful):
    __module__ = _MODULE_IN_MANIFESTS

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"value": self._tensor.detach()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._tensor.detach().copy_(state["value"])

    def check_state(self, state: Any) -> str | None:
        saved = state.get("value") if isinstance(state, dict) else None
        fits = isinstance(saved, torch.Tensor) and saved.shape == self._tensor.shape
        return None if fits else f"it is not a tensor of the shape {list(self._tensor.shape)}"


class _GeneratorState(ValidatedStateful):
    __module__ = _MODULE_IN_MANIFESTS

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"generator": self._generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._generator.set_state(state["generator"])


def _has_state(value: object) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))


def flatten_state(state: Mapping[str, Any]) -> list[StateItem]:
    """The items are sorted by name, so that the order of a dict may differ between ranks."""
    if not isinstance(state, Mapping):
        raise CheckpointError(f"state must be a dict such as {{'model': model}}, not a {type(state).__name__}.")
    items = sorted(_walk(state, (), per_rank=False), key=lambda item: item.name)
    taken = dict.fromkeys((MANIFEST, METADATA, SOURCES), "Booster's own file")
    for item in items:
        # Case is folded because some file systems do that.
        for name in (item.name.lower() + suffix for suffix in ("", TENSORS_SUFFIX, RANKS_SUFFIX)):
            others = [
                label
                for other, label in taken.items()
                if f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/")
            ]
            if others:
                raise CheckpointError(
                    f"{item.label} and {join_truncated(others, 1)} would share the path {item.name}. Rename it."
                )
            taken[name] = item.label
    return items


def _walk(value: Any, keys: tuple[object, ...], *, per_rank: bool) -> Iterator[StateItem]:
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
        yield StateItem(
            item_name(*keys), label, HANDLERS[PerRankHandler.kind] if per_rank else handler_for(value), value
        )
    elif isinstance(value, Mapping | list | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(key, str | int):
                raise CheckpointError(f"{label} has the key {key!r}. Use strings or integers.")
            yield from _walk(child, (*keys, key), per_rank=per_rank)
    elif isinstance(value, DataLoader):
        raise CheckpointError(
            f"{label} is a plain DataLoader, which has no position. Use the one that boost() returns."
        )
    elif value is not None and not callable(value):  # A function, such as a criterion, has no state.
        raise CheckpointError(
            f"{label} is a {type(value).__name__}, which cannot be restored in place. Give it state_dict() and "
            "load_state_dict(), or pass plain values as metadata."
        )
