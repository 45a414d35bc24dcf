"""`zero3`: parameters, gradients and optimizer state are all sharded, by FSDP2."""

import warnings
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from booster.plugins import distributed
from booster.plugins.base import Plugin, is_count
from booster.plugins.blocks import find_blocks
from booster.plugins.colossalai_options import FSDP, accepting
from booster.plugins.engine import Engine
from booster.plugins.fsdp.engine import FSDPEngine
from booster.plugins.fsdp.sharding import ShardingOptions
from booster.plugins.optimizer_trial import Split, require_same_training
from booster.plugins.optimizer_wrapper import OptimizerWrapper
from booster.plugins.shard_groups import ShardGroups, check_shard_size
from booster.plugins.whole_tensors import Positions, WholeTensorOptimizer


@accepting(FSDP)
@dataclass(kw_only=True, eq=False)
class TorchFSDPPlugin(Plugin):
    """Data parallelism in which a rank holds a block's whole parameters only while it computes with them."""

    shard_size: int | None = None
    """Shard within groups of this many ranks, such as those of a host, and replicate across the groups (HSDP)."""
    check_control_flow: bool = True
    """Before each block, check that all ranks are about to run the same one. While they do what they did before, it
    sends nothing. Without it, ranks that take different paths hang or mix up parameters."""
    broadcast_buffers: bool = True
    """Give all ranks the buffers of rank 0, such as BatchNorm's statistics, after each step."""
    cpu_offload: Any = False
    """Keep the shards of parameters, gradients and optimizer state in host memory, and step there."""
    pin_memory: bool = True
    """Pin the offloaded shards and gradients, so that their copies overlap the passes. torch rounds each pinned tensor
    up to a power of two, so turn it off if host memory is short."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cpu_offload = getattr(self.cpu_offload, "offload_params", self.cpu_offload) or False  # torch's CPUOffload
        self._require("cpu_offload", self.cpu_offload in (True, False), "True or False")
        self._require("shard_size", self.shard_size is None or is_count(self.shard_size), "a whole number, 1 or more")

    def connect(self, device: torch.device) -> None:
        check_shard_size(self.shard_size, distributed.size())
        super().connect(device)
        if self.cpu_offload and device.type == "cpu":
            warnings.warn("cpu_offload has no effect on the CPU.", stacklevel=4)

    def label(self) -> str:
        return "zero3"

    def make_engine(self, module: nn.Module) -> Engine:
        return self._shard(module, reshard_after_forward=True)

    def _shard(self, module: nn.Module, *, reshard_after_forward: bool, host_share: float = 0.0) -> Engine:
        blocks = find_blocks(module, self.block_classes)
        options = ShardingOptions(
            blocks, reshard_after_forward, self.check_control_flow, max(host_share, self.cpu_offload), self.pin_memory
        )
        return FSDPEngine(module, self.setting, options, share_buffers=self.broadcast_buffers, groups=self._groups())

    def _groups(self) -> ShardGroups | None:
        """None if all ranks shard together."""
        if self.shard_size is None or self.shard_size == distributed.size():
            return None
        return ShardGroups.within(self.setting.device, self.shard_size)

    def _uses_block_classes(self) -> bool:
        return True

    def check_optimizer(self, optimizer: Optimizer) -> None:
        self._require_same_training(optimizer, Split.DTENSORS)

    def _require_same_training(self, optimizer: Optimizer, split: Split) -> None:
        # A user's subclass that wraps optimizers in its own way would not give the tensors owners.
        owners = type(self).wrap_optimizer.__module__.startswith("booster.plugins.")
        self._elementwise[optimizer] = require_same_training(
            optimizer, split, self.label(), self.setting.device, owners=owners, stacklevel=6
        )

    @cached_property
    def _elementwise(self) -> MutableMapping[Optimizer, Positions | None]:
        """For each optimizer that needs some of its parameters whole, the others."""
        return weakref.WeakKeyDictionary()

    def wrap_optimizer(self, optimizer: Optimizer) -> OptimizerWrapper:
        if (elementwise := self._elementwise.get(optimizer)) is None:
            return super().wrap_optimizer(optimizer)
        return WholeTensorOptimizer(optimizer, self.setting, self.max_norm or 0.0, self.norm_type, elementwise)
