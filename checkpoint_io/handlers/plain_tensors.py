"""Tensors that are listed directly in a checkpoint's `state`, and restored in place.

Each is an object with files of its own. Where there are many, they are packed into one object, so that a thousand
small tensors cost no more than one large one.
"""

import warnings
from collections.abc import Iterator, MutableMapping
from typing import Any
from urllib.parse import unquote

import torch

from booster.checkpoint_io.errors import join_truncated
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.base import StateItem
from booster.checkpoint_io.layouts.stateful import ValidatedStateful

MODULE_IN_MANIFESTS = "booster.checkpoint_io.parts"
"""Manifests record each object's class, and have always had this module for Booster's own."""

MAX_UNPACKED = 16


class _TensorState(ValidatedStateful):
    __module__ = MODULE_IN_MANIFESTS

    def __init__(self, tensor: torch.Tensor, key: object) -> None:
        self.tensor, self.key = tensor, key

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"value": self.tensor}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.tensor.detach().copy_(state["value"])

    def check_state(self, state: Any) -> str | None:
        saved = state.get("value") if isinstance(state, dict) else None
        if not isinstance(saved, torch.Tensor) or saved.shape != self.tensor.shape:
            return f"it is not a tensor of the shape {list(self.tensor.shape)}"
        fits = torch.can_cast(saved.dtype, self.tensor.dtype) or self.tensor.dtype == torch.bool
        return None if fits else f"it is {saved.dtype} in the checkpoint and {self.tensor.dtype} here"


TensorState = _TensorState
_TENSOR_CLASS = f"{MODULE_IN_MANIFESTS}.{_TensorState.__qualname__}"


class _AbsentTensor(ValidatedStateful):
    """A saved tensor for which a list or dict has no place yet."""

    def __init__(self, container: Any, key: object, device: torch.device) -> None:
        self._container, self._key, self._device = container, key, device

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        if isinstance(self._container, list):
            self._container += [None] * (int(str(self._key)) + 1 - len(self._container))
        self._container[self._key] = state["value"].to(self._device)


class _Pack(ValidatedStateful):
    __module__ = MODULE_IN_MANIFESTS

    def __init__(self, members: list[StateItem]) -> None:
        self._members = members

    def state_dict(self) -> dict[str, Any]:
        return {member.name: member.value.state_dict() for member in self._members}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for member in self._members:
            member.value.load_state_dict(state[member.name])

    def check_state(self, state: Any) -> str | None:
        problems = ((member, member.value.check_state(state.get(member.name))) for member in self._members)
        return next((f"{member.label}: {problem}" for member, problem in problems if problem), None)


def _pack_item(name: str, members: list[StateItem]) -> StateItem:
    return StateItem(name, f"{members[0].label} and the other tensors of state", members[0].handler, _Pack(members))


def pack_for_saving(items: list[StateItem]) -> tuple[list[StateItem], dict[str, str]]:
    """The items to store, and for each packed tensor, the name of its pack."""
    packs: dict[str, list[StateItem]] = {}
    for item in items:
        if isinstance(item.value, _TensorState):
            packs.setdefault(f"_{item.handler.kind}_pack", []).append(item)
    packs = {name: members for name, members in packs.items() if len(members) > MAX_UNPACKED}
    packed = {member.name: name for name, members in packs.items() for member in members}
    return [item for item in items if item.name not in packed] + list(map(_pack_item, packs, packs.values())), packed


def describe_tensor(item: StateItem) -> dict[str, Any]:
    """What the manifest needs to know of a tensor, to put it back into an empty list or dict."""
    if not isinstance(item.value, _TensorState):
        return {}
    return {"key": item.value.key, "on_host": item.value.tensor.is_cpu}


def pack_for_loading(items: list[StateItem], reader: RunReader) -> list[StateItem]:
    packs: dict[str, list[StateItem]] = {}
    for item in items:
        if pack := reader.items[item.name].pack:
            packs.setdefault(pack, []).append(item)
    return [item for item in items if not reader.items[item.name].pack] + list(map(_pack_item, packs, packs.values()))


def absent_tensors(
    containers: list[StateItem], items: list[StateItem], reader: RunReader, device: torch.device
) -> Iterator[StateItem]:
    """Items for the saved tensors of a list that is shorter now, or of a dict that is empty now, as after a restart."""
    present, by_name = {item.name for item in items}, {container.name: container for container in containers}
    empty, lost = tuple(f"{each.name}/" for each in containers if not each.value), []
    for name, entry in reader.items.items():
        parent, _, last = name.rpartition("/")
        container = by_name.get(parent)
        key = entry.key if entry.key is not None else int(last) if last.isdecimal() else unquote(last)
        if name in present:
            continue
        if (
            container is not None
            and entry.class_name == _TENSOR_CLASS
            and _has_room(container.value, key, len(reader.items))
        ):
            value = _AbsentTensor(container.value, key, torch.device("cpu") if entry.on_host else device)
            yield StateItem(name, f"{container.label}[{key!r}]", container.handler, value)
        elif name.startswith(empty):
            lost.append(name)
    if lost:
        warnings.warn(
            f"{reader.root} holds {join_truncated(lost, 4)}, but their list or dict in state is empty, so they were "
            "not loaded. Build them before loading, or keep them in an object with state_dict() and load_state_dict().",
            stacklevel=1,
        )


def _has_room(container: Any, key: object, limit: int) -> bool:
    if isinstance(container, list):
        return isinstance(key, int) and len(container) <= key < limit
    return isinstance(container, MutableMapping) and not container
