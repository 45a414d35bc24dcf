"""Averaging each gradient over the ranks that hold the same part of its parameter."""

import weakref
from functools import partial

import torch
from torch.distributed.tensor import DTensor

from booster.plugins import distributed, gradients
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.hybrid.shard_spec import ShardSpec, ShardSpecs


class Averaging:
    def __init__(self, grid: ParallelDims, specs: ShardSpecs, device: torch.device) -> None:
        self._grid, self._specs, self._device = grid, specs, device
        self._watched: set[torch.Tensor] = set()
        self.pending: set[torch.Tensor] = set()
        """The parameters that have had a gradient since it was last averaged."""
        self.misused: set[torch.Tensor] = set()
        """Those that a loss has used directly, in a way that this rank cannot follow."""

    def watch(self, parameter: torch.Tensor, computing: torch.Tensor) -> None:
        """`computing` is what the model computes with: the parameter, or FSDP's gathered form of it."""
        if parameter not in self._watched and parameter.requires_grad:
            self._watched.add(parameter)
            spec = self._specs[parameter]
            noted = self.pending if spec.held else self.misused  # Another stage's parameter is empty here.
            handle = computing.register_hook(partial(_arrive, noted, parameter, spec.factor))
            weakref.finalize(self, handle.remove)

    def replicas(self, parameter: torch.Tensor) -> list[ParallelGroup]:
        """FSDP does its own averaging. Tensor peers compute equal gradients, but on a GPU not to the last bit."""
        spec: ShardSpec = self._specs[parameter]
        groups = [
            None if isinstance(parameter, DTensor) else spec.data,
            self._grid.tensor if spec.tensor_replicas else None,
            spec.stages,
        ]
        return [peers for peers in groups if peers is not None and peers.size > 1]

    def finish(self, parameters: list[torch.Tensor]) -> None:
        """All ranks must call it."""
        pending, misused = distributed.all_reduce_max([not self.pending.isdisjoint(parameters), bool(self.misused)])
        if misused:
            self.misused.clear()
            raise RuntimeError(
                "The loss uses parameters directly, as a penalty on the weights does, and this rank has only its own "
                "stage's or its own share of their gradients. Use the optimizer's weight_decay, or the plugin 'zero1'."
            )
        if not pending:
            return
        grid = self._grid
        groups: dict[ParallelGroup, list[torch.Tensor]] = {grid.data: [], grid.expert_data: [], grid.tensor: []}
        for parameter in parameters:
            for peers in self.replicas(parameter) if self._specs[parameter].held else ():
                groups.setdefault(peers, []).append(parameter)
        for peers, members in groups.items():
            gradients.average_where_any(members, [p.grad is not None for p in members], self._device, peers)
        self.pending.difference_update(parameters)


def _arrive(pending: set[torch.Tensor], parameter: torch.Tensor, factor: float, grad: torch.Tensor) -> torch.Tensor:
    pending.add(parameter)
    return grad if factor == 1 else grad * factor
