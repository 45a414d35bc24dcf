"""Stand-ins for the collectives of a split model. Each allocates its result, and sends nothing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
        ctx.shape = tensor.shape
        return tensor.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad.new_empty(ctx.shape), None


exchange: Callable[[torch.Tensor, list[int]], torch.Tensor] = _Exchange.apply
"""A new tensor of the given shape, for which the backward pass keeps nothing."""


def resize(tensor: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    """As a gather, a scatter or an all-reduce along a dimension."""
    shape = list(tensor.shape)
    shape[dim] = length
    return exchange(tensor, shape)


class WithoutPeers(TorchFunctionMode):
    """Within it, Booster's own context parallelism runs in one process."""

    def __init__(self, *, splits_logits: bool) -> None:
        super().__init__()
        self._splits_logits = splits_logits

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is dist.all_to_all_single:
            return None
        if function is F.cross_entropy and self._splits_logits:
            return _split_cross_entropy(args[0].float(), args[1])
        return function(*args, **kwargs or {})


def _split_cross_entropy(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The operators that `SplitLogits` applies to a rank's part of the logits."""
    chosen = logits.gather(1, target.unsqueeze(1)).squeeze(1)
    return (logits.logsumexp(1) - chosen).mean()
