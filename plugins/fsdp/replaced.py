"""FSDP puts new objects in place of a model's parameters. What a script has tied to the old ones must follow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from booster.plugins.torch_internals import gradient_hooks, map_tensors, share_hooks


class _Replaced(nn.Parameter):
    """A parameter from before `boost`, as in a list that the script clips. All operations go to its shard."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda each: vars(each).get("_booster_shard", each), (args, kwargs or {}))
        return function(*args, **kwargs)


def hand_over(old: torch.Tensor, shard: torch.Tensor) -> None:
    vars(shard).update(vars(old) | vars(shard))
    share_hooks(old, shard)
    # A frozen parameter stays as it is, since another model may share it.
    if old.requires_grad and type(old) is nn.Parameter:
        vars(old)["_booster_shard"] = shard
        old.__class__ = _Replaced


def run_gradient_hooks(shard: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """Autograd reaches only the gathered parameter, so the shard's hooks get its whole gradient, as under DDP."""
    dtype = grad.dtype
    for hook in gradient_hooks(shard):
        changed = hook(grad.to(shard.dtype))
        grad = grad if changed is None else changed
    return grad.to(dtype)
