"""Fitting optimizer state that another library saved to a live optimizer.

Such state may name its parameters only by position, and records neither their shapes nor the frozen ones.
"""

from dataclasses import replace
from typing import Any

from booster.checkpoint_io.core.dtypes import dtype_name
from booster.checkpoint_io.errors import mismatched
from booster.checkpoint_io.formats.checksummed_json import Content
from booster.checkpoint_io.formats.json_codec import decode
from booster.checkpoint_io.formats.optimizer_state_dict import IMPLEMENTATION_FLAGS, POSITION
from booster.checkpoint_io.formats.stored import StoredTensorSet
from booster.checkpoint_io.layouts.layout import OptimizerLayout

_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")
"""The state of torch's own optimizers that shows a parameter's shape and type."""


def match_imported_state(layout: OptimizerLayout, stored: StoredTensorSet) -> StoredTensorSet:
    content, tensors = stored.content, dict(stored.tensors)
    saved = [group["params"] for group in content["groups"]]
    if any(name.startswith(POSITION) for names in saved for name in names):
        groups = _by_position(layout, stored)
    else:
        prefix = "module." if all(name.startswith("module.") for name in layout.parameters) else ""
        groups = [[prefix + name for name in names] for names in saved]
    parameters: dict[str, Content] = {}
    for old, name in zip(_flatten(saved), _flatten(groups), strict=True):
        fields, live = content["parameters"][old], layout.parameters.get(name)
        shape, dtype, state = fields["shape"], fields["dtype"], dict(fields["state"])
        for key, spec in state.items():
            stored_name = spec.get("value", {}).get("$stored") if isinstance(spec.get("value"), dict) else None
            if stored_name is not None and live is not None:
                tensor = tensors[stored_name] = tensors[stored_name].as_shape(tuple(live.shape))
                if key in _MOMENTS:
                    shape, dtype = shape or list(tensor.shape), dtype or dtype_name(tensor.dtype)
                if tensor.shape == live.shape or list(tensor.shape) == shape:
                    state[key] = {"elementwise": stored_name}
        parameters[name] = {**_shape_and_dtype(live, shape, dtype), "state": state}
    # DeepSpeed leaves out frozen parameters, and the groups that have no others.
    result = [{**group, "params": names} for group, names in zip(content["groups"], groups, strict=True)]
    for names in layout.groups:
        frozen = [name for name in names if name not in parameters and not layout.key(name).requires_grad]
        parameters |= {name: {**_shape_and_dtype(layout.parameters[name], None, None), "state": {}} for name in frozen}
        group = next((group for group in result if set(group["params"]) & set(names)), None)
        if group is not None:
            group["params"] = [*group["params"], *frozen]
        elif len(frozen) == len(names) and len(result) < len(layout.groups):
            result.insert(layout.groups.index(names), {"params": frozen, "settings": None})
    return replace(stored, tensors=tensors, content={**content, "groups": result, "parameters": parameters})


def _flatten(groups: list[list[str]]) -> list[str]:
    return [name for names in groups for name in names]


def _shape_and_dtype(live: Any, shape: list[int] | None, dtype: str | None) -> Content:
    if live is None:
        return {"shape": shape, "dtype": dtype}
    return {"shape": list(live.shape) if shape is None else shape, "dtype": dtype or dtype_name(live.dtype)}


def _by_position(layout: OptimizerLayout, stored: StoredTensorSet) -> list[list[str]]:
    groups, fix = stored.content["groups"], "Build the optimizer as it was when saved, with its groups in that order."
    sizes = [len(group["params"]) for group in groups]
    trained = [[name for name in names if layout.key(name).requires_grad] for names in layout.groups]
    names = next((each for each in (layout.groups, trained) if sizes == list(map(len, each))), None)
    if names is None:
        problem = f"it has no parameter names, and its groups have the sizes {sizes}"
        raise mismatched(stored.path, "optimizer", [problem], fix)
    shapes = [[layout.parameters[name].shape for name in members] for members in names]
    saved = [_constants(decode(group["settings"])) for group in groups]
    live = [_constants(group) for group in layout.param_groups]
    for one in range(len(groups)):
        for other in range(one):
            swapped = _same_settings(saved[one], live[other]) and _same_settings(saved[other], live[one])
            if shapes[one] == shapes[other] and swapped and not _same_settings(saved[one], live[one]):
                problem = (
                    f"it has no parameter names, and the match is ambiguous: groups {other} and {one} have the same "
                    "shapes, and each has the settings that the other has here"
                )
                raise mismatched(stored.path, "optimizer", [problem], fix)
    return names


def _constants(group: dict[str, Any]) -> dict[str, Any]:
    """The settings that no scheduler changes."""
    skipped = ("lr", *IMPLEMENTATION_FLAGS)
    return {key: value for key, value in group.items() if isinstance(value, int | float) and key not in skipped}


def _same_settings(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return all(first[key] == second[key] for key in first.keys() & second.keys())
