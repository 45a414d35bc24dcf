"""Loading into a live state tree as DCP does: its tensors are filled in place, and its other values replaced.

A place in a tree is known by its keys joined with dots, so `{"a": {"b": x}}` and `{"a.b": x}` match.
"""

import io
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import starmap
from operator import setitem
from typing import Any
from urllib.parse import unquote

import torch

from booster.checkpoint_io.core.torch_internals import is_dtensor
from booster.checkpoint_io.errors import join_truncated, mismatched
from booster.checkpoint_io.formats.checksummed_json import parsing
from booster.checkpoint_io.formats.contents import SavedItem
from booster.checkpoint_io.formats.filenames import item_name
from booster.checkpoint_io.formats.state_tree import describe, holds_tree, open_tree_tensors
from booster.checkpoint_io.formats.stored import Fill, StoredTensor
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.base import ConvertibleHandler
from booster.checkpoint_io.handlers.optimizer import OptimizerHandler
from booster.checkpoint_io.handlers.registry import HANDLERS
from booster.checkpoint_io.layouts.pieces import tensor_pieces
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.storage.remote import Location


def saved_tree(reader: RunReader) -> dict[str, Any]:
    """A checkpoint as a tree, with a `StoredTensor` in place of each tensor.

    Of one that was saved from live objects, it has the metadata, models, optimizers and schedulers.
    """
    if holds_tree(reader):
        return dict(describe(open_tree_tensors(reader)))
    tree = reader.read_metadata()
    for name, entry in reader.items.items():
        if isinstance(handler := HANDLERS.get(entry.kind), ConvertibleHandler):
            with parsing(reader.root / name):
                place = "model" if name == item_name("model") else unquote(name.replace("/", "."))
                tree[place] = _as_state_dict(handler, handler.open(reader, name))
    return tree


def _as_state_dict(handler: ConvertibleHandler, saved: SavedItem) -> Any:
    """An optimizer's state is keyed by name, as in DCP's `get_state_dict`."""
    export = handler.export(saved)
    tensors: dict[str, Any] = export.tensors or {}
    state_dict = handler.to_state_dict(export.content, tensors)
    if isinstance(handler, OptimizerHandler):
        names = [name for group in export.content["groups"] for name in group["params"]]
        state_dict["state"] = {
            names[key] if isinstance(key, int) else key: each for key, each in state_dict["state"].items()
        }
        for group in state_dict["param_groups"]:
            group["params"] = [names[number] for number in group["params"]]
    return state_dict


def _children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """None for a value that is replaced as a whole, such as a list of numbers."""
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list) and any(
        isinstance(each, torch.Tensor | StoredTensor) or _children(each) is not None for each in node
    ):
        return enumerate(node)
    return None


def _places(node: Any, prefix: str) -> Iterable[tuple[str, Any]]:
    for key, child in _children(node) or ():
        yield f"{prefix}{key}", child
        yield from _places(child, f"{prefix}{key}.")


def _has_parameters(saved: list[Any], live: list[Any]) -> bool:
    """A stage of a pipeline has only some of a group's names. Positions must all match."""
    return set(live) <= set(saved) if all(isinstance(key, str) for key in live) else live == saved


