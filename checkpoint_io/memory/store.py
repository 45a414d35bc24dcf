"""A rank's part in keeping a run's newest state in memory."""

import os
import warnings
from pathlib import Path

from booster.checkpoint_io.core.background import BackgroundRunner
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.group import CheckpointGroup
from booster.checkpoint_io.distributed.topology import PathIdentity, leaders_by_file_id
from booster.checkpoint_io.memory.host_folder import HostFolder, shared_memory
from booster.checkpoint_io.memory.hosts import Hosts
from booster.checkpoint_io.memory.layout import MemoryLayout
from booster.checkpoint_io.memory.pool import SlotPool
from booster.checkpoint_io.memory.replication import replicate
from booster.checkpoint_io.memory.share import Share
from booster.checkpoint_io.memory.slot import Slot
from booster.checkpoint_io.planning.global_plan import GlobalPlan
from booster.checkpoint_io.save.plan_exchange import PlanCache
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.save.staging import Stager

_MAX_THREADS = 8


class MemoryStore:
    """It has a channel, plans and stagers of its own, because it goes on while a save is being written to the disk."""

    def __init__(self, comm: Communicator, folder: HostFolder, group: CheckpointGroup, replicas: int) -> None:
        """Every rank calls it within `comm.sharing_errors`, and an agreement must follow."""
        self.folder, self.group, self._timeout = folder, group, comm.timeout
        identities = comm.gather(PathIdentity.of(shared_memory(), comm.rank))
        self.hosts = hosts = Hosts(comm.broadcast(leaders_by_file_id(identities)), replicas)
        if hosts.replicas < replicas and comm.is_coordinator:
            outcome = f"keeps only {hosts.replicas}" if hosts.replicas else "has no effect"
            warnings.warn(
                f"memory_replicas={replicas} {outcome}, as it needs {replicas + 1} hosts and the job has "
                f"{len(hosts.ranks)}.",
                stacklevel=1,
            )
        if hosts.host_of(comm.rank) == comm.rank:
            folder.claim()
        comm.barrier()
        neighbours = hosts.beside(comm.rank)
        shares = 1 + len(hosts.kept_by(comm.rank))
        self.pool = SlotPool(folder.path, neighbours.index(comm.rank), len(neighbours), shares)
        # The copy waits for no disk, so threads that have no core of their own would only spoil each other's cache.
        self.threads = max(1, min(_MAX_THREADS, len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // len(neighbours)))
        self.plans: PlanCache = {}
        self.stager, self.eager_stager = Stager(), Stager()
        self._layout: MemoryLayout | None = None
        self._unreplicated: set[str] = set()
        """The id of the newest state, until its replicas exist."""
        self._replicating = BackgroundRunner("booster-replicas")

    @property
    def path(self) -> Path:
        return self.folder.path

    def connect(self, call: str, label: str | None = None) -> Communicator:
        comm = Communicator(self.group, label or call, self._timeout)
        comm.connect(call)
        return comm

    def check_room(self, state_bytes: int, *, is_lower_bound: bool = False) -> None:
        """`state_bytes` is what one state takes on this host."""
        capacity = self.folder.capacity()
        if capacity < 2 * state_bytes:
            raise self.folder.shortage(2 * state_bytes, self.hosts.replicas, is_lower_bound=is_lower_bound)
        # A third copy must leave as much again for the rest of the job, such as its loaders.
        self.pool.has_room_for_spare = capacity >= 4 * state_bytes

    def layout_for(self, disk_plan: GlobalPlan, request: SaveRequest) -> MemoryLayout:
        if self._layout is None or not self._layout.serves(disk_plan, request):
            layout = MemoryLayout(disk_plan, request, self.group.rank, self.group.size)
            self.check_room(sum(layout.bytes_by_rank[rank] for rank in self.hosts.shares_on_host(self.group.rank)))
            self._layout = layout
        return self._layout

    def complete(self, slot: Slot, share: Share) -> None:
        """All ranks have published their shares. The state before is kept until this one's replicas exist too."""

        def replicate_and_keep() -> None:
            replicate(self.connect("sending memory_replicas"), self.hosts, self.pool, slot, share)
            self.pool.kept, self._unreplicated = {share.save_id}, set()

        if self.hosts.replicas:
            self.pool.kept = self.pool.kept - self._unreplicated | {share.save_id}
            self._unreplicated = {share.save_id}
            self._replicating.start(replicate_and_keep)
        else:
            self.pool.kept = {share.save_id}

    def unmap(self) -> None:
        """A removed file keeps its memory for as long as it is mapped, and the script may go on for long."""
        self.pool.unmap()
        self.stager.release()
        self.eager_stager.release()

    def join(self) -> None:
        self._replicating.join()

    def wait(self) -> None:
        """Block until the replicas are sent, and raise any error once."""
        self._replicating.wait()
