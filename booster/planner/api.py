"""`plan`: checks its arguments, estimates each candidate, and recommends one."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.core import rng
from booster.checkpoint_io.core.torch_internals import is_dtensor, uncompiled
from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.planner import pretrained
from booster.planner.advice import recommend, what_would_help
from booster.planner.candidates import candidates
from booster.planner.optimizers import optimizer_cost
from booster.planner.report import Plan
from booster.planner.search import Search
from booster.planner.sizes import parse_memory
from booster.planner.workload import Criterion, Workload
from booster.plugins.batches import leaves_of
from booster.plugins.buffers import persistent_buffers
from booster.plugins.model_wrapper import engine_of
from booster.plugins.precision import parse_precision

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_USUAL_HOST = 8


def plan(
    model: Any,
    *,
    devices: int,
    memory: int | float | str,
    sequence_length: int | None = None,
    batch_size: int | None = None,
    batch: Any = None,
    criterion: Criterion | None = None,
    precision: str | torch.dtype | None = "bf16",
    optimizer: str = "adamw",
    accumulate: bool = False,
    devices_per_host: int | None = None,
    headroom: float = 0.1,
    plugins: Sequence[str] | None = None,
    trust_remote_code: bool = False,
) -> Plan:
    """Estimate a rank's memory under each plugin that can train a model, without weights, devices or other ranks.

    Print the result for a table. Its `plugin` is the string to pass to `Booster`, or None if nothing fits.

    Args:
        model: a hub name, a config.json or its folder, a transformers config, or a module on any device.
        devices: how many the job has in all.
        memory: that of one device, such as "80GB", or a number of bytes.
        sequence_length: of the batch that is made up for a transformers model. By default 2,048, or the model's most.
        batch_size: its samples for each replica. By default 1.
        batch: instead, one replica's batch, as `execute_pipeline` takes it. Other models than transformers' need it.
        criterion: `criterion(outputs, batch)` gives the loss. By default it is the model's own.
        precision: as in `Booster(mixed_precision=...)`.
        optimizer: "adamw", "adam", either with "-fused", "sgd", "sgd-momentum" or "rmsprop".
        accumulate: whether a step has several batches, so that gradients exist during the forward pass.
        devices_per_host: tensor parallelism stays within a host. By default the most up to 8 that divide `devices`.
        headroom: the share of the memory that is left to the allocator and the kernels' workspace.
        plugins: the plugin strings to estimate, in place of those that the plan would choose.
        trust_remote_code: run the code that a config names.
    """
    counts = {"sequence_length": sequence_length, "batch_size": batch_size, "devices_per_host": devices_per_host}
    for name, count in {"devices": devices or 0, **counts}.items():
        if count is not None and (not isinstance(count, int) or isinstance(count, bool) or count < 1):
            raise ValueError(f"{name} must be a whole number, 1 or more, and not {count!r}.")
    per_host = min(devices, devices_per_host or max(n for n in range(1, _USUAL_HOST + 1) if devices % n == 0))
    if devices % per_host:
        raise ValueError(f"{devices} devices do not fill hosts of {per_host}. Give a multiple of {per_host}.")
    if not isinstance(headroom, int | float) or not 0 <= headroom < 1:
        raise ValueError(f"headroom must be a share of the memory from 0 to below 1, such as 0.1, not {headroom!r}.")
    capacity, dtype = parse_memory(memory), parse_precision(precision) or torch.float32
    budget, optimizer = int(capacity * (1 - headroom)), str(optimizer).lower().replace("_", "-")

    with _undisturbed():
        cost = optimizer_cost(optimizer)
        module = _module(model, trust_remote_code)
        workload = Workload(module, _batch(module, batch, batch_size, sequence_length), criterion, dtype)
        search = Search(workload, cost, accumulate, devices, per_host, budget)
        if plugins:
            estimates, notes = (
                list(map(search.estimate, [plugins] if isinstance(plugins, str) else plugins)),
                list[str](),
            )
        else:
            estimates, notes = search.table(candidates(workload, devices, per_host))
        best = recommend(estimates)
        notes = [*what_would_help(search, estimates, best), *notes, *pretrained.caveats(module, workload.batch)]

    parameters = list(workload.model.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    weights = sum(each.nbytes for each in (*parameters, *persistent_buffers(module).values()) if each is not None)
    return Plan(
        model=type(module).__name__,
        parameters=sum(parameter.numel() for parameter in parameters),
        trained_parameters=sum(parameter.numel() for parameter in trained),
        devices=devices,
        devices_per_host=per_host,
        memory=capacity,
        budget=budget,
        batch=_shapes(workload.batch),
        precision=_PRECISIONS[dtype],
        optimizer=optimizer,
        accumulate=accumulate,
        checkpoint=weights + cost.state * sum(parameter.nbytes for parameter in trained),
        checkpoint_weights=weights,
        estimates=estimates,
        plugin=None if best is None else best.plugin,
        notes=notes,
    )


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The caller's generators stay as they are, and its modes do not change the result."""
    with rng.fork_host_rng(), torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        rng.seed_host(0)
        yield


def _module(model: Any, trust_remote_code: bool) -> nn.Module:
    if isinstance(model, str | os.PathLike):
        model = pretrained.load_config(model, trust_remote_code=trust_remote_code)
    if not isinstance(model, nn.Module):
        if not hasattr(model, "model_type"):
            raise TypeError(
                f"plan takes a name, a path, a transformers config or a module, not a {type(model).__name__}."
            )
        model = pretrained.build_model(model, trust_remote_code=trust_remote_code)
    if engine_of(model) is not None or any(map(is_dtensor, model.parameters())):
        raise ValueError("This model is already distributed. Plan with the plain model, before boost().")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("This model has lazy modules, whose shapes are unknown. Run a forward pass first.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("This model has no trainable weights, so there is no training to plan. Unfreeze some.")
    return uncompiled(model)


def _batch(module: nn.Module, batch: Any, batch_size: int | None, sequence_length: int | None) -> Any:
    if batch is not None:
        if batch_size or sequence_length:
            raise ValueError("The example batch has its own sizes. Leave out batch_size and sequence_length.")
        if not any(map(torch.is_tensor, leaves_of(batch))):
            raise ValueError("The example batch has no tensors. Pass a tensor, or a dict, list or tuple of them.")
        return batch
    inner = next(filter(is_pretrained, module.modules()), None)
    if inner is None:
        raise ValueError(f"The plan cannot tell what a {type(module).__name__} takes. Pass an example as batch=.")
    return pretrained.example_batch(inner, batch_size or 1, sequence_length)


def _shapes(batch: Any) -> dict[str, list[int]]:
    named = batch if isinstance(batch, Mapping) else {f"input {n}": leaf for n, leaf in enumerate(leaves_of(batch), 1)}
    return {str(name): list(value.shape) for name, value in named.items() if torch.is_tensor(value)}
