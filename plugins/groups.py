"""Groups of ranks with a common role, such as holding replicas of a parameter."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from booster.plugins import distributed


@dataclass(eq=False)
class ParallelGroup:
    rank: int
    size: int
    group: dist.ProcessGroup | None = None
    """For tensors on the device. None stands for all ranks."""
    host: dist.ProcessGroup | None = None
    """For control messages."""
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
        """All ranks must call it."""
        line, host = mesh[name], None
        if line.size() > 1:
            lines = mesh.mesh.movedim((mesh.mesh_dim_names or ()).index(name), -1).reshape(-1, line.size())
            host = dist.new_subgroups_by_enumeration(lines.tolist(), backend="gloo")[0]
        return cls(line.get_local_rank(), line.size(), line.get_group(), host, line)

    @classmethod
    def among(cls, rank_lists: list[list[int]]) -> "ParallelGroup | None":
        """Form groups of ranks, and return the one that this rank is in, if any. All ranks must call it."""
        group, host = (dist.new_subgroups_by_enumeration(rank_lists, backend=backend)[0] for backend in (None, "gloo"))
        ranks = next((ranks for ranks in rank_lists if distributed.rank() in ranks), None)
        return None if ranks is None else cls(ranks.index(distributed.rank()), len(ranks), group, host)

    def highest(self, values: list[int]) -> list[int]:
        return values if self.size == 1 else distributed.all_reduce_max(values, group=self.host)

    def total(self, value: int) -> int:
        return sum(self.highest([value * (rank == self.rank) for rank in range(self.size)]))

    def share(self, value: Any, source: int) -> Any:
        """One peer's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.host or distributed.host_group(), group_src=source)
        return box[0]

    def broadcast(self, tensors: Iterable[torch.Tensor], device: torch.device, source: int = 0) -> None:
        if self.size > 1:
            distributed.broadcast(tensors, device, source, self.group)
