"""Gradients that are averaged together, in the background."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, groupby

import torch
import torch.distributed as dist

from booster.plugins import distributed
from booster.plugins.gradient_placeholder import placeholder_for
from booster.plugins.groups import ParallelGroup


class Bucket:
    """Parameters of one type, whose gradients travel in one buffer."""

    def __init__(
        self, parameters: list[torch.Tensor], peers: ParallelGroup, owners: Mapping[torch.Tensor, int]
    ) -> None:
        """With `owners`, each average reaches only the peer that they name, and the others get a placeholder."""
        self.peers = peers
        self.parameters = sorted(parameters, key=lambda parameter: owners.get(parameter, 0))
        self.taken: set[torch.Tensor] = set()
        """The parameters for which this rank has put in a gradient."""
        self._owners = [owners.get(parameter) for parameter in self.parameters]
        self._parts: list[torch.Tensor] = []
        self._works: list[dist.Work] = []

    @torch.no_grad()
    def launch(self, *, take: bool) -> None:
        """Move the gradients into the buffer, so that they need memory only once, and start to average it.

        A missing gradient counts as zero. One that cannot be moved, such as a sparse one, stays in `.grad`.
        """
        sizes = [parameter.numel() for parameter in self.parameters]
        flat = self.parameters[0].new_zeros(sum(sizes))
        self._parts = [part.view(p.shape) for p, part in zip(self.parameters, flat.split(sizes), strict=True)]
        for parameter, part in zip(self.parameters, self._parts, strict=True):
            grad = parameter.grad
            if take and grad is not None and grad.dtype == flat.dtype and not (grad.is_sparse or grad.requires_grad):
                torch.div(grad, self.peers.size, out=part)
                parameter.grad = None
                self.taken.add(parameter)
        start = 0
        for owner, run in groupby(zip(self._owners, accumulate(sizes), strict=True), key=lambda pair: pair[0]):
            end = max(end for _, end in run)
            self._works.append(self._reduce(flat[start:end], owner))
            start = end

    def _reduce(self, values: torch.Tensor, owner: int | None) -> dist.Work:
        work: dist.Work
        values = torch.view_as_real(values) if values.is_complex() else values
        if owner is None:
            work = dist.all_reduce(values, group=self.peers.group, async_op=True)
        else:
            work = dist.reduce(values, group=self.peers.group, group_dst=owner, async_op=True)
        return work

    @torch.no_grad()
    def add_to_gradients(self, used: set[torch.Tensor]) -> None:
        """Add the averages to the `.grad` of the parameters in `used`, and free the buffer.

        On an accelerator, only the current stream waits for them. The buffer must live until then.
        """
        for work in self._works:
            work.wait()
        for parameter, owner, part in zip(self.parameters, self._owners, self._parts, strict=True):
            if parameter not in used:
                continue
            if owner not in (None, self.peers.rank):
                parameter.grad = placeholder_for(parameter)
            elif parameter.grad is None:
                parameter.grad = torch.empty_like(parameter).copy_(part)
            else:
                parameter.grad = parameter.grad.to_dense().add_(part)
        self._parts, self._works = [], []


def make_buckets(groups: Mapping[torch.Tensor, ParallelGroup], owners: Mapping[torch.Tensor, int]) -> Iterator[Bucket]:
    """`groups` gives the peers of each parameter, in the order in which the gradients are expected."""
    alike: dict[tuple[ParallelGroup, torch.dtype], list[torch.Tensor]] = {}
    for parameter, peers in groups.items():
        alike.setdefault((peers, parameter.dtype), []).append(parameter)
    for (peers, _), parameters in alike.items():
        for members in distributed.buckets(parameters):
            yield Bucket(members, peers, owners)
