"""Arithmetic on gradients that may be replicated or sharded, done on each rank's own memory."""

import operator
import warnings
from collections.abc import Iterable
from itertools import compress
from typing import cast

import torch
import torch.distributed as dist

from booster.checkpoint_io.core.torch_internals import is_dtensor, local_tensor, tensor_version
from booster.plugins import checks, distributed, sparse_gradients
from booster.plugins.groups import ParallelGroup
from booster.plugins.torch_internals import scale_in_place


class LocalGradients:
    """The parameters whose `.grad` has a part that is not averaged over the ranks yet."""

    def __init__(self) -> None:
        self._edit_counts: dict[torch.Tensor, int] = {}

    def note(self, parameter: torch.Tensor) -> None:
        """Call it after a gradient was accumulated."""
        if parameter.grad is not None:
            self._edit_counts[parameter] = tensor_version(parameter.grad)

    def forget(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            self._edit_counts.pop(parameter, None)

    def clear(self) -> None:
        self._edit_counts.clear()

    def take(self, parameters: list[torch.Tensor]) -> list[bool]:
        """For each parameter, whether it is one of them. The caller averages those."""
        counts = [self._edit_counts.pop(parameter, None) for parameter in parameters]
        now = [None if parameter.grad is None else tensor_version(parameter.grad) for parameter in parameters]
        local = [None not in pair for pair in zip(counts, now, strict=True)]
        if list(compress(counts, local)) != list(compress(now, local)):
            warnings.warn(
                "The script has changed gradients that were not averaged over the ranks yet. If it clipped them, the "
                "step differs from that of one process. Call booster.backward(loss, optimizer) in place of "
                "loss.backward(), or clip with optimizer.clip_grad_by_norm().",
                stacklevel=1,
            )
        return local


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
def multiply(values: Iterable[torch.Tensor], factor: float | torch.Tensor) -> None:
    by_kind: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for value in values:
        by_kind.setdefault((value.device, value.dtype), []).append(value)
    for (device, _), alike in by_kind.items():
        scale_in_place(alike, factor.to(device) if isinstance(factor, torch.Tensor) else factor)


def total_norm(parameters: list[torch.Tensor], norm_type: float, device: torch.device) -> torch.Tensor:
    """The norm of all gradients as one vector, the same on every rank."""
    sharded: list[torch.Tensor] = [parameter for parameter in parameters if is_dtensor(parameter)]
    replicated = local_values(parameter for parameter in parameters if not is_dtensor(parameter))
    if not sharded:
        return _norm(replicated, norm_type, device)
    return norm_over_ranks(local_values(filter(is_first_replica, sharded)), replicated, norm_type, device)


def is_first_replica(parameter: torch.Tensor) -> bool:
    """Under HSDP, each group of ranks has the same shards, and a norm must count those of only one."""
    if not is_dtensor(parameter):
        return True
    places = zip(parameter.placements, parameter.device_mesh.get_coordinate() or (), strict=False)
    return not any(placement.is_replicate() and index for placement, index in places)


@torch.no_grad()
def norm_over_ranks(
    own: list[torch.Tensor], replicated: list[torch.Tensor], norm_type: float, device: torch.device
) -> torch.Tensor:
    """The norm of every rank's `own` values together with those that all ranks have."""
    # Each rank's norm in its own slot: a sum then gathers them, and keeps a NaN where a maximum might drop it.
    norms = torch.zeros(distributed.size(), device=device)
    norms[distributed.rank()] = _norm(own, norm_type, device)
    dist.all_reduce(norms)
    total: torch.Tensor = torch.linalg.vector_norm(
        torch.cat([norms, _norm(replicated, norm_type, device).view(1)]), norm_type
    )
    return total


@torch.no_grad()
def _norm(values: list[torch.Tensor], norm_type: float, device: torch.device) -> torch.Tensor:
    if not values:
        return torch.zeros((), device=device)
    if any(value.element_size() < 4 for value in values):  # their norms would be rounded to as few digits
        values = [
            torch.linalg.vector_norm(v, norm_type, dtype=torch.promote_types(v.dtype, torch.float32)) for v in values
        ]
    # torch would copy each tensor's norm to the first tensor's device, and wait for each copy.
    norms = [
        torch.nn.utils.get_total_norm([value for value in values if value.device == place], norm_type)
        for place in dict.fromkeys(value.device for value in values)
    ]
    norms = [norm.to(device, torch.float32, non_blocking=norm.is_cpu) for norm in norms]
    return norms[0] if len(norms) == 1 else cast(torch.Tensor, torch.linalg.vector_norm(torch.stack(norms), norm_type))


def average_where_any(
    parameters: list[torch.Tensor], wanted: list[bool], device: torch.device, peers: ParallelGroup | None = None
) -> None:
    """Average the gradients of the replicated parameters for which any peer wants it."""
    peers = peers or ParallelGroup.everyone()
    anywhere = checks.any_rank(peers, f"the averaging of {len(parameters)} gradients", wanted)
    average(list(compress(parameters, anywhere)), device, peers)


@torch.no_grad()
def average(parameters: list[torch.Tensor], device: torch.device, peers: ParallelGroup) -> None:
    """Average the gradients of replicated parameters. A missing one counts as zero."""
    if peers.size == 1:
        return
    by_type: dict[torch.dtype, list[torch.Tensor]] = {}
    dense_here = [parameter.grad is not None and not parameter.grad.is_sparse for parameter in parameters]
    dense = checks.any_rank(peers, f"the averaging of {len(parameters)} dense or sparse gradients", dense_here)
    for parameter in compress(parameters, map(operator.not_, dense)):
        parameter.grad = sparse_gradients.average(_sparse_gradient(parameter), peers.group)
    for parameter in compress(parameters, dense):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        by_type.setdefault(parameter.grad.dtype, []).append(local_tensor(parameter.grad))
    for bucket in (bucket for alike in by_type.values() for bucket in distributed.buckets(alike)):
        flat = torch.cat([values.reshape(-1).to(device) for values in bucket]).div_(peers.size)
        dist.all_reduce(flat, group=peers.group)
        for values, mean in zip(bucket, flat.split([values.numel() for values in bucket]), strict=True):
            values.copy_(mean.view(values.shape))


def _sparse_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """The gradient of an embedding, which has no rows if this rank has not used it."""
    if parameter.grad is not None:
        return parameter.grad
    rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
    return torch.sparse_coo_tensor(rows, parameter.detach()[:0], parameter.shape, check_invariants=False)
