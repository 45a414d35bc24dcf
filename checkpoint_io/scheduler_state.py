"""Learning-rate schedulers, as one JSON file or one torch file."""

import inspect
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from booster.checkpoint_io.documents import parsing, read_object, seal, unseal
from booster.checkpoint_io.encoding import decode, encode
from booster.checkpoint_io.errors import CheckpointError, CheckpointMismatchError, listing, mismatched
from booster.checkpoint_io.load import Restore
from booster.checkpoint_io.opening import check_kind
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.torch_format import serialise

KIND = "lr_scheduler"


def _state_of(scheduler: Any) -> dict[str, Any]:
    """Subclasses put all their attributes into `state_dict()`: also functions, and schedulers that they wrap."""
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
    state = _state_of(scheduler)
    data = encode(state, f"{where}.state_dict()")
    if torch_format:
        return serialise(decode(data))
    return seal({"kind": KIND, "class": type(scheduler).__name__, "state": data}, indent=1)


def read_scheduler(path: Location, document: dict[str, Any] | None = None) -> tuple[str, str | None, Any]:
    """The identity, class and state in one of Booster's JSON files."""
    document = read_object(path) if document is None else document
    body = unseal(document, path)
    if body is None:
        raise CheckpointMismatchError(f"{path} is not a scheduler that Booster or torch saved. Check the path.")
    with parsing(path):
        check_kind(path, body["kind"], KIND)
        return document["booster_checksum"], body["class"] and str(body["class"]), decode(body["state"])


def _settings(state: dict[str, Any]) -> set[str]:
    """The keys that tell one class from another, and not one version of torch from another."""
    return {key for key in map(str, state) if not key.startswith("_") and key != "verbose"}


def prepare_scheduler(scheduler: Any, path: Location, identity: str, saved_class: str | None, state: Any) -> Restore:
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
        problem = f"it was saved by another class than {name}, one that has {listing(sorted(theirs))}"
    elif "base_lrs" in state.keys() & present.keys() and len(state["base_lrs"]) != len(present["base_lrs"]):
        problem = f"it has {len(state['base_lrs'])} parameter groups, not {len(present['base_lrs'])}"
    else:
        return Restore(identity, apply=lambda: _restore(scheduler, state))
    raise mismatched(path, "scheduler", [problem], "Build the scheduler as it was when saved.")
