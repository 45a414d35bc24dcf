"""The memory tier as the manager sees it: which states belong to the run, and when they are given up."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch.nn.parameter import is_lazy

from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.group import CheckpointGroup
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointMissingError, name_ranks
from booster.checkpoint_io.handlers.flatten import FlatState
from booster.checkpoint_io.layouts.wrappers import parts_of
from booster.checkpoint_io.manager.tiers import DiskTier, Load, PendingSave, Tier
from booster.checkpoint_io.memory import reading
from booster.checkpoint_io.memory.host_folder import HostFolder
from booster.checkpoint_io.memory.marker import Marker, read_markers, replace_markers
from booster.checkpoint_io.memory.saving import MemorySave
from booster.checkpoint_io.memory.share import History
from booster.checkpoint_io.memory.store import MemoryStore
from booster.checkpoint_io.run.directory import RunListing
from booster.checkpoint_io.run.retention import CheckpointInfo, commit_order
from booster.checkpoint_io.storage import fs

_NO_CHECKPOINT = CheckpointInfo(-1, 0, {})


class MemoryTier(Tier):
    name = "memory"

    def __init__(self, durable: Sequence[DiskTier], session: Session, state: Mapping[str, Any], replicas: int) -> None:
        """`durable` begins with the run's own folder."""
        self._durable, self._disk = durable, durable[0].directory
        self._session, self._state, self._replicas = session, state, replicas
        self._folder: HostFolder | None = None
        self._opened: MemoryStore | None = None
        self._listing = RunListing([], {})
        self._states: dict[str, reading.State] = {}
        """On the coordinator, those of the listing."""
        self._problem: str | None = None
        """Why the newest state that was found cannot be resumed, if no other can."""
        self._last_save: MemorySave | None = None
        self._last_disk_save: MemorySave | None = None
        self._outlives_stop = False
        self._saves, self._pid = 0, os.getpid()

    @property
    def _store(self) -> MemoryStore:
        if self._opened is None:
            raise RuntimeError("The manager is not open.")
        return self._opened

    def open(self, comm: Communicator, channel: str) -> None:
        with comm.sharing_errors():
            by_rank = comm.gather(read_markers(self._disk.root) if self._disk.topology.is_leader else [])
            self._set_marker(comm.broadcast(Marker.following([each for found in by_rank for each in found])))
            self._folder = HostFolder(self._disk.root, self._marker.run_id)
            group = CheckpointGroup(f"{channel}/memory", self._session.ranks)
            self._opened = store = MemoryStore(comm, self._folder, group, self._replicas)
            share = _weight_bytes(self._state) // comm.size
            store.check_room(share * len(store.hosts.shares_on_host(comm.rank)), is_lower_bound=True)
            comm.barrier()
        self.scan(comm)
        store.pool.kept = {each.save_id for each in self._listing.checkpoints[:1]}

    def _set_marker(self, marker: Marker) -> None:
        self._marker = marker
        if self._disk.topology.is_leader and self._disk.local.is_writable:
            replace_markers(self._disk.root, marker)

    def release(self, *, ended_well: bool) -> None:
        folder, self._folder = self._folder, None
        self._opened = self._last_save = self._last_disk_save = None
        if folder is None or os.getpid() != self._pid:  # A forked child leaves it to its parent.
            return
        ended_well = ended_well and not self._outlives_stop
        folder.release(remove=ended_well or folder.is_empty())
        if ended_well and self._disk.topology.is_leader and self._disk.local.is_writable:
            with suppress(*fs.FAILURES):
                replace_markers(self._disk.root, None)

    @property
    def listing(self) -> RunListing:
        return self._listing

    def scan(self, comm: Communicator) -> None:
        with comm.sharing_errors():
            found = reading.find_states(comm, self._store.hosts, self._store.path)
            self._listing, self._problem = comm.broadcast(self._list(found))

    def _list(self, found: list[reading.State]) -> tuple[RunListing, str | None]:
        """A state that belongs to the run is at least as new as all of its durable checkpoints."""
        usable = [
            (state.history, state)
            for state in found
            if state.history is not None and not state.missing_ranks and self._belongs(state.history)
        ]
        usable.sort(key=lambda each: (each[0].attempt, each[0].number))
        self._states = {state.save_id: state for _, state in usable}
        first = 1 + max(tier.directory.last_sequence() for tier in self._durable)
        checkpoints = [
            CheckpointInfo(history.step, sequence, {}, state.save_id, state.is_finite)
            for sequence, (history, state) in enumerate(usable, first)
        ]
        return RunListing(checkpoints[::-1], {}), None if usable else self._why_none_is_usable(found)

    def _why_none_is_usable(self, found: list[reading.State]) -> str | None:
        """States that a later checkpoint has outdated, or that are of another run, are no loss to speak of."""
        for state in sorted(found, key=lambda each: len(each.missing_ranks)):
            history = state.history
            if history is None or self._belongs(history):
                return (
                    f"lacks the share of {name_ranks(state.missing_ranks)}. A host was lost without a replica "
                    "(memory_replicas), or the job died in its first save to memory"
                )
            if self._is_of_this_run(history) and self._has_lost_its_base(history):
                return f"is of step {history.step}, and follows step {history.base_step}, which has been removed"
        return None

    def _newest_durable(self) -> CheckpointInfo:
        listed = [each for tier in self._durable for each in tier.listing.checkpoints if not each.rolled_back]
        return max(listed, key=commit_order, default=_NO_CHECKPOINT)

    def _is_of_this_run(self, history: History) -> bool:
        return self._marker.first_attempt <= history.attempt <= self._marker.attempt

    def _has_lost_its_base(self, history: History) -> bool:
        return self._newest_durable().sequence < history.base_sequence

    def _belongs(self, history: History) -> bool:
        """It does not if a job without this memory has saved since, or if the user has removed what it follows."""
        if not self._is_of_this_run(history):
            return False
        is_accident = history.own_disks or history.base_step in self._disk.listing.broken
        return self._newest_durable().save_id in history.follows or (is_accident and self._has_lost_its_base(history))

    def _history(self, step: int, number: int) -> History:
        """Only the coordinator's counts. A save may commit meanwhile, so the one in flight is looked at first."""
        in_flight = [save.save_id for save in [self._last_disk_save] if save is not None and save.save_id]
        base = self._newest_durable()
        follows, own_disks = [base.save_id, *in_flight], not self._disk.topology.shared
        return History(step, self._marker.attempt, number, follows, base.step, base.sequence, own_disks)

    def describe(self, step: int) -> str:
        return f"memory:{self._disk.local.path(step)}"

    def load(self, checkpoint: CheckpointInfo, load: Load) -> None:
        """Each rank first reads the nearest copy of each share. If one is damaged, all try each copy in turn."""
        store, step = self._store, checkpoint.step
        comm = store.connect(f"loading step {step} from memory")
        with comm.sharing_errors():
            state = comm.scatter([self._states[checkpoint.save_id]] * comm.size if comm.is_coordinator else ())
        attempts = state.with_each_copy()
        for attempt in attempts:
            try:
                with reading.opened(comm, store.hosts, store.path, attempt, self.describe(step)) as path:
                    load(path, self._disk.local.path(step))
                return
            except (CheckpointDamagedError, CheckpointMissingError) as error:
                if attempt is attempts[-1]:
                    raise
                if comm.is_coordinator:
                    logger.info("Trying other replicas: %s", error)

    def roll_back(self, comm: Communicator, target: CheckpointInfo) -> None:
        """The marker also rules out the states on hosts that are absent now."""
        if any(each.save_id == target.save_id for each in self._listing.checkpoints):
            return
        with comm.sharing_errors():
            marker = Marker.following([self._marker])
            self._set_marker(comm.broadcast(marker._replace(first_attempt=marker.attempt)))
            comm.barrier()

    def after_resume(self, comm: Communicator, checkpoint: CheckpointInfo | None) -> None:
        if self._problem is not None:
            outcome = "starts over" if checkpoint is None else f"goes on from step {checkpoint.step}"
            warnings.warn(f"The state in memory {self._problem}. So the run {outcome}.", stacklevel=3)
        with comm.sharing_errors():
            self._store.pool.keep_only(None if checkpoint is None else checkpoint.save_id)
            comm.barrier()

    def join_save(self, save: PendingSave) -> None:
        self.wait()
        self._saves += 1
        history = partial(self._history, save.managed.step, self._saves)
        salt = f"{self._marker.run_id} {self._marker.attempt}"
        save.memory = self._last_save = MemorySave(
            self._store, salt, history, to_disk=save.to_disk, is_trial=save.is_trial
        )
        if save.to_disk:
            self._last_disk_save = self._last_save

    def before_stop(self, step: int) -> None:
        """If a host is leaving with its disk, and there is no mirror, the replicas are the only copy of its share."""
        has_own_disks = not self._disk.topology.shared
        self._outlives_stop = has_own_disks and len(self._durable) == 1 and self._store.hosts.replicas > 0

    def join(self) -> None:
        PROCESS.memory_saves.join()
        if self._last_save is not None:
            self._last_save.join()
        if self._opened is not None:
            self._opened.join()

    def wait(self) -> None:
        self.join()
        PROCESS.memory_saves.wait()
        if self._opened is not None:
            self._opened.wait()


def _weight_bytes(state: Mapping[str, Any]) -> int:
    """The weights are all that is known before the first step, as most optimizers create their state in it."""
    modules = [module for value in FlatState(state).objects().values() for module in parts_of(value)]
    weights = {id(each): each for module in modules for each in module.parameters() if not is_lazy(each)}
    return sum(weight.numel() * weight.element_size() for weight in weights.values())
