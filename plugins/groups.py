"""Groups of ranks with a common role, such as holding replicas of a parameter."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from booster.checkpoint_io.distributed.job import Ranks
from booster.checkpoint_io.errors import join_truncated
from booster.plugins import distributed


@dataclass(eq=False)
class ParallelGroup:
    rank: int
    size: int
    group: dist.ProcessGroup | None = None
    """For tensors on the device. None stands for all ranks."""
    ranks: Ranks = None
    """The members, by their ranks in the job. None stands for all."""
    mesh: DeviceMesh | None = None

    @classmethod
    def everyone(cls, device: torch.device | None = None) -> "ParallelGroup":
        """With a mesh, if a device is given."""
        return cls(
            distributed.rank(),
            distributed.size(),
            mesh=None if device is None else init_device_mesh(device.type, (distributed.size(),)),
        )

    @classmethod
    def along(cls, mesh: DeviceMesh, name: str) -> "ParallelGroup":
        line = mesh[name]
        return cls(line.get_local_rank(), line.size(), line.get_group(), tuple(line.mesh.tolist()), line)

    @classmethod
    def of_process_group(cls, group: dist.ProcessGroup) -> "ParallelGroup":
        """The same object for the same group."""

        def create() -> ParallelGroup:
            return cls(group.rank(), group.size(), group, tuple(dist.get_process_group_ranks(group)))

        return distributed.once_per_job((cls, group), create)

    @classmethod
    def among(cls, rank_lists: list[list[int]]) -> "ParallelGroup | None":
        """Form groups of ranks, and return the one that this rank is in, if any. All ranks must call it."""
        group = dist.new_subgroups_by_enumeration(rank_lists)[0]
        ranks = next((ranks for ranks in rank_lists if distributed.rank() in ranks), None)
        return None if ranks is None else cls(ranks.index(distributed.rank()), len(ranks), group, tuple(ranks))

    def highest(self, values: list[int]) -> list[int]:
        return values if self.size == 1 else distributed.all_reduce_max(values, self.ranks)

    def total(self, value: int) -> int:
        return sum(self.highest([value * (rank == self.rank) for rank in range(self.size)]))

    def share(self, value: Any, source: int) -> Any:
        """One peer's value."""
        return value if self.size == 1 else distributed.broadcast_object(value, source, self.ranks)

    def broadcast(self, tensors: Iterable[torch.Tensor], device: torch.device, source: int = 0) -> None:
        if self.size > 1:
            distributed.broadcast(tensors, device, source, self.group)


def divisors(number: int) -> str:
    """The sizes of group that would work, for an error's text."""
    return join_truncated(each for each in range(1, number + 1) if number % each == 0)
