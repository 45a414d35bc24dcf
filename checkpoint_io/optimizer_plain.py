"""Between Booster's description of an optimizer and the dict of `Optimizer.state_dict()`, for single torch files."""

from pathlib import Path
from typing import Any

import torch

from booster.checkpoint_io.documents import parsing
from booster.checkpoint_io.dtypes import dtype_name
from booster.checkpoint_io.encoding import decode, encode
from booster.checkpoint_io.errors import CheckpointError, CheckpointMismatchError, mismatched
from booster.checkpoint_io.layout import OptimizerLayout, portable_name
from booster.checkpoint_io.save import Content

IMPLEMENTATION_FLAGS = frozenset({"foreach", "fused", "capturable", "differentiable"})
"""Settings that choose a kernel, not the maths. A load keeps the present ones, as the device may have changed."""

_OUR_KEY = "booster"


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def as_plain(content: Content, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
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
    outline = {name: {"shape": fields["shape"], "dtype": fields["dtype"]} for name, fields in parameters.items()}
    return {
        "state": state | decode(content["shared"]),
        "param_groups": groups,
        _OUR_KEY: {"class": content["class"], "parameters": outline},
        **decode(content["extra"]),
    }


def optimizer_from_plain(layout: OptimizerLayout, value: Any, path: Path) -> tuple[Content, dict[str, torch.Tensor]]:
    """Parameters are matched by name if the file has names, and otherwise by position, as torch does."""
    if not isinstance(value, dict) or not {"state", "param_groups"} <= value.keys():
        raise CheckpointMismatchError(f"{path} does not hold an optimizer's state_dict. Check the path.")
    tensors: dict[str, torch.Tensor] = {}

    def sink(tensor: torch.Tensor, where: str) -> str | None:
        if not tensor.ndim:
            return None
        tensors[where] = tensor
        return where

    with parsing(path):
        saved, ours = value["param_groups"], value.get(_OUR_KEY, {})
        if all("param_names" in group for group in saved):
            names = [[portable_name(name) for name in group["param_names"]] for group in saved]
        elif [len(group["params"]) for group in saved] == [len(group) for group in layout.groups]:
            names = layout.groups
        else:
            problem = f"it has no parameter names, and its groups have the sizes {[len(g['params']) for g in saved]}"
            raise mismatched(path, "optimizer", [problem], "Build the optimizer as it was when saved.")
        parameters = {}
        for group, members in zip(saved, names, strict=True):
            for number, name in zip(group["params"], members, strict=True):
                state = value["state"].get(number, {})
                fields = ours.get("parameters", {}).get(name) or _outline(layout.parameters.get(name), state)
                specs: Content = {}
                for key, item in state.items():
                    if isinstance(item, torch.Tensor) and list(item.shape) == fields["shape"] and _dense(key, item):
                        tensors[f"{name}/{key}"] = item
                        specs[key] = {"elementwise": f"{name}/{key}"}
                    else:
                        specs[key] = {"value": encode(item, f"{name}/{key}", sink)}
                parameters[name] = {**fields, "state": specs}
        extra = {key: item for key, item in value.items() if key not in ("state", "param_groups", _OUR_KEY)}
        content = {
            "class": ours.get("class"),
            "groups": [
                {"params": members, "settings": encode(settings_of(group), str(path))}
                for group, members in zip(saved, names, strict=True)
            ],
            "parameters": parameters,
            "shared": encode({key: item for key, item in value["state"].items() if isinstance(key, str)}, str(path)),
            "extra": encode(extra, str(path)),
        }
    return content, tensors


def _dense(key: str, tensor: torch.Tensor) -> bool:
    return key != "step" and tensor.layout == torch.strided


def _outline(parameter: torch.Tensor | None, state: dict[str, Any]) -> Content:
    """A file from torch records no parameter's shape or type, but the moments of its own optimizers show them."""
    moments = (state.get(key) for key in ("exp_avg", "momentum_buffer", "square_avg", "sum"))
    example = next((tensor for tensor in (*moments, parameter) if isinstance(tensor, torch.Tensor)), torch.empty(0))
    return {"shape": list(example.shape), "dtype": dtype_name(example.dtype)}
