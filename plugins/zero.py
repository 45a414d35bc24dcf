"""`zero1` and `zero2`: every rank computes with the whole model but keeps only a share of the training state."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io import OptimizerLayout
from booster.plugins import world
from booster.plugins.ddp import TorchDDPPlugin
from booster.plugins.engine import Engine, Setting
from booster.plugins.fsdp import TorchFSDPPlugin
from booster.plugins.optimizer_kinds import require_elementwise, require_independent_parameters
from booster.plugins.optimizer_wrapper import OptimizerWrapper


class PartitionedOptimizer(OptimizerWrapper):
    """Each parameter is updated by one rank, which alone keeps its state and sends the result to the others.

    It steps the user's own optimizer object. ZeroRedundancyOptimizer would build another from the class, which loses
    constructor arguments and hooks, detaches schedulers, and refuses mixed dtypes.
    """

    def __init__(self, optim: Optimizer, setting: Setting, max_norm: float, norm_type: float) -> None:
        super().__init__(optim, setting, max_norm, norm_type)
        self._owners: dict[torch.Tensor, int] = {}

    def _adopt(self, all_engines: Callable[[], list[Engine]]) -> None:
        super()._adopt(all_engines)
        loads = [0] * world.size()
        for parameter in sorted(
            self.parameters, key=lambda p: (p not in self._owners, not p.requires_grad, -p.numel())
        ):
            owner = self._owners.setdefault(parameter, loads.index(min(loads)))
            loads[owner] += parameter.numel()
            if owner != world.rank():
                self.state.pop(parameter, None)

    def _update(self) -> None:
        rank, everything = world.rank(), [group["params"] for group in self.param_groups]
        try:
            for group in self.param_groups:
                group["params"] = [parameter for parameter in group["params"] if self._owners[parameter] == rank]
            self.optim.step()
        finally:
            for group, parameters in zip(self.param_groups, everything, strict=True):
                group["params"] = parameters
        if world.size() > 1:
            self._share_updates([parameter for parameter in self.parameters if parameter.grad is not None])

    def _share_updates(self, parameters: list[torch.Tensor]) -> None:
        device, pending = self._setting.device, []
        bucketed: dict[int, list[torch.Tensor]] = {}
        for parameter in parameters:
            if parameter.nbytes >= 1 << 20 and parameter.is_contiguous() and parameter.device == device:
                pending.append(dist.broadcast(parameter.data, self._owners[parameter], async_op=True))
            else:
                bucketed.setdefault(self._owners[parameter], []).append(parameter)
        for owner, small in bucketed.items():
            world.broadcast(small, device, owner)
        for work in pending:
            work.wait()

    @contextmanager
    def _layout(self) -> Iterator[OptimizerLayout]:
        yield _PartitionedLayout(self.optim, self._names(), self._owners)


class _PartitionedLayout(OptimizerLayout):
    def __init__(self, optimizer: Optimizer, names: dict[torch.Tensor, str], owners: dict[torch.Tensor, int]) -> None:
        super().__init__(optimizer, names)
        self._owners = owners

    def holds_state(self, name: str) -> bool:
        return self._owners[self.parameters[name]] == world.rank()


_STAGE_OPTIONS = {
    1: ("find_unused_parameters", "bucket_cap_mb", "gradient_as_bucket_view", "static_graph"),
    2: ("block_classes", "check_control_flow"),
}


@dataclass(kw_only=True, eq=False)
class LowLevelZeroPlugin(TorchDDPPlugin, TorchFSDPPlugin):
    """ZeRO stage 1 divides the optimizer's state and takes the options of `ddp`.

    Stage 2 also divides the gradients and takes the options of `zero3`. It keeps the gathered parameters from the
    forward pass for the backward pass.
    """

    stage: int = field(default=1, kw_only=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("stage", self.stage in (1, 2), "1 or 2 (stage 3 is the plugin 'zero3')")
        for option in _STAGE_OPTIONS[3 - self.stage]:
            if getattr(self, option) != getattr(LowLevelZeroPlugin, option):
                warnings.warn(f"{option} has no effect under ZeRO stage {self.stage}.", stacklevel=3)

    def label(self) -> str:
        return f"zero{self.stage}"

    def make_engine(self, module: nn.Module) -> Engine:
        return super().make_engine(module) if self.stage == 1 else self._shard(module, reshard_after_forward=False)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        check = require_independent_parameters if self.stage == 1 else require_elementwise
        check(optimizer, self.label())

    def wrap_optimizer(self, optimizer: Optimizer) -> OptimizerWrapper:
        if self.stage == 1:
            return PartitionedOptimizer(optimizer, self.setting, self.max_norm or 0.0, self.norm_type)
        return super().wrap_optimizer(optimizer)
