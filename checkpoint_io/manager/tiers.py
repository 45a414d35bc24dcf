"""The places in which a manager keeps a run's state. It treats them all alike, as a list of `Tier`s."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.group import CheckpointGroup
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointMissingError
from booster.checkpoint_io.memory.saving import MemorySave
from booster.checkpoint_io.run.directory import RunDirectory, RunListing
from booster.checkpoint_io.run.distributed_directory import DistributedRunDirectory
from booster.checkpoint_io.run.managed_step import ManagedStep
from booster.checkpoint_io.run.mirror import Mirror
from booster.checkpoint_io.run.retention import CheckpointInfo, comes_after
from booster.checkpoint_io.storage.remote import Location

Load = Callable[[Location, Location], object]
"""Loads the checkpoint at the first path, or raises before it has changed anything. Callbacks get the second."""


@dataclass
class PendingSave:
    """A save that is about to begin."""

    managed: ManagedStep
    to_disk: bool = True
    """False if the state goes only to memory."""
    is_trial: bool = False
    """Whether it only finds out if memory has room for the state."""
    seconds_since_save: float = 0.0
    """For a state that goes only to memory, since the last save to the disk."""
    memory: MemorySave | None = None


class UnfinishedSave(NamedTuple):
    """A save to the disk that a failure has cut short. A run that went on from a later state would never repeat it."""

    step: int
    source: CheckpointInfo | None
    """Its state, if the tier still has that."""
    save_id: str
    metrics: Mapping[str, float]
    force_mirror: bool


class Tier(ABC):
    """Every rank calls the methods that take a communicator. A tier may rely on those before it in the list."""

    name: str
    directory: DistributedRunDirectory | None = None
    """Its folder of checkpoints, if it is durable."""

    @abstractmethod
    def open(self, comm: Communicator, channel: str) -> None:
        """Keep other jobs out until `release`, and scan. Any traffic of its own goes on channels below this name."""

    @abstractmethod
    def release(self, *, ended_well: bool) -> None:
        """It may be called at any time, and more than once."""

    @property
    @abstractmethod
    def listing(self) -> RunListing:
        """What it held at the last scan."""

    @abstractmethod
    def scan(self, comm: Communicator) -> None: ...

    @abstractmethod
    def describe(self, step: int) -> str:
        """Where a step lies, for messages."""

    @abstractmethod
    def load(self, checkpoint: CheckpointInfo, load: Load) -> None: ...

    @abstractmethod
    def roll_back(self, comm: Communicator, target: CheckpointInfo) -> None:
        """See to it that no later `resume()` chooses a state that came after this one."""

    def unfinished_save(self) -> UnfinishedSave | None:
        """As of the last scan."""
        return None

    def last_save_of(self, checkpoint: CheckpointInfo) -> tuple[CheckpointInfo | None, float]:
        """The durable checkpoint of one of its states, if there is one, and the state's seconds since the last."""
        return checkpoint, 0.0

    def after_resume(self, comm: Communicator, checkpoint: CheckpointInfo | None) -> None:  # noqa: B027
        """The run goes on from this checkpoint, of whichever tier, or else from its start."""

    def join_save(self, save: PendingSave) -> None:  # noqa: B027
        """Add this tier's part to a save."""

    def before_stop(self, step: int) -> None:  # noqa: B027
        """The job is stopping, and has saved this step. Every rank calls it."""

    def join(self) -> None:  # noqa: B027
        """Block until its own background work has ended."""

    def wait(self) -> None:
        """Like `join`, but raise that work's error, once."""
        self.join()

    def progress_bar(self) -> AbstractContextManager[None]:
        """For a caller that blocks training while it waits."""
        return nullcontext()


class DiskTier(Tier):
    """The run's own folder, which every save writes."""

    name = "disk"
    directory: DistributedRunDirectory

    def __init__(self, local: RunDirectory, *, is_mirror: bool = False) -> None:
        self.directory = DistributedRunDirectory(local, is_mirror=is_mirror)

    def open(self, comm: Communicator, channel: str) -> None:
        self.directory.open(comm)

    def release(self, *, ended_well: bool) -> None:
        self.directory.local.release()

    @property
    def listing(self) -> RunListing:
        return self.directory.listing

    def scan(self, comm: Communicator) -> None:
        self.directory.scan(comm)

    def describe(self, step: int) -> str:
        return str(self.directory.local.path(step))

    def load(self, checkpoint: CheckpointInfo, load: Load) -> None:
        path = self.directory.local.path(checkpoint.step)
        try:
            load(path, path)
        except (CheckpointDamagedError, CheckpointMissingError):
            self.directory.local.damaged.append(checkpoint)
            raise

    def roll_back(self, comm: Communicator, target: CheckpointInfo) -> None:
        if any(each.rolled_back or comes_after(each, target) for each in self.listing.checkpoints):
            self.directory.roll_back(comm, target)


class MirrorTier(DiskTier):
    """Durable storage, to which some of the disk's checkpoints are copied in the background."""

    name = "mirror"

    def __init__(self, local: RunDirectory, source: DiskTier, session: Session, every: int, *, reuse: bool) -> None:
        super().__init__(local, is_mirror=True)
        self._source, self._session, self._every, self._reuse = source, session, every, reuse
        self._mirror: Mirror | None = None
        self._has_saved = False

    def open(self, comm: Communicator, channel: str) -> None:
        group = CheckpointGroup(f"{channel}/mirror", self._session.ranks)
        self._mirror = Mirror(self._source.directory, self.directory, group, self._every, reuse=self._reuse)
        self._mirror.open(self._session.timeout)

    def join_save(self, save: PendingSave) -> None:
        if save.to_disk and self._mirror is not None:
            if self._mirror.step == save.managed.step:  # The save would replace the files that are being copied.
                self.join()
            save.managed.mirror, self._has_saved = self._mirror, True

    def before_stop(self, step: int) -> None:
        if self._mirror is not None and self._has_saved:  # The hosts, and their disks, may be about to go away.
            self._mirror.maybe_copy(self._session.connect("stopping"), step, force=True)

    def join(self) -> None:
        if self._mirror is not None:
            self._mirror.join()

    def wait(self) -> None:
        if self._mirror is not None:
            self._mirror.wait()

    def progress_bar(self) -> AbstractContextManager[None]:
        return nullcontext() if self._mirror is None else self._mirror.progress_bar()
