"""Averaging each gradient over the ranks that hold the same part of its parameter."""

import warnings
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from booster.checkpoint_io.core.torch_internals import tensor_version
from booster.plugins.checks import RareEvent
from booster.plugins.engine import Engine
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.hybrid.shard_spec import ShardSpec, ShardSpecs
from booster.plugins.reducer import Reducer

_MISUSED = (
    "The loss uses parameters directly, as a penalty on the weights does, and this rank has only its own stage's or "
    "its own share of their gradients. Use the optimizer's weight_decay, or the plugin 'zero1'."
)
_NOT_BOOSTED = (
    "Some parameters were changed while their gradients were not averaged, as by an optimizer that is not boosted. "
    "Their replicas then drift apart. Pass every optimizer of this model to boost()."
)


class Averaging:
    def __init__(self, grid: ParallelDims, specs: ShardSpecs, device: torch.device) -> None:
        self._grid, self._specs, self._device = grid, specs, device
        self._watched: set[torch.Tensor] = set()
        self.pending: set[torch.Tensor] = set()
        """The parameters that have had a gradient since it was last averaged."""
        self.misused: set[torch.Tensor] = set()
        """Those that a loss has used directly, in a way that this rank cannot follow."""
        self._misuse = RareEvent("the check of a loss")
        self._left_over: dict[torch.Tensor, int] = {}
        """The version of each replicated parameter whose gradient the last `finish` has left to another optimizer."""
        self._reducer: Reducer

    def make_reducer(self, module: nn.Module, *, paced: bool) -> Reducer:
        """Call it once the parameters are in their places. Only the average over data peers overlaps the pass."""
        groups: dict[torch.Tensor, ParallelGroup] = {}
        for parameter in module.parameters():
            spec = self._specs[parameter]
            if spec.held and spec.data is not None and spec.data in self.replicas(parameter):
                groups[parameter] = spec.data
        self._reducer = Reducer(module, groups, self._device, paced=paced)
        return self._reducer

    def watch(self, parameter: torch.Tensor, computing: torch.Tensor) -> None:
        """`computing` is what the model computes with: the parameter, or FSDP's gathered form of it."""
        if parameter not in self._watched and parameter.requires_grad:
            self._watched.add(parameter)
            spec = self._specs[parameter]
            noted = self.pending if spec.held else self.misused  # Another stage's parameter is empty here.
            handle = computing.register_hook(
                partial(_arrive, weakref.ref(self._reducer), noted, parameter, spec.factor)
            )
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

    def finish(self, engine: Engine, parameters: list[torch.Tensor], *, after_pass: bool) -> None:
        """All ranks must call it."""
        under_way = self._reducer.parameters
        parameters = list(dict.fromkeys([*parameters, *under_way]))  # They may be another optimizer's.
        pending = next(iter(under_way or self.pending.intersection(parameters)), None)
        self._reducer.launch_rest()
        problem = self._misuse.first_problem(_MISUSED if self.misused else None)
        if engine.any_unaveraged(pending, after_pass=after_pass):
            self._average(parameters)
        self._left_over = {each: tensor_version(each) for each in self.pending if self.replicas(each)}
        if problem:
            self.misused.clear()
            raise RuntimeError(problem)

    def warn_of_unaveraged_updates(self) -> None:
        """A boosted optimizer would have averaged the gradients before it changed the parameters."""
        left_over, self._left_over = self._left_over, {}
        if any(each in self.pending and tensor_version(each) != version for each, version in left_over.items()):
            warnings.warn(_NOT_BOOSTED, stacklevel=1)

    def _average(self, parameters: list[torch.Tensor]) -> None:
        grid = self._grid
        groups: dict[ParallelGroup, list[torch.Tensor]] = {grid.data: [], grid.expert_data: [], grid.tensor: []}
        for parameter in parameters:
            for peers in self.replicas(parameter) if self._specs[parameter].held else ():
                groups.setdefault(peers, []).append(parameter)
        self._reducer.finish(groups)
        self.pending.difference_update(parameters)


def _arrive(
    reducer: Callable[[], Reducer | None],
    pending: set[torch.Tensor],
    parameter: torch.Tensor,
    factor: float,
    grad: torch.Tensor,
) -> torch.Tensor:
    pending.add(parameter)
    if (alive := reducer()) is not None:
        alive.arrive(parameter)
    return grad if factor == 1 else grad * factor
