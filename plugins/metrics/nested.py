"""Values in nested dicts, lists and tuples. Each leaf is named by its path, so the order of keys does not matter."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from booster.checkpoint_io.core.torch_internals import is_dtensor


def map_named(
    function: Callable[[str, Any], Any],
    value: Any,
    is_leaf: Callable[[Any], bool] = lambda _: False,
    path: str = "value",
) -> Any:
    """Call `function(path, leaf)` for each leaf. Any mapping comes back as a plain dict."""
    if is_leaf(value) or not isinstance(value, Mapping | list | tuple):
        return function(path, value)
    if isinstance(value, Mapping):
        return {key: map_named(function, item, is_leaf, f"{path}[{key!r}]") for key, item in value.items()}
    items = [map_named(function, item, is_leaf, f"{path}[{number}]") for number, item in enumerate(value)]
    if hasattr(value, "_fields"):
        return type(value)(*items)
    return items if isinstance(value, list) else tuple(items)


def flatten(value: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> tuple[Any, dict[str, Any]]:
    """The value with paths in place of its leaves, and the leaves by path."""
    leaves: dict[str, Any] = {}

    def take(path: str, leaf: Any) -> str:
        if is_dtensor(leaf):
            raise ValueError(f"{path} is a DTensor, which has only this rank's part. Pass its full_tensor().")
        if isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided:
            raise ValueError(f"{path} is not a dense tensor. Pass its to_dense().")
        leaves[path] = leaf
        return path

    return map_named(take, value, is_leaf), leaves


def unflatten(structure: Any, leaves: dict[str, Any]) -> Any:
    return map_named(lambda _, path: leaves[path], structure)


def different_paths(leaves: Mapping[str, Any], first: Mapping[str, Any]) -> str | None:
    """How two replicas' values differ in their structure, if they do."""
    different = sorted(leaves.keys() ^ first.keys())
    return f"only some replicas have {different[0]}. Pass the same keys and nesting on all." if different else None
