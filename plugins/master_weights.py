"""fp32 master weights for models that come in half precision.

bf16 has 8 bits of precision, so an update of less than about 0.4% of a weight is rounded away. Under mixed precision
the trainable parameters themselves become the fp32 masters, and autocast or FSDP makes the half-precision copies.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from booster.plugins.half_weights import NORMS, keep_norm_types, norm_types

HALF = (torch.bfloat16, torch.float16)


def needs_master(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and parameter.dtype in HALF


def widen(parameters: Iterable[torch.Tensor]) -> None:
    """Turn the trainable half-precision parameters to fp32. They stay the same objects, so optimizers follow."""
    for parameter in filter(needs_master, parameters):
        grad, parameter.grad = parameter.grad, None
        parameter.data = parameter.data.float()
        parameter.grad = None if grad is None else grad.float()


def prepare_norms(root: nn.Module) -> None:
    """Keep each norm layer's tensors and inputs in types that its kernel takes together. Call it before `widen`."""
    if not any(map(needs_master, root.parameters())):
        return
    for norm in (module for module in root.modules() if isinstance(module, NORMS)):
        parameters = list(norm.parameters(recurse=False))
        statistics = [buffer for buffer in norm.buffers(recurse=False) if buffer.dtype in HALF]
        if any(map(needs_master, parameters)):
            for buffer in statistics:
                buffer.data = buffer.data.float()
        elif half := [tensor.dtype for tensor in (*parameters, *statistics) if tensor.dtype in HALF]:
            norm.register_forward_pre_hook(partial(_cast_input, half[0]))


def widen_partly_frozen_norms(root: nn.Module) -> None:
    """A norm that trains only its bias, say, computes in fp32 with its frozen weight too. Call it before `widen`."""
    for norm in (module for module in root.modules() if isinstance(module, NORMS)):
        parameters = list(norm.parameters(recurse=False))
        if any(map(needs_master, parameters)) and not all(parameter.requires_grad for parameter in parameters):
            keep_norm_types(norm_types(norm, with_masters=True))


def _cast_input(dtype: torch.dtype, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A norm that stays in half precision may get activations of another type, as from an fp32 embedding."""
    return (args[0].to(dtype), *args[1:]) if args else args
