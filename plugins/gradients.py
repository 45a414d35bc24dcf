"""Arithmetic on gradients that may be replicated or sharded, done on each rank's own memory."""

import math
from collections.abc import Iterable
from itertools import compress

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from booster.checkpoint_io.torch_internals import local_tensor, scale_in_place
from booster.plugins import world


def local_values(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The memory of the gradients that this rank holds."""
    values = []
    for parameter in parameters:
        if parameter.grad is not None:
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
            grad = parameter.grad
            values.append(grad.values() if grad.is_sparse else local_tensor(grad))
    return [value for value in values if value.numel()]


@torch.no_grad()
def multiply(parameters: Iterable[torch.Tensor], factor: float | torch.Tensor) -> None:
    by_kind: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for value in local_values(parameters):
        by_kind.setdefault((value.device, value.dtype), []).append(value)
    for (device, _), values in by_kind.items():
        scale_in_place(values, factor.to(device) if isinstance(factor, torch.Tensor) else factor)


@torch.no_grad()
def total_norm(parameters: list[torch.Tensor], norm_type: float, device: torch.device) -> torch.Tensor:
    """The norm of all gradients as one vector, the same on every rank."""

    def norm_of(chosen: list[torch.Tensor]) -> torch.Tensor:
        values = local_values(chosen)
        if not values:
            return torch.zeros((), device=device)
        return torch.nn.utils.get_total_norm(values, norm_type).to(device, torch.float32)

    sharded: list[torch.Tensor] = [parameter for parameter in parameters if isinstance(parameter, DTensor)]
    norm = norm_of([parameter for parameter in parameters if not isinstance(parameter, DTensor)])
    if not sharded:
        return norm
    # Each rank's norm in its own slot: a sum then gathers them, and keeps a NaN where a maximum might drop it.
    norms = torch.zeros(world.size(), device=device)
    norms[world.rank()] = norm_of(sharded)
    dist.all_reduce(norms)
    total: torch.Tensor = torch.linalg.vector_norm(torch.cat([norms, norm.view(1)]), norm_type)
    return total


def all_finite(parameters: list[torch.Tensor], device: torch.device) -> bool:
    return bool(total_norm(parameters, math.inf, device).isfinite())


@torch.no_grad()
def average_where_any(parameters: list[torch.Tensor], wanted: list[bool], device: torch.device) -> None:
    """Average the gradients of the replicated parameters for which any rank wants it. A missing one counts as zero."""
    if world.size() == 1:
        return
    for parameter in compress(parameters, world.highest(list(map(int, wanted)))):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        total = parameter.grad.to_dense().to(device).contiguous()
        dist.all_reduce(total)
        parameter.grad = (total / world.size()).to(parameter.device)
