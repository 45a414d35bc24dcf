"""Sending each rank's share to the ranks on other hosts that keep its replicas."""

from collections.abc import Iterator
from functools import partial

import torch

from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.memory.hosts import Hosts
from booster.checkpoint_io.memory.pool import SlotPool
from booster.checkpoint_io.memory.share import Share
from booster.checkpoint_io.memory.slot import Slot
from booster.checkpoint_io.storage.io_workers import IOWorker, Job, run_jobs

_MESSAGE_BYTES = 64 << 20
_TAG = 0
"""One thread sends and one receives, so the messages between two ranks arrive in order."""


def replicate(comm: Communicator, hosts: Hosts, pool: SlotPool, own: Slot, share: Share) -> None:
    """Every rank calls it. The bytes go straight from one mapped file to the other."""
    keepers, sources = hosts.keepers(comm.rank), hosts.kept_by(comm.rank)
    record = torch.frombuffer(bytearray(share._replace(is_replica=True).serialise()), dtype=torch.uint8)
    shares: list[Share] = []

    def send(messages: list[torch.Tensor], rank: int, worker: IOWorker) -> None:
        for message in messages:
            comm.send(message, rank, _TAG)

    def receive(message: torch.Tensor, rank: int, worker: IOWorker) -> None:
        comm.receive(message, rank, _TAG)

    def receive_record(rank: int, worker: IOWorker) -> None:
        comm.receive(length := _number(0), rank, _TAG)
        comm.receive(data := torch.empty(int(length), dtype=torch.uint8, device="cpu"), rank, _TAG)
        shares.append(Share.parse(data.numpy().tobytes(), f"The record from rank {rank}"))

    def exchange(sends: list[Job], receives: list[Job]) -> None:
        # All ranks take the nearest host first, so each message that is due has both of its ends at work on it.
        run_jobs([sends, receives], (), comm.on_progress, 1, comm.disconnect)

    with comm.sharing_errors():
        comm.link([*keepers, *sources])
        exchange(
            [partial(send, [_number(len(record)), record], rank) for rank in keepers],
            [partial(receive_record, rank) for rank in sources],
        )
        slots = pool.take(comm, [[info.size for info in each.files.values()] for each in shares])
        comm.barrier()  # No rank may send to one that has found no room.
        exchange(
            [partial(send, [part], rank) for rank in keepers for part in _parts(own)],
            [partial(receive, part, rank) for rank, slot in zip(sources, slots, strict=True) for part in _parts(slot)],
        )
        for slot, each in zip(slots, shares, strict=True):
            slot.publish(each)
        comm.barrier()


def _number(value: int) -> torch.Tensor:
    return torch.tensor([value], dtype=torch.int64, device="cpu")


def _parts(slot: Slot) -> Iterator[torch.Tensor]:
    for file in slot.files:
        yield from file.tensor.split(_MESSAGE_BYTES)
