"""Matching a saved optimizer's parameters and groups to those of a live one."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace

from booster.checkpoint_io.errors import join_truncated, mismatched
from booster.checkpoint_io.formats.checksummed_json import Content
from booster.checkpoint_io.formats.optimizer_state_dict import POSITION
from booster.checkpoint_io.formats.stored import StoredTensorSet
from booster.checkpoint_io.handlers.load_options import LoadOptions
from booster.checkpoint_io.layouts.layout import OptimizerLayout, without_wrappers


def under_present_names(layout: OptimizerLayout, stored: StoredTensorSet) -> StoredTensorSet:
    """An optimizer that is saved or loaded without its model has names of its own, with the marks of wrappers."""
    saved, present = list(stored.content["parameters"]), [*layout.parameters, *layout.ownership.elsewhere]
    if set(saved) == set(present):
        return stored
    if set(saved) == set(layout.former_names):
        return _renamed(stored, layout.former_names)
    old, new = (dict(zip(without_wrappers(names), names, strict=True)) for names in (saved, present))
    if old.keys() == new.keys() and len(old) == len(saved):
        return _renamed(stored, {name: new[bare] for bare, name in old.items()})
    return stored


def with_key_mapping(stored: StoredTensorSet, options: LoadOptions) -> StoredTensorSet:
    """The mapping sees a parameter's name within its model. Those that are known by position stay as they are."""
    if options.key_mapping is None:
        return stored
    by_prefix: dict[str, list[str]] = {}
    for name in stored.content["parameters"]:
        prefix = re.match(r"(model\d+:|other:|position:)?", name)[0]  # type: ignore[index]
        by_prefix.setdefault(prefix, []).append(name.removeprefix(prefix))
    names: dict[str, str] = {}
    for prefix, own in by_prefix.items():
        renamed = dict(zip(own, own, strict=True)) if prefix in ("other:", POSITION) else options.rename(own)
        names |= {prefix + old: prefix + new for old, new in renamed.items()}
    return _renamed(stored, names)


def _renamed(stored: StoredTensorSet, names: Mapping[str, str]) -> StoredTensorSet:
    """It drops the parameters that `names` lacks."""
    content = stored.content
    groups = [
        {**group, "params": [names[name] for name in group["params"] if name in names]} for group in content["groups"]
    ]
    parameters = {names[name]: fields for name, fields in content["parameters"].items() if name in names}
    return replace(stored, content={**content, "groups": groups, "parameters": parameters})


def match_groups(layout: OptimizerLayout, stored: StoredTensorSet, options: LoadOptions, strict: bool) -> list[Content]:
    """For each of the optimizer's groups, the saved group with the same parameters. An empty one may have none."""
    groups, parameters = stored.content["groups"], stored.content["parameters"]
    saved, present = parameters.keys() - layout.ownership.elsewhere, set(layout.parameters)
    if layout.omits_frozen:
        saved -= {name for name in saved - present if not parameters[name]["state"]}
    if stored.content.get("omits_frozen"):
        present -= {name for name in present - saved if not layout.key(name).requires_grad}
    if not strict and saved & present and saved != present:
        unshared = join_truncated(sorted(saved ^ present))
        warnings.warn(f"No optimizer state is loaded for parameters that only one side has: {unshared}.", stacklevel=1)
        saved = present = saved & present
    problems = []
    if absent := [name for name in layout.parameters if name in present and name not in saved]:
        problems.append(f"missing from the checkpoint: {join_truncated(absent)}")
    if unused := [name for name in parameters if name in saved and name not in present]:
        problems.append(f"not in the optimizer: {join_truncated(unused)}")
    if misshapen := [
        f"'{name}' is {parameters[name]['shape']} in the checkpoint and {list(parameter.shape)} here"
        for name, parameter in layout.parameters.items()
        if name in parameters and parameters[name]["shape"] != list(parameter.shape)
        if options.on_shape_mismatch == "raise"
    ]:
        problems.append(f"wrong shape: {join_truncated(misshapen)}")
    free = {number: saved.intersection(group["params"]) for number, group in enumerate(groups)}
    order: list[int | None] = []
    for names in map(present.intersection, layout.groups):
        order.append(next((number for number, members in free.items() if members == names), None))
        if order[-1] is not None:
            del free[order[-1]]
    if not problems and any(free.values()):
        sizes = [len(group["params"]) for group in groups], [len(names) for names in layout.groups]
        problems.append(
            f"the parameters are grouped differently: group sizes {sizes[0]} were saved, {sizes[1]} are here"
        )
    if problems:
        raise mismatched(stored.path, "optimizer", problems, "Build the optimizer as it was when saved.")
    if (found := [number for number in order if number is not None]) != sorted(found):
        warnings.warn(
            f"The groups of {stored.path} are in another order here. Each gets its own settings, but a saved scheduler "
            "knows groups only by position.",
            stacklevel=2,
        )
    return [{} if number is None else groups[number] for number in order]
