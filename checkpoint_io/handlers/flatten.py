"""Flattening the nested `state` of a whole-run checkpoint into a list of objects, each with its handler and name."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.filenames import MANIFEST, METADATA, RANKS_SUFFIX, SOURCES, TENSORS_SUFFIX, item_name
from booster.checkpoint_io.handlers.base import StateItem
from booster.checkpoint_io.handlers.context import is_model
from booster.checkpoint_io.handlers.model import ModelHandler
from booster.checkpoint_io.handlers.objects import ObjectHandler, PerRankHandler
from booster.checkpoint_io.handlers.optimizer import OptimizerHandler
from booster.checkpoint_io.handlers.plain_tensors import MODULE_IN_MANIFESTS, TensorState
from booster.checkpoint_io.handlers.registry import HANDLERS, handler_for
from booster.checkpoint_io.layouts import deepspeed_internals as deepspeed
from booster.checkpoint_io.layouts.stateful import PerRank, ValidatedStateful
from booster.checkpoint_io.layouts.wrappers import unwrap_optimizer, unwrap_scheduler

MAX_NESTING = 16


class _GeneratorState(ValidatedStateful):
    __module__ = MODULE_IN_MANIFESTS

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"generator": self._generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._generator.set_state(state["generator"])


class FlatState:
    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise CheckpointError(f"state must be a dict such as {{'model': model}}, not a {type(state).__name__}.")
        self.items: list[StateItem] = []
        """They are sorted by name, so that the order of a dict may differ between ranks."""
        self.containers: list[StateItem] = []
        """The lists and dicts within the state, each with the handler that a tensor in it would have."""
        self.unsaved: list[str] = []
        """The labels of callable objects that have attributes, but no `state_dict`."""
        self._walk(state, (), per_rank=False)
        self._add_engine_parts()
        self.items.sort(key=lambda item: item.name)
        _check_paths(self.items)

    def objects(self) -> dict[str, Any]:
        """The models, optimizers and tensors, by label."""
        tensors = {item.label: item.value.tensor for item in self.items if isinstance(item.value, TensorState)}
        kinds = ModelHandler, OptimizerHandler
        return {item.label: item.value for item in self.items if isinstance(item.handler, kinds)} | tensors

    def _add_engine_parts(self) -> None:
        """A DeepSpeed engine stands for its optimizer and scheduler too, as in its own `save_checkpoint`."""
        models = (item for item in self.items if isinstance(item.handler, ModelHandler))
        engines = [item for item in models if deepspeed.is_engine(item.value)]
        listed = [unwrap_scheduler(unwrap_optimizer(item.value)) for item in self.items]
        for item in engines:
            optimizer, scheduler = deepspeed.optimizer_of(item.value), item.value.lr_scheduler
            for name, part in (("optimizer", optimizer), ("lr_scheduler", scheduler)):
                inner = getattr(part, "optimizer", part) if part is optimizer else part
                if not _has_state(part) or any(each is part or each is inner for each in listed):
                    continue
                is_free = len(engines) == 1 and all(each.name.partition("/")[0] != name for each in self.items)
                path = name if is_free else f"{item.name}.{name}"
                self.items.append(StateItem(path, f"{item.label}.{name}", handler_for(part), part))

    def _walk(self, value: Any, keys: tuple[object, ...], *, per_rank: bool) -> None:
        label = "state" + "".join(f"[{key!r}]" for key in keys)
        if len(keys) > MAX_NESTING:
            raise CheckpointError(f"{label} is nested over {MAX_NESTING} levels deep, or contains itself.")
        plain_handler = HANDLERS[PerRankHandler.kind if per_rank else ObjectHandler.kind]
        if isinstance(value, PerRank):
            self._walk(value.value, keys, per_rank=True)
        elif isinstance(value, torch.Tensor):
            self.items.append(StateItem(item_name(*keys), label, plain_handler, TensorState(value, keys[-1])))
        elif isinstance(value, torch.Generator):
            self.items.append(StateItem(item_name(*keys), label, plain_handler, _GeneratorState(value)))
        elif keys and (_has_state(value) or (is_model(value) and not per_rank)):
            self.items.append(
                StateItem(item_name(*keys), label, plain_handler if per_rank else handler_for(value), value)
            )
        elif isinstance(value, Mapping | list | tuple):
            if keys:
                self.containers.append(StateItem(item_name(*keys), label, plain_handler, value))
            for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
                if not isinstance(key, str | int):
                    raise CheckpointError(f"{label} has the key {key!r}. Use strings or integers.")
                self._walk(child, (*keys, key), per_rank=per_rank)
        elif isinstance(value, DataLoader):
            raise CheckpointError(
                f"{label} is a plain DataLoader, which has no position. Use the one that boost() returns."
            )
        elif callable(value):  # A function, such as a criterion, has no state.
            if _has_attributes(value):
                self.unsaved.append(label)
        elif value is not None:
            raise CheckpointError(
                f"{label} is a {type(value).__name__}, which cannot be restored in place. Give it state_dict() and "
                "load_state_dict(), or pass plain values as metadata."
            )


def _has_state(value: object) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))


def _has_attributes(value: object) -> bool:
    if inspect.isroutine(value) or inspect.isclass(value) or hasattr(value, "__wrapped__"):
        return False
    return bool(getattr(value, "__dict__", None) or getattr(value, "__slots__", None))


def _check_paths(items: list[StateItem]) -> None:
    """No object's files may have another's names, or lie in its folder. Case is folded, as some file systems do."""
    files = dict.fromkeys((MANIFEST, METADATA, SOURCES), "Booster's own file")
    folders: dict[str, str] = {}
    for item in items:
        name = item.name.lower()
        parents = [name[:position] for position, character in enumerate(name) if character == "/"]
        own = [name + suffix for suffix in ("", TENSORS_SUFFIX, RANKS_SUFFIX)]
        others = [*map(files.get, (*own, *parents)), *map(folders.get, own)]
        if other := next(filter(None, others), None):
            raise CheckpointError(f"{item.label} and {other} would share the path {item.name}. Rename it.")
        files.update(dict.fromkeys(own, item.label))
        folders.update(dict.fromkeys(parents, item.label))
