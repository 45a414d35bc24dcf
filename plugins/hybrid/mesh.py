"""The ranks of a job as a mesh of pipeline, data, context and tensor, and this rank's peers along each dimension."""

from math import gcd
from typing import NamedTuple, cast

import torch
from torch.distributed.device_mesh import init_device_mesh

from booster.plugins import distributed
from booster.plugins.groups import ParallelGroup, divisors
from booster.plugins.shard_groups import ShardGroups, check_shard_size


class Sizes(NamedTuple):
    tp: int
    pp: int
    ep: int = 1
    cp: int = 1
    shard: int | None = None

    @property
    def per_batch(self) -> int:
        """How many ranks work on one batch."""
        return self.tp * self.pp * self.cp

    def check(self) -> None:
        ranks = distributed.size()
        if ranks % self.per_batch:
            context = f" times cp_size={self.cp}" * (self.cp > 1)
            raise ValueError(
                f"tp_size={self.tp} times pp_size={self.pp}{context} does not divide the {ranks} ranks of this job. "
                f"Start a multiple of {self.per_batch} ranks, or make the product one of {divisors(ranks)}."
            )
        if (replicas := ranks // (self.tp * self.pp)) % self.ep:
            raise ValueError(
                f"ep_size={self.ep} does not divide the {replicas} data-parallel ranks of this job. Start a multiple "
                f"of {self.tp * self.pp * self.ep} ranks, or use an ep_size of {divisors(replicas)}."
            )
        check_shard_size(self.shard, replicas)


class StageManager(NamedTuple):
    """This rank's place in the pipeline, as ColossalAI scripts ask for it."""

    stage: int
    num_stages: int

    def is_first_stage(self, ignore_chunk: bool = False) -> bool:
        return self.stage == 0

    def is_last_stage(self, ignore_chunk: bool = False) -> bool:
        return self.stage == self.num_stages - 1


class ParallelDims:
    """Tensor peers talk the most, so they are neighbours, and usually on one host."""

    def __init__(self, device: torch.device, sizes: Sizes) -> None:
        tp_size, pp_size, ep_size = sizes.tp, sizes.pp, sizes.ep
        dp_size = distributed.size() // (tp_size * pp_size)
        self.mesh = init_device_mesh(device.type, (pp_size, dp_size, tp_size), mesh_dim_names=("pp", "dp", "tp"))
        self.pipeline, self.data, self.tensor = (ParallelGroup.along(self.mesh, name) for name in ("pp", "dp", "tp"))
        self.context = ParallelGroup(0, 1)
        """The data peers that divide the sequences of one batch. For the weights, they are like any others."""
        self.batches = self.data
        """The data peers that each have another batch."""
        if sizes.cp > 1:
            shape, names = (pp_size, dp_size // sizes.cp, sizes.cp, tp_size), ("pp", "batch", "cp", "tp")
            divided = init_device_mesh(device.type, shape, mesh_dim_names=names)
            self.context, self.batches = ParallelGroup.along(divided, "cp"), ParallelGroup.along(divided, "batch")
        self.experts = ParallelGroup(0, 1)
        """The data peers among which the experts are divided."""
        self.expert_data = self.data
        """Those that hold the same experts as this rank."""
        if ep_size > 1:
            shape, names = (pp_size, dp_size // ep_size, ep_size, tp_size), ("pp", "expert_dp", "ep", "tp")
            divided = init_device_mesh(device.type, shape, mesh_dim_names=names)
            self.experts, self.expert_data = (
                ParallelGroup.along(divided, "ep"),
                ParallelGroup.along(divided, "expert_dp"),
            )
        self.shard_groups = {peers: ShardGroups.single(peers) for peers in (self.data, self.expert_data)}
        """How the ZeRO stages divide what those ranks hold alike."""
        shard_size = sizes.shard or dp_size
        if shard_size < dp_size:
            self.shard_groups[self.data] = ShardGroups.within(device, shard_size, pp_size, tp_size)
        expert_shard_size = shard_size // gcd(shard_size, ep_size)  # So many of a group hold the same experts.
        if ep_size > 1 and expert_shard_size < self.expert_data.size:
            groups = ShardGroups.within(device, expert_shard_size, pp_size, ep_size * tp_size)
            self.shard_groups[self.expert_data] = groups
        self._spans: dict[tuple[int, int], ParallelGroup] = {}
        self._across: dict[tuple[int, ...], ParallelGroup | None] = {tuple(range(pp_size)): self.pipeline}

    def span(self, data: ParallelGroup, cut_by: ParallelGroup) -> ParallelGroup:
        """The ranks that hold the shards, within `data`, of the parts that `cut_by` has. See `form_spans`."""
        return self._spans[self._span_shape(data, cut_by)]

    def form_spans(self) -> None:
        """Create the process groups that `span` gives. All ranks must call it."""
        for data, cut_by in ((self.data, self.tensor), (self.expert_data, self.experts)):
            if cut_by.size > 1 and (key := self._span_shape(data, cut_by)) not in self._spans:
                size, step = key
                ranks = torch.arange(distributed.size(), device="cpu").view(-1, size, step)
                own = ParallelGroup.among(ranks.transpose(1, 2).flatten(0, 1).tolist())
                self._spans[key] = cast(ParallelGroup, own)

    def _span_shape(self, data: ParallelGroup, cut_by: ParallelGroup) -> tuple[int, int]:
        """The number of its ranks, and the distance from one to the next."""
        return self.shard_groups[data].shards.size * cut_by.size, 1 if cut_by is self.tensor else self.tensor.size

    def across(self, pipeline_ranks: tuple[int, ...]) -> ParallelGroup | None:
        """This rank's counterparts at some places of the pipeline. All ranks must ask, in the same order."""
        if pipeline_ranks not in self._across:
            self._across[pipeline_ranks] = ParallelGroup.among(
                self.mesh.mesh[list(pipeline_ranks)].flatten(1).T.tolist()
            )
        return self._across[pipeline_ranks]


def shared_dims(device: torch.device, sizes: Sizes) -> ParallelDims:
    """Process groups last as long as the job, with their threads and sockets. So all Boosters use the same ones."""
    return distributed.once_per_job((ParallelDims, device.type, sizes), lambda: ParallelDims(device, sizes))
