"""`ddp`: every rank holds the whole model, and DistributedDataParallel averages the gradients."""

import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from booster.plugins import distributed, gradients
from booster.plugins.base import Plugin
from booster.plugins.colossalai_options import DDP, accepting
from booster.plugins.engine import ComputeConfig, Engine


class DDPEngine(Engine):
    def __init__(self, module: nn.Module, setting: ComputeConfig, *, share_buffers: bool, **options: Any) -> None:
        super().__init__(module, setting, share_buffers=share_buffers)
        self.reduced = {parameter for parameter in module.parameters() if parameter.requires_grad}
        self._ddp = None
        self._syncing = True
        self._expected: set[torch.Tensor] = set()
        """The parameters whose next gradient DDP will average."""
        self._unaveraged: set[torch.Tensor] = set()
        if self.reduced and distributed.size() > 1:
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # torch 2.13
            options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
            self._ddp = DistributedDataParallel(module, init_sync=False, **options)
            for parameter in self.reduced:
                handle = parameter.register_post_accumulate_grad_hook(
                    partial(_note_gradient, self._expected, self._unaveraged)
                )
                weakref.finalize(self, handle.remove)  # the collector cannot see cycles through a tensor's hooks

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def forward(self, args: Any, kwargs: Any) -> Any:
        if self._ddp is None or not torch.is_grad_enabled():
            return super().forward(args, kwargs)
        self.deferred = not self._syncing
        self._expected.clear()
        self._expected.update(() if self.deferred else self.reduced)
        with self._ddp.no_sync() if self.deferred else nullcontext():
            return self._ddp(*args, **kwargs)

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        """Average what DDP has not: gradients of a loss from a method or submodule, which bypass its `forward`."""
        ours = [parameter for parameter in parameters if parameter in self.reduced]
        gradients.average_where_any(
            ours, [p in self._unaveraged and p.grad is not None for p in ours], self.setting.device
        )
        self._unaveraged.difference_update(ours)
        self._expected.difference_update(ours)


def _note_gradient(expected: set[torch.Tensor], unaveraged: set[torch.Tensor], parameter: torch.Tensor) -> None:
    if parameter in expected:
        expected.discard(parameter)
        unaveraged.discard(parameter)
    else:
        unaveraged.add(parameter)


@accepting(DDP)
@dataclass(kw_only=True, eq=False)
class TorchDDPPlugin(Plugin):
    """Data parallelism with a full copy of the model and of the optimizer's state on each rank."""

    find_unused_parameters: bool | None = None
    """Cope with parameters that a rank does not use in a step, which would otherwise hang the others. On unless
    `static_graph` is. Turn it off for a little speed, or for reentrant activation checkpointing."""
    broadcast_buffers: bool = True
    """Give all ranks the buffers of rank 0, such as BatchNorm's statistics, after each step."""
    bucket_cap_mb: float = 25
    gradient_as_bucket_view: bool = False
    static_graph: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("find_unused_parameters", self.find_unused_parameters in (True, False, None), "True or False")
        self._require(
            "bucket_cap_mb", isinstance(self.bucket_cap_mb, int | float) and self.bucket_cap_mb > 0, "positive"
        )

    def label(self) -> str:
        return "ddp"

    def make_engine(self, module: nn.Module) -> Engine:
        find_unused = self.find_unused_parameters
        return DDPEngine(
            module,
            self.setting,
            share_buffers=self.broadcast_buffers,
            find_unused_parameters=not self.static_graph if find_unused is None else find_unused,
            bucket_cap_mb=self.bucket_cap_mb,
            gradient_as_bucket_view=self.gradient_as_bucket_view,
            static_graph=self.static_graph,
        )
