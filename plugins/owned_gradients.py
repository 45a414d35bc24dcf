"""`zero1:reduce_to_owner`: each averaged gradient reaches only the rank that updates its parameter.

While gradients accumulate, the true one is the mean of all ranks' `.grad`. Once they are averaged, it is the owner's.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from booster.plugins.engine import ComputeConfig
from booster.plugins.gradient_placeholder import is_placeholder, placeholder_for
from booster.plugins.groups import ParallelGroup
from booster.plugins.reducer import Reducer, ReducingEngine


class OwnedGradientsEngine(ReducingEngine):
    def __init__(self, module: nn.Module, setting: ComputeConfig, *, share_buffers: bool) -> None:
        super().__init__(module, setting, share_buffers=share_buffers)
        self._peers = ParallelGroup.everyone()
        self.reduced = {parameter for parameter in module.parameters() if parameter.requires_grad}
        self.reducer = Reducer(module, dict.fromkeys(self.reduced, self._peers), setting.device, paced=False)
        self._pending: set[torch.Tensor] = set()
        """The parameters that have had a gradient since it was last averaged."""
        self._averaged: dict[torch.Tensor, torch.Tensor] = {}
        """The gradients that are averages and that only this rank has, by parameter."""
        me = weakref.ref(self)  # The collector cannot see cycles through a tensor's hooks.
        # A hook on the parameter itself would also run in `torch.autograd.grad`, which leaves `.grad` alone.
        self._accumulators = {parameter: get_gradient_edge(parameter).node for parameter in self.reduced}
        for parameter, node in self._accumulators.items():
            weakref.finalize(self, node.register_prehook(partial(_before_gradient, me, parameter)).remove)

    def assign(self, owners: Mapping[torch.Tensor, int]) -> None:
        for parameter in self.reduced.intersection(owners):
            if self.reducer.owners.setdefault(parameter, owners[parameter]) != owners[parameter]:
                raise ValueError(
                    "Two optimizers train the same parameter on different ranks, and with reduce_to_owner only one "
                    "rank gets its gradient. Turn reduce_to_owner off."
                )

    def forward(self, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self.deferred = not self.syncing
            self.reducer.before_forward()
        return super().forward(args, kwargs)

    def begin_reduction(self, parameters: list[torch.Tensor]) -> None:
        self._reopen(parameters)
        super().begin_reduction(parameters)

    def _arrive(self, parameter: torch.Tensor) -> None:
        self._reopen([parameter])
        self._pending.add(parameter)
        self.reducer.arrive(parameter)

    @torch.no_grad()
    def _reopen(self, parameters: Iterable[torch.Tensor]) -> None:
        """Let more accumulate in gradients that were averaged: the owner's share makes up for the others' zeros."""
        for parameter in parameters:
            averaged = self._averaged.pop(parameter, None)
            if is_placeholder(parameter.grad):
                parameter.grad = None
            elif averaged is not None and parameter.grad is averaged:
                averaged.mul_(self._peers.size)

    def finish_gradients(self, parameters: list[torch.Tensor], *, after_pass: bool) -> None:
        under_way = self.reducer.parameters  # They may be another optimizer's.
        members = [parameter for parameter in dict.fromkeys([*parameters, *under_way]) if parameter in self.reduced]
        pending = next((parameter for parameter in members if parameter in self._pending), None)
        if not under_way and not self.any_unaveraged(pending, after_pass=after_pass):
            return
        self._reopen(members)
        self.reducer.begin(members)
        self.reducer.finish({self._peers: members})
        self._pending.difference_update(members)
        for parameter in members:
            if parameter.grad is None:
                continue
            if self.reducer.owners[parameter] == self._peers.rank:
                self._averaged[parameter] = parameter.grad
            elif not is_placeholder(parameter.grad):  # It came late, and so reached all ranks.
                parameter.grad = placeholder_for(parameter)

    def after_zero_grad(self, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            self._averaged.pop(parameter, None)


def _before_gradient(engine: Callable[[], OwnedGradientsEngine | None], parameter: torch.Tensor, _: object) -> None:
    if (alive := engine()) is not None:
        alive._arrive(parameter)
