"""`zero1` and `zero2`: every rank computes with the whole model but keeps only a share of the training state."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from booster.plugins import distributed, gradients
from booster.plugins.colossalai_options import ZERO, accepting
from booster.plugins.ddp import TorchDDPPlugin
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.fsdp import TorchFSDPPlugin
from booster.plugins.gradient_placeholder import is_placeholder
from booster.plugins.groups import ParallelGroup
from booster.plugins.optimizer_trial import Split
from booster.plugins.optimizer_wrapper import OptimizerWrapper
from booster.plugins.owned_gradients import OwnedGradientsEngine
from booster.plugins.reducer import ReducingEngine
from booster.plugins.torch_internals import current_backward_id, step_hooks_once
from booster.plugins.whole_tensors import Positions, WholeTensorOptimizer


class PartitionedOptimizer(WholeTensorOptimizer):
    """Each parameter is updated by one rank, which alone keeps its state and sends the result to the others.

    It steps the user's own optimizer object. ZeroRedundancyOptimizer would build another from the class, which loses
    constructor arguments and hooks, detaches schedulers, and refuses mixed dtypes.
    """

    def __init__(
        self,
        optim: Optimizer,
        setting: ComputeConfig,
        max_norm: float,
        norm_type: float,
        elementwise: Positions | None = None,
        *,
        peers: ParallelGroup | None = None,
    ) -> None:
        super().__init__(optim, setting, max_norm, norm_type, elementwise)
        self._sharing = peers or ParallelGroup.everyone()
        self._owners: dict[torch.Tensor, tuple[ParallelGroup, int]] = {}

    def _peers(self, parameter: torch.Tensor) -> ParallelGroup | None:
        """The ranks that share the update of a parameter, or None if each rank updates its own copy."""
        return self._sharing

    def _updates(self, parameter: torch.Tensor) -> bool:
        return parameter not in self._owners or self._owners[parameter][0].rank == self._owners[parameter][1]

    def _adopt_shards(self, all_engines: Callable[[], list[Engine]]) -> None:
        super()._adopt_shards(all_engines)
        all_loads: dict[ParallelGroup, list[int]] = {}
        # Ranks with different parts of a parameter go by its whole size, and so choose the same replica.
        sizes = {parameter: prod(self._whole_shape(parameter)) for parameter in self.parameters}
        for parameter in sorted(sizes, key=lambda p: (p not in self._owners, not p.requires_grad, -sizes[p])):
            if (peers := self._peers(parameter)) is not None:
                loads = all_loads.setdefault(peers, [0] * peers.size)
                _, owner = self._owners.setdefault(parameter, (peers, loads.index(min(loads))))
                loads[owner] += sizes[parameter]
                if owner != peers.rank:
                    self.state.pop(parameter, None)

    def backward(self, loss: torch.Tensor, inputs: Any = None, retain_graph: bool = False) -> None:
        self._begin_reduction()
        super().backward(loss, inputs, retain_graph)

    def _follow_backward(self) -> None:
        if not self._in_own_backward and self._followed_backward != current_backward_id():
            self._begin_reduction()
        super()._follow_backward()

    def _reducing_engines(self) -> list[ReducingEngine]:
        return [engine for engine in self._all_engines() if isinstance(engine, ReducingEngine)]

    def _begin_reduction(self) -> None:
        """Average gradients during the coming backward pass, if they are to be averaged after it.

        Only one model does so at a time, since ranks might interleave the collectives of two in different ways.
        """
        engines = self._reducing_engines()
        if any(engine.deferred for engine in self._engines) or any(engine.reducer.parameters for engine in engines):
            return
        engine = next((each for each in self._engines_to_finish() if isinstance(each, ReducingEngine)), None)
        others = (each for each in engines if each is not engine)
        if engine is not None and engine.can_overlap() and not any(other.has_collectives() for other in others):
            engine.begin_reduction(self.parameters)

    def _launch_buckets(self) -> None:
        for engine in self._reducing_engines():
            engine.reducer.launch_rest()

    def _average_gradients(self, engines: list[Engine]) -> None:
        self._launch_buckets()
        super()._average_gradients(engines)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return partial(self._switch_mode, value) if name in ("train", "eval") and callable(value) else value

    def _switch_mode(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Schedule-free optimizers compute other weights from their state in `train()` and `eval()`."""
        with self._own_parameters_only():
            result = method(*args, **kwargs)
        self._share_updates([p for p in self.parameters if p.requires_grad and p in self._owners])
        return result

    @contextmanager
    def _own_parameters_only(self) -> Iterator[None]:
        everything = [group["params"] for group in self.param_groups]
        try:
            for group in self.param_groups:
                group["params"] = list(filter(self._updates, group["params"]))
            yield
        finally:
            for group, parameters in zip(self.param_groups, everything, strict=True):
                group["params"] = parameters

    def _update(self) -> None:
        with step_hooks_once(self.optim):  # The script's hooks must see all the parameters.
            with self._own_parameters_only():
                super()._update()
            self._share_updates([p for p in self.parameters if p.grad is not None and p in self._owners])

    def _share_updates(self, parameters: list[torch.Tensor]) -> None:
        device, pending = self._setting.device, []
        bucketed: dict[tuple[ParallelGroup, int], list[torch.Tensor]] = {}
        # The larger group goes first, so that all ranks use their groups in one order.
        for parameter in sorted(parameters, key=lambda parameter: -self._owners[parameter][0].size):
            peers, owner = self._owners[parameter]
            if (
                peers.size > 1
                and parameter.nbytes >= 1 << 20
                and parameter.is_contiguous()
                and parameter.device == device
            ):
                pending.append(dist.broadcast(parameter.data, group=peers.group, group_src=owner, async_op=True))
            else:
                bucketed.setdefault((peers, owner), []).append(parameter)
        for (peers, owner), small in bucketed.items():
            peers.broadcast(small, device, owner)
        for work in pending:
            work.wait()


