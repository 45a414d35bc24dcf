"""Learning-rate schedulers, as one JSON file or one torch file."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from booster.checkpoint_io.errors import CheckpointError, join_truncated, mismatched
from booster.checkpoint_io.formats.checksummed_json import Content, checksum, dump_document
from booster.checkpoint_io.formats.contents import CheckpointContents, SavedItem
from booster.checkpoint_io.formats.json_codec import decode, encode
from booster.checkpoint_io.formats.lazy_tree import read_tree
from booster.checkpoint_io.formats.open import read_scheduler
from booster.checkpoint_io.formats.torch_file import serialise
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.base import ConvertibleHandler, Export, StateItem
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.handlers.objects import ObjectHandler
from booster.checkpoint_io.handlers.optimizer_load import update_settings
from booster.checkpoint_io.layouts.wrappers import unwrap_scheduler
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.storage.remote import Location


class SchedulerHandler(ConvertibleHandler):
    kind = "lr_scheduler"

    def accepts(self, value: object) -> bool:
        return isinstance(unwrap_scheduler(value), LRScheduler)

    def save(self, context: Context, request: SaveRequest, item: StateItem) -> Content:
        request.documents[context.path / item.name] = document = serialise_scheduler(item.value, item.label)
        request.replica_hashes[item.label] = checksum(document)
        return self.manifest_entry(type(unwrap_scheduler(item.value)))

    def open(self, reader: RunReader, name: str) -> SavedItem:
        path = reader.root / name
        _, _, state = read_scheduler(path, reader.manifest.read_json(path))
        return SavedItem(self.kind, value=state)

    def load(self, context: Context, reader: RunReader, item: StateItem, *, strict: bool) -> LoadRequest:
        path, keep_lr = reader.root / item.name, context.load_options.keep_lr
        if was_wrapped(item, reader):
            state = read_tree(ObjectHandler().open(reader, item.name).value)
            return prepare_scheduler_load(item.value, path, item.name, None, state, keep_lr)
        return prepare_scheduler_load(item.value, path, *read_scheduler(path, reader.manifest.read_json(path)), keep_lr)

    def load_foreign(
        self, context: Context, contents: CheckpointContents, saved: SavedItem, item: StateItem, *, strict: bool
    ) -> LoadRequest:
        state, keep_lr = read_tree(saved.value), context.load_options.keep_lr
        return prepare_scheduler_load(item.value, contents.path, contents.identity, None, state, keep_lr)

    def export(self, saved: SavedItem) -> Export:
        return Export(None, {"state": read_tree(saved.value)})

    def export_documents(self, saved: SavedItem, path: Location) -> dict[Location, bytes]:
        return {path: _document(None, encode(read_tree(saved.value), path.name))}

    def to_state_dict(self, content: Content, tensors: dict[str, torch.Tensor]) -> Any:
        return content["state"]


def was_wrapped(item: StateItem, reader: RunReader) -> bool:
    """Whether a scheduler is stored as a plain object, as those inside Accelerate's wrapper are in format 2."""
    entry = reader.items[item.name]
    is_object = entry.kind == ObjectHandler.kind and entry.class_name.startswith("accelerate.")
    return is_object and isinstance(item.handler, SchedulerHandler)


def _document(class_name: str | None, state: Any) -> bytes:
    return dump_document({"kind": SchedulerHandler.kind, "class": class_name, "state": state}, indent=1)


def _state_of(scheduler: Any) -> dict[str, Any]:
    """The `state_dict()` of a subclass has all its attributes. Leave out functions, and unpack nested schedulers."""
    if not callable(getattr(scheduler, "state_dict", None)):
        raise CheckpointError(f"A {type(scheduler).__name__} is not a scheduler: it has no state_dict().")
    return {
        key: _state_of(value) if isinstance(value, LRScheduler) else value
        for key, value in scheduler.state_dict().items()
        if not inspect.isroutine(value) and not isinstance(value, Optimizer)
    }