class TreeLoad:
    """Notes what to read into a live tree, and which of its values to replace afterwards."""

    def __init__(self, saved: Mapping[str, Any], path: Location) -> None:
        self._saved, self._path = dict(_places(saved, "")), path
        self._fills: list[Fill] = []
        self._changes: list[Callable[[], None]] = []
        self._whole: dict[StoredTensor, torch.Tensor] = {}
        self._missing: list[str] = []
        self._problems: list[str] = []

    def add(self, container: Any, key: Any, place: str, parameters: list[torch.Tensor] | None = None) -> None:
        """Load `container[key]`. If that is an optimizer's state dict, `parameters` may be its parameters."""
        live = container[key]
        if isinstance(live, Mapping) and {"state", "param_groups"} <= live.keys():
            self._add_optimizer(live, place, parameters)
        elif (children := _children(live)) is not None:
            for child, _ in children:
                self.add(live, child, f"{place}.{child}")
        elif place not in self._saved:
            self._missing.append(place)
        elif isinstance(live, torch.Tensor):
            self._add_tensor(container, key, place)
        else:
            value = self.allocate(self._saved[place])
            self._changes.append(
                partial(setitem, container, key, io.BytesIO(value) if isinstance(live, io.BytesIO) else value)
            )

    def _add_tensor(self, container: Any, key: Any, place: str) -> None:
        live, saved = container[key], self._saved[place]
        if isinstance(saved, int | float) and not live.shape:
            saved = torch.tensor(saved, dtype=torch.float64 if isinstance(saved, float) else None)
        if not isinstance(saved, StoredTensor | torch.Tensor) or saved.shape != live.shape:
            found = list(saved.shape) if hasattr(saved, "shape") else f"of the type {type(saved).__name__}"
            self._problems.append(f"'{place}' is {found} in the checkpoint and {list(live.shape)} here")
        elif not torch.can_cast(saved.dtype, live.dtype) and live.dtype != torch.bool:
            self._problems.append(f"'{place}' is {saved.dtype} in the checkpoint and {live.dtype} here")
        elif isinstance(saved, torch.Tensor):
            self._changes.append(lambda: live.detach().copy_(saved))
        else:
            if type(live) is torch.Tensor and live.is_meta:
                live = torch.empty_like(live, device="cpu")
                self._changes.append(partial(setitem, container, key, live))
            self._fills += [(saved, piece) for piece in tensor_pieces(place, live)]

    def _add_optimizer(self, live: Any, place: str, parameters: list[torch.Tensor] | None) -> None:
        """An optimizer that has taken no step has no state to fill, so it gets that of its parameters anew."""
        keys = [key for group in live["param_groups"] for key in group["params"]]
        for key in live.keys() - {"state", "param_groups"}:
            self.add(live, key, f"{place}.{key}")
        self.add(live, "state", f"{place}.state")
        for number, group in enumerate(live["param_groups"]):
            for key in [key for key in group if key not in ("params", "param_names")]:
                self.add(group, key, f"{place}.param_groups.{number}.{key}")
            saved = self._saved.get(f"{place}.param_groups.{number}", {})
            if not _has_parameters(saved.get("params", ()), group["params"]):
                self._missing.append(f"the parameters of {place}.param_groups.{number}")
            # A scheduler adds settings, such as initial_lr, that the live groups may not have yet.
            for key in saved.keys() - group.keys() - {"param_names"}:
                self._changes.append(partial(setitem, group, key, self.allocate(saved[key])))
        for number, key in enumerate(keys):
            if not live["state"].get(key) and (saved := self._saved.get(f"{place}.state.{key}")):
                state = self.allocate(saved, parameters[number] if parameters else None)
                self._changes.append(partial(setitem, live["state"], key, state))

    def allocate(self, saved: Any, like: Any = None) -> Any:
        """A copy of a saved value, with host memory for its tensors.

        `like` may have DTensors in some of the same places. A tensor at or below one is sharded like it, if its shape
        is the same.
        """
        if isinstance(saved, StoredTensor):
            if is_dtensor(like) and like.shape == saved.shape:
                value = torch.empty_like(like, dtype=saved.dtype, requires_grad=False)
            elif saved in self._whole:  # Tied weights stay one tensor.
                return self._whole[saved]
            else:
                value = self._whole[saved] = torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
            self._fills += [(saved, piece) for piece in tensor_pieces("", value)]
            return value

        def allocate_child(key: Any, child: Any) -> Any:
            return self.allocate(child, like.get(key) if isinstance(like, Mapping) else None if key == "step" else like)

        if isinstance(saved, dict):
            copied = saved.copy()
            for key, child in saved.items():
                copied[key] = allocate_child(key, child)
            return copied
        if isinstance(saved, deque):
            return deque(starmap(allocate_child, enumerate(saved)), saved.maxlen)
        return type(saved)(starmap(allocate_child, enumerate(saved))) if type(saved) in (list, tuple) else saved

    def request(self, identity: str, *, strict: bool = True) -> LoadRequest:
        if strict and self._missing:
            self._problems.append(f"missing from the checkpoint: {join_truncated(self._missing)}")
        if self._problems:
            fix = (
                "Build the state as it was when saved. DefaultLoadPlanner(allow_partial_load=True) skips missing keys."
            )
            raise mismatched(self._path, "state_dict", self._problems[:10], fix)

        def apply() -> None:
            for change in self._changes:
                change()

        return LoadRequest(
            identity, self._fills, apply, sum(each.nbytes for each in {stored for stored, _ in self._fills})
        )