class OwnedGradientsOptimizer(PartitionedOptimizer):
    """Each rank also gets only the gradients of the parameters that it updates."""

    def _adopt(self, all_engines: Callable[[], list[Engine]]) -> None:
        super()._adopt(all_engines)
        for engine in self._engines:
            if isinstance(engine, OwnedGradientsEngine):
                engine.assign({parameter: owner for parameter, (_, owner) in self._owners.items()})

    def _gradient_values(self) -> list[torch.Tensor]:
        return gradients.local_values(p for p in self.parameters if not is_placeholder(p.grad))

    def _gradient_norm(self, norm_type: float) -> torch.Tensor:
        own = gradients.local_values(filter(self._updates, self.parameters))
        return gradients.norm_over_ranks(own, [], norm_type, self._setting.device)


_DDP_OPTIONS = ("find_unused_parameters", "bucket_cap_mb", "gradient_as_bucket_view", "static_graph")
_STAGE_OPTIONS = {
    1: (*_DDP_OPTIONS, "reduce_to_owner"),
    2: ("check_control_flow", "cpu_offload", "pin_memory"),
}


@accepting(ZERO)
@dataclass(kw_only=True, eq=False)
class LowLevelZeroPlugin(TorchDDPPlugin, TorchFSDPPlugin):
    """ZeRO stage 1 divides the optimizer's state and takes the options of `ddp`.

    Stage 2 also divides the gradients and takes the options of `zero3`. It keeps the gathered parameters from the
    forward pass for the backward pass.
    """

    stage: int = field(default=1, kw_only=False)
    reduce_to_owner: bool = False
    """Under stage 1, send each gradient only to the rank that updates its parameter, for a third less traffic. On the
    other ranks, reading `.grad` raises an error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("stage", self.stage in (1, 2), "1 or 2 (stage 3 is the plugin 'zero3')")
        for option in _STAGE_OPTIONS[3 - self.stage]:
            if getattr(self, option) != getattr(LowLevelZeroPlugin, option):
                warnings.warn(f"{option} has no effect under ZeRO stage {self.stage}.", stacklevel=3)
        for option in (*_DDP_OPTIONS, "shard_size") if self.stage == 1 and self.reduce_to_owner else ():
            if getattr(self, option) != getattr(LowLevelZeroPlugin, option):
                warnings.warn(
                    f"{option} has no effect with reduce_to_owner, which averages gradients itself.", stacklevel=3
                )

    def _uses_block_classes(self) -> bool:
        return self.stage == 2

    def _reduces_to_owners(self) -> bool:
        return self.stage == 1 and self.reduce_to_owner and distributed.size() > 1

    def label(self) -> str:
        return f"zero{self.stage}"

    def make_engine(self, module: nn.Module) -> Engine:
        if self._reduces_to_owners():
            return OwnedGradientsEngine(module, self.setting, share_buffers=self.broadcast_buffers)
        return super().make_engine(module) if self.stage == 1 else self._shard(module, reshard_after_forward=False)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        self._require_same_training(optimizer, Split.PARAMETERS if self.stage == 1 else Split.DTENSORS)

    def wrap_optimizer(self, optimizer: Optimizer) -> OptimizerWrapper:
        if self.stage == 2:
            return super().wrap_optimizer(optimizer)
        clipping = self.max_norm or 0.0, self.norm_type
        if self._reduces_to_owners():
            return OwnedGradientsOptimizer(optimizer, self.setting, *clipping)
        groups = self._groups()
        return PartitionedOptimizer(optimizer, self.setting, *clipping, peers=groups.shards if groups else None)
