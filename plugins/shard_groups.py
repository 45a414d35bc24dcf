"""Hybrid sharding (HSDP): the ranks shard within groups of `shard_size`, and the groups are replicas of each other."""

from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from booster.plugins import distributed
from booster.plugins.groups import ParallelGroup, divisors


class ShardGroups(NamedTuple):
    shards: ParallelGroup
    """The ranks that together hold one copy."""
    mesh: DeviceMesh | None
    """What FSDP is given. It has a first dimension for the replicas if there are any."""

    @classmethod
    def single(cls, peers: ParallelGroup) -> "ShardGroups":
        return cls(peers, peers.mesh)

    @classmethod
    def within(cls, device: torch.device, shard_size: int, outer: int = 1, inner: int = 1) -> "ShardGroups":
        """Divide the middle dimension of a job of `outer` by data peers by `inner` ranks. All ranks must call it.

        Neighbouring ranks shard, since they exchange the most and are usually on one host.
        """

        def create() -> ShardGroups:
            shape = outer, distributed.size() // (outer * shard_size * inner), shard_size, inner
            mesh = init_device_mesh(device.type, shape, mesh_dim_names=("outer", "replica", "shard", "inner"))
            return cls(ParallelGroup.along(mesh, "shard"), mesh["replica", "shard"])

        return distributed.once_per_job((cls, device.type, shard_size, outer, inner), create)


def check_shard_size(shard_size: int | None, ranks: int) -> None:
    if shard_size is not None and ranks % shard_size:
        raise ValueError(
            f"shard_size={shard_size} does not divide the {ranks} ranks that could shard a parameter in this job. Use "
            f"a shard_size of {divisors(ranks)}, or leave it out to shard over all of them."
        )
