"""Converting between Booster's description of an optimizer and the dict of `Optimizer.state_dict()`."""

from functools import lru_cache
from typing import Any

import torch

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import Content, parsing
from booster.checkpoint_io.formats.json_codec import decode, encode
from booster.checkpoint_io.formats.lazy_tree import read_tree
from booster.checkpoint_io.formats.stored import StoredTensor, StoredTensorSet
from booster.checkpoint_io.formats.torch_file import describe_tree
from booster.checkpoint_io.layouts.layout import ShardKey, without_wrappers
from booster.checkpoint_io.storage.remote import Location

IMPLEMENTATION_FLAGS = frozenset({"foreach", "fused", "capturable", "differentiable"})
"""Settings that choose a kernel, not the maths. A load keeps the present ones, as the device may have changed."""

POSITION = "position:"
"""The prefix of the name given to a parameter that is known only by its position in the groups."""
_OUR_KEY = "booster"


@lru_cache(maxsize=1024)
def format_shard_key(key: ShardKey) -> str:
    return ",".join(f"{start}:{stop}" for start, stop in key)


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def to_state_dict(content: Content, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """A dict that `Optimizer.load_state_dict` accepts."""
    numbers = {name: n for n, name in enumerate(name for group in content["groups"] for name in group["params"])}

    def value_of(name: str, key: str, spec: Content) -> Any:
        if "by_shard" in spec:
            raise CheckpointError(
                f"'{name}/{key}' differs from shard to shard, which a torch file cannot express. Use safetensors."
            )
        if "value" in spec:
            return decode(spec["value"], tensors.__getitem__)
        return tensors[spec.get("elementwise") or spec["global"]]

    parameters = content["parameters"]
    state = {
        numbers[name]: {key: value_of(name, key, spec) for key, spec in fields["state"].items()}
        for name, fields in parameters.items()
        if fields["state"]
    }
    groups = [
        {**decode(group["settings"]), "params": [numbers[n] for n in group["params"]], "param_names": group["params"]}
        for group in content["groups"]
    ]
    if any(name.startswith(POSITION) for name in numbers):
        groups = [{key: value for key, value in group.items() if key != "param_names"} for group in groups]
    specs = {name: {"shape": fields["shape"], "dtype": fields["dtype"]} for name, fields in parameters.items()}
    return {
        "state": state | decode(content["shared"]),
        "param_groups": groups,
        _OUR_KEY: {"class": content["class"], "parameters": specs},
        **decode(content["extra"]),
    }


def from_state_dict(tree: dict[str, Any], path: Location, identity: str) -> StoredTensorSet:
    """Describe a saved `state_dict`. What it leaves out, `handlers.optimizer_import` takes from the live optimizer."""
    tensors: dict[str, StoredTensor] = {}

    def sink(tensor: torch.Tensor, where: str) -> str | None:
        if not tensor.ndim:
            return None
        tensors[where] = describe_tree(tensor)
        return where

    def spec_of(stored_name: str, key: str, value: Any) -> Content:
        if isinstance(value, StoredTensor) and key != "step":
            tensors[stored_name] = value
            return {"value": {"$stored": stored_name}}
        return {"value": encode(read_tree(value), stored_name, sink)}

    with parsing(path):
        saved, ours = tree["param_groups"], tree.get(_OUR_KEY, {})
        keys = [key for group in saved for key in group["params"]]
        names = [f"{POSITION}{number}" for number in range(len(keys))]
        if all("param_names" in group for group in saved):
            names = [name for group in saved for name in group["param_names"]]
            names = names if ours else without_wrappers(names)
        elif all(isinstance(key, str) for key in keys):
            names = without_wrappers(keys)
        name_of = dict(zip(keys, names, strict=True))
        parameters = {
            name: {
                **ours.get("parameters", {}).get(name, {"shape": None, "dtype": None}),
                "state": {key: spec_of(f"{name}/{key}", key, v) for key, v in tree["state"].get(own, {}).items()},
            }
            for own, name in name_of.items()
        }
        extra = {key: item for key, item in tree.items() if key not in ("state", "param_groups", _OUR_KEY)}
        shared = {key: item for key, item in tree["state"].items() if isinstance(key, str) and key not in name_of}
        content = {
            "class": ours.get("class"),
            "imported": True,
            "groups": [
                {
                    "params": [name_of[key] for key in group["params"]],
                    "settings": encode(read_tree(settings_of(group)), str(path)),
                }
                for group in saved
            ],
            "parameters": parameters,
            "shared": encode(read_tree(shared), str(path)),
            "extra": encode(read_tree(extra), str(path)),
        }
    return StoredTensorSet(path, identity, tensors, None, content)
