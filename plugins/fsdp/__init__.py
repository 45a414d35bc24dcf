"""`zero3`: parameters, gradients and optimizer state are all sharded, by FSDP2."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from booster.plugins.base import Plugin
from booster.plugins.colossalai_options import FSDP, accepting
from booster.plugins.engine import Engine
from booster.plugins.fsdp.blocks import find_blocks
from booster.plugins.fsdp.engine import FSDPEngine
from booster.plugins.fsdp.sharding import ShardingOptions
from booster.plugins.optimizer_trial import Split, require_same_training


@accepting(FSDP)
@dataclass(kw_only=True, eq=False)
class TorchFSDPPlugin(Plugin):
    """Data parallelism in which a rank holds a block's whole parameters only while it computes with them."""

    block_classes: Sequence[str | type[nn.Module]] | None = None
    """The modules that are gathered one at a time, by class or class name; the rest is gathered for the whole pass.
    By default, the blocks that a transformers model declares, and the large members of other models' lists."""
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

    def connect(self, device: torch.device) -> None:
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
        return FSDPEngine(module, self.setting, options, share_buffers=self.broadcast_buffers)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        require_same_training(optimizer, Split.DTENSORS, "zero3", self.setting.device)
