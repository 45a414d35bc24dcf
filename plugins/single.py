"""`single`: one process and one device."""

from dataclasses import dataclass

import torch
from torch import nn

from booster.plugins import distributed
from booster.plugins.base import Plugin
from booster.plugins.engine import Engine


@dataclass(kw_only=True, eq=False)
class SingleDevicePlugin(Plugin):
    """Plain PyTorch, with no process group."""

    def label(self) -> str:
        return "single"

    def connect(self, device: torch.device) -> None:
        if distributed.size() > 1:
            distributed.init_process_group(device=device)  # saves and loads must still be coordinated

    def make_engine(self, module: nn.Module) -> Engine:
        if distributed.size() > 1:
            raise ValueError(
                f"This job has {distributed.size()} ranks, and without a parallel plugin each would train a model "
                "of its own. Use Booster(plugin='ddp'), or start one process."
            )
        return Engine(module, self.setting)
