"""The state of a user's sampler or dataset on which its order depends."""

import copy
import random
from typing import Any

import numpy as np
import torch


def generator_states(owner: object) -> dict[str, Any]:
    """The states of the random generators that an object has as attributes."""
    states: dict[str, Any] = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            states[name] = value.getstate()
        elif isinstance(value, np.random.Generator):
            states[name] = value.bit_generator.state
        elif isinstance(value, np.random.RandomState | torch.Generator):
            states[name] = value.get_state()
    return states


def set_generator_states(owner: object, states: dict[str, Any]) -> None:
    for name, state in states.items():
        value = getattr(owner, name, None)
        if isinstance(value, random.Random):
            value.setstate(state)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = state
        elif isinstance(value, np.random.RandomState | torch.Generator):
            value.set_state(state)


def counters(owner: object) -> dict[str, int]:
    """An object's integer attributes, among which a stream may count its epochs or samples."""
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if type(value) is int}


def sampler_state(sampler: Any) -> dict[str, Any]:
    """Empty for a sampler whose order follows from the seeds that the loader sets for each epoch."""
    generators = generator_states(sampler)
    if isinstance(getattr(sampler, "generator", None), torch.Generator):
        generators.pop("generator", None)
    state = {"generators": generators} if generators else {}
    if hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict"):
        state["own"] = copy.deepcopy(sampler.state_dict())
    return state


def set_sampler_state(sampler: Any, state: dict[str, Any]) -> None:
    set_generator_states(sampler, state.get("generators", {}))
    if "own" in state and hasattr(sampler, "load_state_dict"):
        sampler.load_state_dict(copy.deepcopy(state["own"]))
