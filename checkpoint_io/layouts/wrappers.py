"""Finding the model, optimizer or scheduler inside the wrappers of torch, Accelerate and DeepSpeed."""

import copy
from collections.abc import Sequence
from typing import Any, cast

from torch import nn

from booster.checkpoint_io.core.torch_internals import is_instance, module_members, pipeline_stages, uncompiled
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layouts import deepspeed_internals
from booster.checkpoint_io.layouts.layout import canonical_fqn, reshard


def wrapper_chain(model: nn.Module) -> list[nn.Module]:
    """The wrappers from the outside in, and last the model itself."""
    chain = [uncompiled(model)]
    while isinstance(chain[-1], nn.parallel.DistributedDataParallel | nn.DataParallel) or deepspeed_internals.is_engine(
        chain[-1]
    ):
        chain.append(uncompiled(cast(nn.Module, chain[-1].module)))
    return chain


def unwrap_optimizer(optimizer: Any) -> Any:
    while is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def unwrap_scheduler(scheduler: Any) -> Any:
    while is_instance(scheduler, "accelerate.scheduler", "AcceleratedScheduler"):
        scheduler = scheduler.scheduler
    return scheduler


def parts_of(model: object) -> list[nn.Module]:
    """A module itself, or this rank's modules of a pipeline's schedule, stage or list of stages. Else nothing."""
    if isinstance(model, nn.Module):
        return [model]
    return [stage.submod for stage in pipeline_stages(model)]


def join_stages(parts: Sequence[nn.Module]) -> nn.Module:
    """One module with the entries of several stages, under their own names. It shares their tensors."""
    if len(parts) == 1:
        return parts[0]
    entries: dict[str, Any] = {}
    for part in parts:
        reshard(part)
        for name, value in part.state_dict(keep_vars=True).items():
            if entries.setdefault(canonical_fqn(name), value) is not value:
                raise CheckpointError(
                    f"Two of this rank's pipeline stages each have their own '{name}'. Give each layer the name that "
                    "it has in the whole model, for example by keeping the layers in a ModuleDict."
                )
    return _overlay(parts)


def _overlay(modules: Sequence[nn.Module]) -> nn.Module:
    """A shallow copy of the first module that has the parameters, buffers and children of all."""
    modules = list(dict.fromkeys(map(uncompiled, modules)))
    if len(modules) == 1:
        return modules[0]
    joined = object.__new__(type(modules[0]))
    vars(joined).update(
        {key: copy.copy(value) if isinstance(value, dict) else value for key, value in vars(modules[0]).items()}
    )
    for table, *sources in zip(module_members(joined), *map(module_members, modules), strict=True):
        for name in dict.fromkeys(name for source in sources for name in source):
            present = [source[name] for source in sources if source.get(name) is not None]
            if present:
                table[name] = _overlay(present) if isinstance(present[0], nn.Module) else present[0]
    return joined
