"""`gemini`: `zero3` for a model whose training state does not fit the device."""

import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io.layouts.layout import RuntimeInfo
from booster.plugins.base import alive, is_number
from booster.plugins.colossalai_options import GEMINI, accepting
from booster.plugins.engine import Engine
from booster.plugins.fsdp import TorchFSDPPlugin
from booster.plugins.gemini import host_memory, memory
from booster.plugins.gemini.optimizer import Offloading, TieredOptimizer
from booster.plugins.gemini.placement import Auto, PlacementPolicy, Static
from booster.plugins.gemini.tiers import Tier
from booster.plugins.optimizer_trial import Split, require_same_training
from booster.plugins.optimizer_wrapper import OptimizerWrapper

_POLICY_OPTIONS = {
    "static": ("offload_optim_frac", "offload_disk_frac"),
    "auto": ("memory_budget", "host_memory_budget"),
}


@accepting(GEMINI)
@dataclass(kw_only=True, eq=False)
class GeminiPlugin(TorchFSDPPlugin):
    """FSDP2 shards the parameters. Optimizer state lies in chunks on the device, in host memory and on a disk."""

    placement_policy: str = "static"
    """"static" places chunks by the fractions below, and "auto" by the budgets, as measured up to the first step."""
    offload_optim_frac: float = 0.0
    """The share of the optimizer's state that is off the device. What is not on the disk is in host memory."""
    offload_disk_frac: float = 0.0
    """The share of all the optimizer's state that is on the disk."""
    offload_param_frac: float = 0.0
    """The share of the parameters' and gradients' shards that is in host memory, by whole blocks."""
    offload_dir: str | os.PathLike[str] | None = None
    """A folder on a fast local disk. By default, the system's temporary one."""
    memory_budget: float | str | None = None
    """What a rank may use of its device: "20GB", a number of bytes, or a share of what there is. By default 0.9."""
    host_memory_budget: float | str | None = None
    """The same for host memory, beside an accelerator."""
    chunk_size_m: float = 4
    """The most elements in a chunk, in units of 2**20. A larger shard is a chunk by itself, and is moved in parts."""
    prefetch_chunks: int = 1
    """How many chunks are fetched ahead of the one being stepped."""
    pin_memory: bool = False
    """Pin what is kept in host memory. Copies get faster, but torch rounds each tensor up to a power of two."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("placement_policy", self.placement_policy in ("static", "auto"), "'static' or 'auto'")
        for option in ("offload_optim_frac", "offload_disk_frac", "offload_param_frac"):
            self._require(option, is_number(getattr(self, option), lambda x: 0 <= x <= 1), "between 0 and 1")
        for option in _POLICY_OPTIONS["auto"]:
            valid = getattr(self, option) is None or memory.parse_budget(getattr(self, option)) is not None
            self._require(option, valid, "a size such as '20GB', or a share between 0 and 1")
        self._require("offload_dir", isinstance(self.offload_dir, str | os.PathLike | None), "a path")
        self._require("chunk_size_m", is_number(self.chunk_size_m, lambda x: 0 < x < 1e6), "positive")
        self._require("prefetch_chunks", self.prefetch_chunks in range(65), "a whole number from 0 to 64")
        static = self.placement_policy == "static"
        for option in _POLICY_OPTIONS["auto" if static else "static"]:
            if getattr(self, option):
                warnings.warn(f"{option} has no effect with placement_policy={self.placement_policy!r}.", stacklevel=3)
        if static and self.offload_dir is not None and not self.offload_disk_frac:
            warnings.warn("offload_dir has no effect without offload_disk_frac.", stacklevel=3)
        self._folder = Path(self.offload_dir or tempfile.gettempdir()).expanduser().absolute()
        self._expects_disk = bool(
            self.offload_disk_frac if static else self.offload_dir or self.memory_budget or self.host_memory_budget
        )

    def label(self) -> str:
        return "gemini"

    def connect(self, device: torch.device) -> None:
        super().connect(device)
        self._policy: PlacementPolicy = Static(self.offload_optim_frac, self.offload_disk_frac)
        if self.placement_policy == "auto":
            host_memory.count_sharers()  # Now, because all ranks are here.
            budgets = memory.parse_budget(self.memory_budget), memory.parse_budget(self.host_memory_budget)
            self._policy = Auto(device, *budgets, cold=Tier.DISK if self._expects_disk else Tier.HOST)
        idle = ["offload_param_frac", "host_memory_budget", "pin_memory"]
        idle += ["offload_optim_frac"] * (self.offload_optim_frac > self.offload_disk_frac)
        if device.type == "cpu" and (given := [option for option in idle if getattr(self, option)]):
            warnings.warn(
                f"{', '.join(given)} has no effect on the CPU, whose memory is the host's. Only the disk saves any.",
                stacklevel=4,
            )
        if device.type == "cpu" and (self._expects_disk or self.placement_policy == "auto"):
            memory.return_freed_memory()
        if self._expects_disk and memory.is_in_memory(self._folder):
            warnings.warn(f"{self._folder} is in memory, so offloading saves none. Set offload_dir.", stacklevel=4)

    def make_engine(self, module: nn.Module) -> Engine:
        return self._shard(module, reshard_after_forward=True, host_share=self.offload_param_frac)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        require_same_training(optimizer, Split.SLICES, "gemini", self.setting.device)

    def wrap_optimizer(self, optimizer: Optimizer) -> OptimizerWrapper:
        elements = max(1, int(self.chunk_size_m * 2**20))
        offloading = Offloading(self._policy, self._folder, elements, int(self.prefetch_chunks), self.pin_memory)
        return TieredOptimizer(optimizer, self.setting, self.max_norm or 0.0, self.norm_type, offloading)

    def runtime_info(self) -> RuntimeInfo:
        spills = self._expects_disk or any(optimizer.placement["disk"] for optimizer in alive(self._optimizers))
        return super().runtime_info()._replace(snapshot_folder=self._folder if spills else None)
