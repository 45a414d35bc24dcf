"""The ranks of a job as a mesh of pipeline, data and tensor, and this rank's peers along each dimension."""

from typing import NamedTuple

import torch
from torch.distributed.device_mesh import init_device_mesh

from booster.checkpoint_io.errors import join_truncated
from booster.plugins import distributed
from booster.plugins.groups import ParallelGroup


def divisors(number: int) -> str:
    return join_truncated(each for each in range(1, number + 1) if number % each == 0)


def check_sizes(tp_size: int, pp_size: int, ep_size: int) -> None:
    ranks = distributed.size()
    if ranks % (tp_size * pp_size):
        raise ValueError(
            f"tp_size={tp_size} times pp_size={pp_size} does not divide the {ranks} ranks of this job. Start a "
            f"multiple of {tp_size * pp_size} ranks, or make the product one of {divisors(ranks)}."
        )
    if (dp_size := ranks // (tp_size * pp_size)) % ep_size:
        raise ValueError(
            f"ep_size={ep_size} does not divide the {dp_size} data-parallel ranks of this job. Start a multiple of "
            f"{tp_size * pp_size * ep_size} ranks, or use an ep_size of {divisors(dp_size)}."
        )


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

    def __init__(self, device: torch.device, tp_size: int, pp_size: int, ep_size: int) -> None:
        dp_size = distributed.size() // (tp_size * pp_size)
        self.mesh = init_device_mesh(device.type, (pp_size, dp_size, tp_size), mesh_dim_names=("pp", "dp", "tp"))
        self.pipeline, self.data, self.tensor = (ParallelGroup.along(self.mesh, name) for name in ("pp", "dp", "tp"))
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
        self._across: dict[tuple[int, ...], ParallelGroup | None] = {tuple(range(pp_size)): self.pipeline}

    def across(self, pipeline_ranks: tuple[int, ...]) -> ParallelGroup | None:
        """This rank's counterparts at some places of the pipeline. All ranks must ask, in the same order."""
        if pipeline_ranks not in self._across:
            self._across[pipeline_ranks] = ParallelGroup.among(
                self.mesh.mesh[list(pipeline_ranks)].flatten(1).T.tolist()
            )
        return self._across[pipeline_ranks]


def shared_dims(device: torch.device, tp_size: int, pp_size: int, ep_size: int) -> ParallelDims:
    """Process groups last as long as the job, with their threads and sockets. So all Boosters use the same ones."""
    key = (ParallelDims, device.type, tp_size, pp_size, ep_size)
    return distributed.once_per_job(key, lambda: ParallelDims(device, tp_size, pp_size, ep_size))
