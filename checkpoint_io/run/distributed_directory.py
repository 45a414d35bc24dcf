"""A run's folder as all ranks see it together, whether they share it or each host has its own."""

from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.topology import StorageTopology, find_topology
from booster.checkpoint_io.run.directory import RunDirectory, RunListing
from booster.checkpoint_io.run.retention import CheckpointInfo, commit_order
from booster.checkpoint_io.storage.remote import Location


class DistributedRunDirectory:
    """Every rank calls the methods that take a communicator. The leader of each disk does the work."""

    def __init__(self, local: RunDirectory, *, is_mirror: bool = False) -> None:
        self.local, self.root, self._is_mirror = local, local.root, is_mirror
        self.topology = StorageTopology(shared=True, is_leader=False)
        """Found by `open`."""
        self.listing = RunListing([], {})
        """The result of the last scan. A checkpoint is committed if any disk shows it as such."""

    def open(self, comm: Communicator) -> None:
        """Keep other jobs out until the local folder is released, and clean up after killed saves."""
        try:
            with comm.sharing_errors():
                self.topology = find_topology(comm, self.root)
                if self.topology.is_leader:
                    self.local.lock(comm.on_progress)
                self.topology.leader_barrier(comm)
                self._scan_on_leaders(comm)
                if self.topology.is_leader:
                    self.local.remove_incomplete(self.listing.ids, comm.on_progress)
                self.listing = comm.broadcast(self.listing)
        except BaseException:
            self.local.release()
            raise

    def scan(self, comm: Communicator) -> RunListing:
        with comm.sharing_errors():
            self._scan_on_leaders(comm)
            self.listing = comm.broadcast(self.listing)
        return self.listing

    def roll_back(self, comm: Communicator, target: CheckpointInfo) -> None:
        with comm.sharing_errors():
            if self.topology.is_leader:
                self.local.roll_back(target)
            comm.barrier()
        self.scan(comm)

    def _scan_on_leaders(self, comm: Communicator, *, quick: bool = False) -> None:
        # The mirror, and ranks that cannot see all disks, look up any step in the listing.
        recent_only = quick and self.topology.shared and not self._is_mirror
        own = self.local.scan(quick=quick, recent_only=recent_only) if self.topology.is_leader else None
        listings = self.topology.gather_from_leaders(comm, own)
        self.listing = self.topology.broadcast_to_leaders(comm, _merge(listings) if listings else self.listing)

    def begin_step(self, comm: Communicator, step: int) -> None:
        """Mark a step as being written. This also brings the leaders' `listing` up to date."""
        self._scan_on_leaders(comm, quick=True)
        if self.topology.is_leader:
            self.local.begin_step(step, self.listing.ids, comm.on_progress)
        self.topology.leader_barrier(comm)

    def finish_step(self, comm: Communicator, step: int) -> None:
        """Once all ranks have come this far, mark a committed step as complete, and prune."""
        comm.gather(None)
        self.topology.leader_barrier(comm)
        if self.topology.is_leader:
            self.local.finish_step(step, comm.on_progress)
        self._scan_on_leaders(comm, quick=True)
        expired = self.local.retention.expired(self.local.usable(self.listing.checkpoints))
        if self.topology.is_leader:
            self.local.prune([checkpoint.step for checkpoint in expired], comm.on_progress)
        kept = [checkpoint for checkpoint in self.listing.checkpoints if checkpoint not in expired]
        self.listing = self.listing._replace(checkpoints=kept)
        # On a shared disk, a rank that wants to know the steps can look, so the message need not grow with the run.
        self.listing = comm.broadcast(None if self.topology.shared else self.listing) or self.listing

    def last_sequence(self) -> int:
        return max((checkpoint.sequence for checkpoint in self.listing.checkpoints), default=0)

    def newest(self) -> Location | None:
        """The newest usable checkpoint of the last scan."""
        return next((self.local.path(each.step) for each in self.local.usable(self.listing.checkpoints)), None)

    def checkpoints(self) -> list[CheckpointInfo]:
        """One rank alone may call this. What other hosts hold is known only as of the last save or resume."""
        return self.local.usable((self.local.scan() if self.topology.shared else self.listing).checkpoints)


def _merge(listings: list[RunListing]) -> RunListing:
    if len(listings) == 1:
        return listings[0]
    found = (each for listing in listings for each in listing.checkpoints)
    oldest_first = sorted(found, key=lambda each: (commit_order(each), each.rolled_back))
    by_step = {checkpoint.step: checkpoint for checkpoint in oldest_first}
    broken = {step: why for listing in listings for step, why in listing.broken.items() if step not in by_step}
    ids = frozenset(save_id for listing in listings for save_id in listing.ids)
    return RunListing(sorted(by_step.values(), key=commit_order, reverse=True), broken, ids)
