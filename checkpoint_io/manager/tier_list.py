"""A run's tiers together: what the manager does to all of them in turn."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import join_truncated
from booster.checkpoint_io.manager.tiers import Tier
from booster.checkpoint_io.run.retention import CheckpointInfo, comes_after


class TierList:
    def __init__(self, tiers: Sequence[Tier]) -> None:
        """The first is the run's own folder."""
        self._tiers = tiers
        self.directories = [tier.directory for tier in tiers if tier.directory is not None]
        """Those of the durable tiers."""

    def __iter__(self) -> Iterator[Tier]:
        return iter(self._tiers)

    def open(self, comm: Communicator, channel: str) -> None:
        for tier in self._tiers:
            tier.open(comm, channel)

    def release(self, *, ended_well: bool = False) -> None:
        with ExitStack() as steps:  # If one is interrupted, the others still run.
            for tier in self._tiers:
                steps.callback(tier.release, ended_well=ended_well)

    def scan(self, comm: Communicator) -> None:
        for tier in self._tiers:
            tier.scan(comm)

    def managed_steps(self) -> list[int]:
        """The steps that a manager has put in any tier, as of the last scan."""
        return sorted({each.step for tier in self._tiers for each in tier.listing.checkpoints if each.sequence})

    def roll_back(self, comm: Communicator, target: CheckpointInfo) -> None:
        listed = [each for directory in self.directories for each in directory.listing.checkpoints]
        later = {each.step for each in listed if comes_after(each, target) and not each.rolled_back}
        for tier in reversed(self._tiers):  # The run's own folder has the newest checkpoint, so it goes last.
            tier.roll_back(comm, target)
        if later and comm.is_coordinator:
            logger.info("Rolled back to step %d, leaving behind %s", target.step, join_truncated(sorted(later)))

    def join(self) -> None:
        """Block until the tiers' own background work has ended, and keep its errors for `wait`."""
        for tier in self._tiers:
            with tier.progress_bar():
                tier.join()

    def wait(self) -> None:
        for tier in self._tiers:
            tier.wait()
