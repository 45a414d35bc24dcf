"""The memory that an optimizer needs, found by stepping a small tensor."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import optim

from booster.planner.recorder import Recorder

# On a GPU, torch steps all tensors at once by default, so temporaries exist for all of them together.
OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": partial(optim.AdamW, foreach=True),
    "adamw-fused": partial(optim.AdamW, fused=True),
    "adam": partial(optim.Adam, foreach=True),
    "adam-fused": partial(optim.Adam, fused=True),
    "sgd": partial(optim.SGD, foreach=True),
    "sgd-momentum": partial(optim.SGD, momentum=0.9, foreach=True),
    "rmsprop": partial(optim.RMSprop, foreach=True),
}


class OptimizerCost(NamedTuple):
    """Both are multiples of the size of the weights that it trains."""

    state: int
    temporaries: int


def optimizer_cost(name: str) -> OptimizerCost:
    if (build := OPTIMIZERS.get(name)) is None:
        raise ValueError(f"The plan does not know the optimizer {name!r}. Take the nearest of {', '.join(OPTIMIZERS)}.")
    weight = torch.ones(1024, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = build([weight])
    with Recorder() as recorder:
        optimizer.step()
    cost = recorder.spans[0].forward
    return OptimizerCost(cost.activations // weight.nbytes, (cost.peak - cost.activations) // weight.nbytes)
