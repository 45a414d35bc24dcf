"""The one rank of each replica whose values count."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from booster.plugins import distributed
from booster.plugins.base import Plugin


@dataclass(frozen=True)
class Reporters:
    """Under tensor and pipeline parallelism, several ranks share a batch, and only the last stage has the outputs."""

    ranks: list[int]
    """For each replica, the lowest rank of its last stage."""
    replica: int | None
    """The replica that this rank reports for, if any."""
    device: torch.device

    @classmethod
    def agree(cls, plugin: Plugin, device: torch.device) -> "Reporters":
        """All ranks must call it."""
        stages = plugin.stage_manager
        in_last_stage = stages is None or stages.is_last_stage(ignore_chunk=True)
        lowest: dict[int, int] = {}
        for rank, replica in enumerate(distributed.all_gather_object(plugin.dp_rank if in_last_stage else None)):
            if replica is not None:
                lowest.setdefault(replica, rank)
        ranks = [lowest[replica] for replica in sorted(lowest)]
        return cls(ranks, ranks.index(distributed.rank()) if distributed.rank() in ranks else None, device)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, on the host. The ranks that do not report pass zeros."""
        if distributed.size() > 1:
            tensor = tensor.to(self.device)
            dist.all_reduce(tensor)
        return tensor.cpu()

    def all_gather(self, payload: bytearray) -> list[bytes]:
        """Each replica's payload, on every rank.

        Each reporter fills its own range of a buffer of zeros, which is then summed. An all-gather would pad every
        rank's payload to the longest, also those of the many ranks that have nothing to send.
        """
        sizes = torch.zeros(len(self.ranks), dtype=torch.int64, device="cpu")
        if self.replica is not None:
            sizes[self.replica] = len(payload)
        lengths = self.sum(sizes).tolist()
        buffer = torch.zeros(sum(lengths), dtype=torch.uint8, device=self.device)
        if self.replica is not None:
            buffer.split(lengths)[self.replica].copy_(torch.frombuffer(payload, dtype=torch.uint8))
        return [part.numpy().tobytes() for part in self.sum(buffer).split(lengths)]