def _restore(scheduler: Any, state: dict[str, Any]) -> None:
    present = scheduler.state_dict()
    for key, value in present.items():
        if isinstance(value, LRScheduler) and isinstance(state.get(key), dict):
            _restore(value, state.pop(key))
    scheduler.load_state_dict(present | state)


def serialise_scheduler(scheduler: Any, where: str, *, torch_format: bool = False) -> bytes:
    scheduler = unwrap_scheduler(scheduler)
    state = _state_of(scheduler)
    data = encode(state, f"{where}.state_dict()")
    if torch_format:
        return serialise(decode(data))
    return _document(type(scheduler).__name__, data)


def _settings(state: dict[str, Any]) -> set[str]:
    """The keys that differ between scheduler classes, without those that differ between versions of torch."""
    return {key for key in map(str, state) if not key.startswith("_") and key != "verbose"}


def _restore_with_own_lr(scheduler: Any, saved: dict[str, Any]) -> None:
    """Go on from the saved position, as far from the script's initial rates as the saved run was from its own."""
    present = _state_of(scheduler)
    old, new = _base_lrs(saved), _base_lrs(present)
    factors = [float(own) / float(theirs) if theirs else 1.0 for theirs, own in zip(old, new, strict=False)]
    state = _with_own_lr(present, saved, factors)
    rates = list(state.get("_last_lr", ()) if factors else ())
    _restore(scheduler, state)
    for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=False):
        update_settings(group, {"lr": float(rate)})


def _base_lrs(state: Any) -> list[Any]:
    """Those of a scheduler, or of the first one within it. ReduceLROnPlateau has none."""
    if isinstance(state, dict) and "base_lrs" in state:
        return list(state["base_lrs"])
    children = state.values() if isinstance(state, dict) else state if isinstance(state, list) else ()
    return next(filter(None, map(_base_lrs, children)), [])


def _with_own_lr(present: Any, saved: Any, factors: list[float]) -> Any:
    """A saved state with the rates that the script has given its scheduler, and any schedulers within it."""
    if isinstance(present, list) and isinstance(saved, list) and len(present) == len(saved):
        return [_with_own_lr(own, theirs, factors) for own, theirs in zip(present, saved, strict=True)]
    if not isinstance(present, dict) or not isinstance(saved, dict):
        return saved
    state = saved.copy()
    for key, value in saved.items():
        is_own = key in present and (str(key).endswith("_lrs") or key == "eta_min")
        state[key] = present[key] if is_own else _with_own_lr(present.get(key), value, factors)
    if "_last_lr" in saved and factors:
        state["_last_lr"] = [rate * factor for rate, factor in zip(saved["_last_lr"], factors, strict=True)]
    return state


def prepare_scheduler_load(
    scheduler: Any, path: Location, identity: str, saved_class: str | None, state: Any, keep_lr: bool
) -> LoadRequest:
    scheduler = unwrap_scheduler(scheduler)
    present, name = _state_of(scheduler), type(scheduler).__name__
    if not isinstance(state, dict) or (present and not present.keys() & state.keys()):
        problem = f"it holds none of the state of a {name}"
    elif saved_class not in (None, name) and present.keys() != state.keys():
        problem = f"it was saved by {saved_class}, not {name}"
    elif (
        saved_class is None
        and _settings(present) - _settings(state)
        and (theirs := _settings(state) - _settings(present))
    ):
        problem = f"it was saved by another class than {name}, one that has {join_truncated(sorted(theirs))}"
    elif "base_lrs" in state.keys() & present.keys() and len(state["base_lrs"]) != len(present["base_lrs"]):
        problem = f"it has {len(state['base_lrs'])} parameter groups, not {len(present['base_lrs'])}"
    else:
        return LoadRequest(identity, apply=partial(_restore_with_own_lr if keep_lr else _restore, scheduler, state))
    raise mismatched(path, "scheduler", [problem], "Build the scheduler as it was when saved.")
