"""The parameters that a rank holds under a layout, grouped as FSDP gathers them."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import gcd, prod
from types import SimpleNamespace
from typing import Any

import torch

from booster.planner.layout import Layout
from booster.planner.workload import Workload
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.policy import select
from booster.plugins.hybrid.shard_spec import ShardSpecs
from booster.plugins.hybrid.stages import Stages, balance


@dataclass
class Group:
    """Parameters that share a block, and the ranks that hold the same part of them. Sizes are in bytes."""

    peers: int
    weights: int = 0
    """This rank's shards, or all of its part if nothing is sharded."""
    trained: list[int] = field(default_factory=list)
    """The same for each parameter that is trained."""
    gathered: int = 0
    reduced: int = 0
    """The buffer from which FSDP averages the gradients."""
    on_host: bool = False


@dataclass
class Holdings:
    units: dict[str | None, list[Group]]
    """By block, and under None for the rest of the model. A block's experts come before its other parameters."""
    layers: list[str]
    """Those of this stage, if there is a pipeline."""

    @property
    def groups(self) -> list[Group]:
        return [group for groups in self.units.values() for group in groups]


def holdings_of(workload: Workload, layout: Layout) -> list[Holdings]:
    """One for each stage of the pipeline."""
    splitting, is_sharded = workload.splitting(layout.split), layout.zero_stage > 1
    block_of: dict[torch.Tensor, str] = {p: name for name, block in workload.blocks.items() for p in block.parameters()}
    holdings = []
    for layers, parameters in _stages(workload, layout):
        units: dict[str | None, dict[bool, Group]] = defaultdict(dict)
        for parameter in parameters:
            of_experts = parameter in splitting.of_experts
            peers = layout.shard_size // (gcd(layout.shard_size, layout.split.ep_size) if of_experts else 1)
            group = units[block_of.get(parameter)].setdefault(of_experts, Group(peers))
            rows, *rest = splitting.shapes[parameter] or (1,)
            shards = peers if is_sharded else 1
            count = -(-rows // shards) * prod(rest)  # FSDP pads the first dimension.
            group.weights += count * parameter.itemsize
            computed = (
                workload.dtype if workload.dtype != torch.float32 and parameter.is_floating_point() else parameter.dtype
            )
            group.gathered += count * shards * computed.itemsize
            if parameter.requires_grad:
                group.trained.append(count * parameter.itemsize)
                group.reduced += count * shards * parameter.itemsize
        order = [*(name for name in workload.blocks if name in units), None]
        held = Holdings(
            {name: [units[name][key] for key in (True, False) if key in units[name]] for name in order}, layers
        )
        _offload(held, layout.host_weights)
        holdings.append(held)
    return holdings


def _offload(holdings: Holdings, share: float) -> None:
    """Whole blocks go to host memory, from the first on."""
    left = share * sum(group.gathered for group in holdings.groups)
    for group in holdings.groups:
        group.on_host = left > group.gathered / 2
        left -= group.gathered * group.on_host


def _stages(workload: Workload, layout: Layout) -> list[tuple[list[str], list[torch.Tensor]]]:
    """Each stage's layers and parameters."""
    model, count = workload.model, layout.pp_size
    if count == 1:
        return [([], list(model.parameters()))]
    policy = workload.policy(layout.split, pipeline=True)
    mesh = SimpleNamespace(device_type="cpu")
    grid: Any = SimpleNamespace(pipeline=ParallelGroup(0, count), mesh=mesh, across=lambda _: None)
    Stages(model, policy, grid, ShardSpecs.whole(model, grid.pipeline), count, None)  # It refuses what `boost` would.
    layers = workload.layers()
    sizes = balance([1 + sum(p.numel() for p in layer.parameters()) for layer in layers.values()], count)
    stage_of = dict(zip(layers, (stage for stage, size in enumerate(sizes) for _ in range(size)), strict=True))
    homes = {name: 0 for pattern in policy.first for name in select(model, pattern)} | stage_of
    homes |= {name: count - 1 for pattern in policy.last for name in select(model, pattern)}
    places: dict[torch.Tensor, set[int]] = defaultdict(set)
    for name, stage in homes.items():
        for parameter in model.get_submodule(name).parameters():
            places[parameter].add(stage)
    everything = list(model.parameters())
    return [
        (
            [name for name in layers if stage_of[name] == stage],
            [parameter for parameter in everything if stage in places.get(parameter, [stage])],
        )
        for stage in range(count)
    ]
