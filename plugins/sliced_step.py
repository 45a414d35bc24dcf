"""Stepping an element-wise optimizer on flat slices of its parameters, a few at a time."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from booster.checkpoint_io.formats.optimizer_state_dict import settings_of
from booster.plugins.inner_optimizers import holders_of
from booster.plugins.torch_internals import mark_stepped, step_hooks_once


class Slice(NamedTuple):
    """Consecutive elements of a parameter. The optimizer updates `values` and `state` in place."""

    values: torch.Tensor
    gradient: torch.Tensor
    state: dict[str, Any]
    parameter: torch.Tensor | None = None
    """The optimizer may read attributes that the script has set on it."""


Update = Callable[[int, list[Slice]], None]
"""Steps slices of the group with the given number."""


def is_elementwise(key: str, value: Any, like: torch.Tensor) -> bool:
    return key != "step" and isinstance(value, torch.Tensor) and value.shape == like.shape


@contextmanager
def one_step(optimizer: Optimizer) -> Iterator[Update]:
    """Any number of updates that count as one step: hooks run once, and counters that parameters share advance once."""
    with step_hooks_once(optimizer):
        settings = [settings_of(group) for group in optimizer.param_groups]
        shared = _shared_state(optimizer.state)

        def update(number: int, slices: list[Slice]) -> None:
            if slices:
                group, state = _step_alone(optimizer, settings[number], shared, slices)
                optimizer.param_groups[number].update(group)
                optimizer.state.update(state)

        yield update
    mark_stepped(optimizer)


def state_types(optimizer: Optimizer, number: int, like: torch.Tensor) -> dict[str, torch.dtype]:
    """The element-wise state that a group's parameters will get, found by stepping a stand-in."""
    values = torch.ones(2, dtype=like.dtype, device=like.device)
    trial = Slice(values, values.clone(), {})
    if isinstance(optimizer, torch.optim.Adagrad):  # older versions make this state only in their constructor
        trial.state.update(step=torch.tensor(0.0), sum=values.clone())
    devices = [] if like.is_cpu else [like.device]
    with step_hooks_once(optimizer, run=False), torch.random.fork_rng(devices, device_type=like.device.type):
        _step_alone(optimizer, settings_of(optimizer.param_groups[number]), _shared_state(optimizer.state), [trial])
    return {key: value.dtype for key, value in trial.state.items() if is_elementwise(key, value, values)}


def _shared_state(state: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)}


def _step_alone(
    optimizer: Optimizer, settings: dict[str, Any], shared: dict[Any, Any], slices: list[Slice]
) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Returns the group's settings and the shared state as the step leaves them."""
    parameters = [each.values.detach().requires_grad_() for each in slices]
    group = {**settings, "params": parameters}
    state: dict[Any, Any] = defaultdict(dict, copy.deepcopy(shared))
    for parameter, each in zip(parameters, slices, strict=True):
        parameter.grad = each.gradient
        if each.parameter is not None:
            vars(parameter).update(vars(each.parameter))
        state[parameter] = each.state
    replacements = {"param_groups": [group], "state": state}
    before = [(holder, name, vars(holder)[name]) for name in replacements for holder in holders_of(optimizer, name)]
    for holder, name, _ in before:
        setattr(holder, name, replacements[name])
    try:
        optimizer.step()
    finally:
        for holder, name, value in before:
            setattr(holder, name, value)
    for parameter, each in zip(parameters, slices, strict=True):
        each.state.update(state[parameter])  # it may have been replaced by another dict
        if parameter.data_ptr() != each.values.data_ptr():  # older optimizers assign to `.data`
            each.values.detach().copy_(parameter.detach())
    return settings_of(group), _shared_state(state)
