"""A whole model sharded over all ranks."""

import copy
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import distribute_tensor

from booster.checkpoint_io.core.torch_internals import is_dtensor, uncompiled
from booster.plugins.data import epoch_end
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.fsdp.sharding import Sharding, ShardingOptions, warn_of_no_sync
from booster.plugins.groups import ParallelGroup
from booster.plugins.shard_groups import ShardGroups


class FSDPEngine(Engine):
    def __init__(
        self,
        module: nn.Module,
        setting: ComputeConfig,
        options: ShardingOptions,
        *,
        share_buffers: bool,
        groups: ShardGroups | None = None,
    ) -> None:
        self._options, self._groups = options, groups
        super().__init__(module, setting, share_buffers=share_buffers)
        self.reduced = set(self._sharding.shards)
        self.has_half_weights = True

    def place(self) -> None:
        everyone = ParallelGroup.everyone(self.setting.device)
        options = (
            self._options if self._groups is None else replace(self._options, meshes={everyone: self._groups.mesh})
        )
        self._sharding = Sharding(uncompiled(self.module), self.setting, everyone, options)

    def refuse_changes(self) -> None:
        self._sharding.refuse_changes()

    def after_weights_changed(self) -> None:
        self._sharding.reshard()

    def method_call(self) -> AbstractContextManager[None]:
        return self._sharding.method_call()

    def no_sync(self) -> AbstractContextManager[None]:
        warn_of_no_sync()
        return super().no_sync()

    def forward(self, args: Any, kwargs: Any) -> Any:
        epoch_end.meet(self.setting.device)
        return self._sharding.run(partial(super().forward, args, kwargs), for_backward=torch.is_grad_enabled())

    def generate(self, args: Any, kwargs: Any) -> Any:
        epoch_end.meet(self.setting.device)
        return self._sharding.run(partial(super().generate, args, kwargs), for_backward=False)

    def current(self, parameter: torch.Tensor) -> torch.Tensor:
        return self._sharding.current(parameter)

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        self._sharding.before_step(parameters)

    def after_step(self, parameters: list[torch.Tensor]) -> None:
        self._sharding.after_step(parameters)
        super().after_step(parameters)

    def after_zero_grad(self, parameters: list[torch.Tensor]) -> None:
        self._sharding.after_zero_grad(parameters)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Each rank takes its shard of any whole tensor."""
        self._sharding.reshard()
        entries, shards = copy.copy(state_dict), self.module.state_dict()
        for name, value in state_dict.items():
            if is_dtensor(shard := shards.get(name)) and isinstance(value, torch.Tensor) and not is_dtensor(value):
                entries[name] = distribute_tensor(
                    value.detach(), shard.device_mesh, shard.placements, src_data_rank=None
                )
        return super().load_state_dict(entries, *args, **kwargs)

    def copy_module(self, memo: dict[int, Any]) -> nn.Module:
        raise TypeError("A sharded model cannot be copied. Copy it before boost(), and boost the copy as well.")
