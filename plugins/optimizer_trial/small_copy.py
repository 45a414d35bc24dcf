"""A copy of an optimizer, with its settings, for a few small stand-ins of its parameters."""

import copy
from collections import OrderedDict
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from booster.plugins.inner_optimizers import holders_of, with_inner
from booster.plugins.sliced_step import is_elementwise

_LARGEST = (136, 136)
"""The most rows and columns. Some optimizers factor or quantise only from 128 rows, or from 4,096 elements."""
_SMALLEST_RATE = 1e-2
"""A scheduler's warm-up may have set the rate to 0, where all optimizers agree."""

Kind = tuple[int, int, str]
"""What an optimizer may choose a parameter's update by: its group, its number of dimensions, and its flags."""


def flags_of(values: dict[Any, Any]) -> dict[Any, bool]:
    """Such as `use_muon`, which some optimizers keep in a parameter's state and others on the parameter."""
    return {key: value for key, value in values.items() if type(value) is bool and not str(key).startswith("_")}


def kind_of(optimizer: Optimizer, group: int, parameter: torch.Tensor) -> Kind:
    flags = flags_of(vars(parameter)) | flags_of(optimizer.state.get(parameter, {}))
    return group, parameter.ndim, repr(flags)


def choose(optimizer: Optimizer) -> dict[torch.Tensor, Kind]:
    """The two largest trained parameters of each kind, and one of the middle, since the largest are embeddings."""
    kinds: dict[Kind, list[torch.Tensor]] = {}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in sorted(group["params"], key=lambda parameter: -parameter.numel()):
            if parameter.requires_grad and parameter.numel():
                kinds.setdefault(kind_of(optimizer, number, parameter), []).append(parameter)
    return {p: kind for kind, members in kinds.items() for p in [*members[:2], members[len(members) // 2]]}


def small_shape(parameter: torch.Tensor) -> list[int]:
    limits = [*_LARGEST, *[3] * parameter.ndim]
    return [min(size, limit) for size, limit in zip(parameter.shape, limits, strict=False)]


def small_copy(optimizer: Optimizer, stand_ins: dict[torch.Tensor, nn.Parameter]) -> Optimizer:
    """Its groups have only the stand-ins.

    The constructor's arguments are not known, so the attributes are copied. `copy.deepcopy` alone would not do, since
    an optimizer pickles only its groups, state and defaults.
    """
    originals = with_inner(optimizer)
    memo: dict[int, Any] = {id(each): object.__new__(type(each)) for each in originals}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            memo[id(parameter)] = stand_ins.get(parameter, nn.Parameter(torch.empty(0)))
    for holder in holders_of(optimizer, "state"):
        for parameter, state in holder.state.items():
            if isinstance(parameter, torch.Tensor) and parameter not in stand_ins:
                memo[id(state)] = {}
            elif isinstance(parameter, torch.Tensor):
                for key, value in state.items():
                    if is_elementwise(key, value, parameter):
                        memo[id(value)] = torch.full_like(stand_ins[parameter], 0.1)
    for each in originals:
        # The script's hooks must not run, and a scheduler's wrapper around `step` would step the original.
        attributes = {name: value for name, value in vars(each).items() if name != "step"}
        attributes |= {name: OrderedDict() for name in attributes if name.endswith("_hooks")}
        vars(memo[id(each)]).update(copy.deepcopy(attributes, memo))

    small: Optimizer = memo[id(optimizer)]
    for group in (group for each in with_inner(small) for group in each.param_groups):
        group["params"] = [parameter for parameter in group["params"] if parameter.numel()]
        if isinstance(group.get("lr"), Real | torch.Tensor) and group["lr"] < _SMALLEST_RATE:
            group["lr"] = group["lr"] * 0 + _SMALLEST_RATE
    return small
