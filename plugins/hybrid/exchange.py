"""Collectives that autograd can follow, for ranks whose gradients are averaged afterwards.

Each backward pass is the exact transpose of its forward pass. So the mean of the ranks' gradients is the gradient of
the mean of their losses, with no further factor.
"""

from typing import Any

import torch
import torch.distributed as dist

from booster.plugins.groups import ParallelGroup


def even_parts(total: int, ranks: int) -> list[int]:
    """Sizes that differ by one at most."""
    return [(total + ranks - 1 - rank) // ranks for rank in range(ranks)]


def own_part(whole: torch.Tensor, dim: int, peers: ParallelGroup) -> torch.Tensor:
    sizes = even_parts(whole.shape[dim], peers.size)
    return whole.narrow(dim, sum(sizes[: peers.rank]), sizes[peers.rank])


def all_parts(part: torch.Tensor, dim: int, total: int, peers: ParallelGroup) -> torch.Tensor:
    """The reverse of `own_part`, for a dimension of `total` elements."""
    rows = part.movedim(dim, 0)
    copies = torch.cat([rows] * peers.size)
    return all_to_all(copies, [len(rows)] * peers.size, even_parts(total, peers.size), peers).movedim(0, dim)


def all_to_all(rows: torch.Tensor, sent: list[int], received: list[int], peers: ParallelGroup) -> torch.Tensor:
    """`sent` and `received` count the rows for and from each peer."""
    result: torch.Tensor = _AllToAll.apply(rows, sent, received, peers.group)  # type: ignore[no-untyped-call]
    return result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.sent, ctx.received, ctx.group = sent, received, group
        return _exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return _exchange(grad, ctx.received, ctx.sent, ctx.group), None, None, None


def _exchange(rows: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result
