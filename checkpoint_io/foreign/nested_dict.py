"""Finding the models, optimizers and schedulers in a nested dict by their structure, whatever their keys."""

import re
from contextlib import suppress
from math import prod
from typing import Any

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.contents import CheckpointContents, SavedItem
from booster.checkpoint_io.formats.json_codec import encode
from booster.checkpoint_io.formats.lazy_tree import read_tree, stored_in
from booster.checkpoint_io.formats.optimizer_state_dict import from_state_dict
from booster.checkpoint_io.formats.stored import StoredTensor, StoredTensorSet
from booster.checkpoint_io.formats.user_metadata import simplify
from booster.checkpoint_io.layouts.layout import EXTRA_STATE, without_wrappers
from booster.checkpoint_io.storage.remote import Location

_NO_MODELS = ("callbacks", "loops", "hyper_parameters", "metrics", "rng", "random", "scaler", "amp")
_SCHEDULER_KEYS = {"base_lrs", "_last_lr", "num_bad_epochs", "_schedulers", "base_values"}
"""Keys that identify the state of one of torch's or timm's schedulers."""
_MARKS = {"pytorch-lightning_version": "Lightning", "models_state_dict": "Determined"}
_SMALL = 1024
"""The most elements in a tensor that counts as metadata."""


def from_tree(tree: Any, path: Location, identity: str, form: str = "torch.save") -> CheckpointContents:
    if not isinstance(tree, dict):
        raise CheckpointError(
            f"{path} holds a {type(tree).__name__}, which is neither a state_dict nor a dict of them."
        )
    contents = CheckpointContents(path, next((name for key, name in _MARKS.items() if key in tree), form), identity)
    if not add(contents, "", tree):
        if any(isinstance(value, StoredTensor) for value in tree.values()) or not tree:
            contents.items[""] = SavedItem("model", model_from_state_dict(tree, path, identity))
        else:
            for key, value in tree.items():
                add_other(contents, str(key), value)
    if "" in contents.items:
        item = contents.items.pop("")
        contents.items[item.kind] = item
    return contents


def add(contents: CheckpointContents, name: str, tree: Any) -> bool:
    """Add what a tree holds. Returns whether there was anything."""
    path, identity = contents.path, f"{contents.identity}/{name}"
    if isinstance(tree, dict) and {"state", "param_groups"} <= tree.keys():
        contents.items[name] = SavedItem("optimizer", from_state_dict(tree, path, identity))
    elif isinstance(tree, dict) and not _SCHEDULER_KEYS.isdisjoint(tree):
        contents.items[name] = SavedItem("lr_scheduler", value=tree)
    elif "model" not in name and any(word in re.split("[/_]", name.lower()) or word == name for word in _NO_MODELS):
        return False
    elif isinstance(tree, dict) and _is_model(tree):
        contents.items[name] = SavedItem("model", model_from_state_dict(tree, path, identity), tree)
    elif isinstance(tree, dict | list | tuple) and name.count("/") < 4:
        members = tree if isinstance(tree, dict) else dict(enumerate(tree))
        others = {
            key: value for key, value in members.items() if not add(contents, f"{name}/{key}".removeprefix("/"), value)
        }
        if len(others) == len(members):
            return False
        for key, value in others.items():
            taken = key in contents.metadata or key in contents.items or not isinstance(key, str)
            add_other(contents, f"{name}/{key}".removeprefix("/") if taken else str(key), value)
    else:
        return False
    return True


def _is_model(tree: dict[Any, Any]) -> bool:
    """A dict of named tensors is a model, unless all are scalars, as metrics are."""
    weights = [value for key, value in tree.items() if not str(key).endswith(EXTRA_STATE)]
    named = all(isinstance(key, str) for key in tree)
    return named and all(isinstance(value, StoredTensor) for value in weights) and any(value.shape for value in weights)


def add_other(contents: CheckpointContents, name: str, value: Any) -> None:
    if isinstance(value, dict) and {"scale", "_growth_tracker"} <= value.keys():
        contents.loss_scale = {"scale": value["scale"], "good_steps": value["_growth_tracker"]}
    small = all(prod(tensor.shape) <= _SMALL for tensor in stored_in(value))
    if small:
        contents.metadata |= _storable({name: read_tree(value)})
    if isinstance(value, dict) or name not in contents.metadata:
        contents.items[name] = SavedItem("object", value=value)


def _storable(values: dict[Any, Any]) -> dict[Any, Any]:
    """Leave out the values that cannot be stored as metadata."""
    kept: dict[Any, Any] = {}
    for key, value in values.items():
        with suppress(CheckpointError):
            plain = simplify({key: _storable(value) if isinstance(value, dict) else value}, "")
            encode(plain, "")
            kept |= plain
    return kept


def model_from_state_dict(tree: dict[str, Any], path: Location, identity: str) -> StoredTensorSet:
    entries = dict(zip(without_wrappers(list(map(str, tree))), tree.values(), strict=True))
    tensors = {k: v for k, v in entries.items() if isinstance(v, StoredTensor) and not k.endswith(EXTRA_STATE)}
    extra = encode(read_tree({key: value for key, value in entries.items() if key not in tensors}), str(path))
    return StoredTensorSet(path, identity, tensors, None, {"aliases": {}, "extra": extra})
