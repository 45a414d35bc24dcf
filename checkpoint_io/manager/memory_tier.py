"""The memory tier as the manager sees it: what it lists, what it adds to a save, and when it is freed."""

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
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointMissingError
from booster.checkpoint_io.formats.json_codec import decode, encode
from booster.checkpoint_io.handlers.flatten import FlatState
from booster.checkpoint_io.layouts.wrappers import parts_of
from booster.checkpoint_io.manager.tiers import DiskTier, Load, PendingSave, Tier, UnfinishedSave
from booster.checkpoint_io.memory import reading
from booster.checkpoint_io.memory.host_folder import HostFolder
from booster.checkpoint_io.memory.lineage import Lineage, id_of_retry
from booster.checkpoint_io.memory.marker import Marker, read_markers, replace_markers
from booster.checkpoint_io.memory.saving import MemorySave
from booster.checkpoint_io.memory.share import DiskSave, History
from booster.checkpoint_io.memory.store import MemoryStore
from booster.checkpoint_io.run.directory import RunListing
from booster.checkpoint_io.run.retention import CheckpointInfo
from booster.checkpoint_io.storage import fs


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
        self._histories: dict[str, History] = {}
        self._problem: str | None = None
        """Why the newest state that was found cannot be resumed, if no other can."""
        self._last_save: MemorySave | None = None
        self._last_disk_save: PendingSave | None = None
        self._unsaved_step: int | None = None
        """On the coordinator, a step that was resumed from memory alone, until the run does anything with it."""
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
        if ended_well and self._opened is not None:
            self._opened.unmap()
        folder, self._folder = self._folder, None
        self._opened = self._last_save = self._last_disk_save = None
        if folder is None or os.getpid() != self._pid:  # A forked child leaves it to its parent.
            return
        ended_well = ended_well and not self._outlives_stop
        if ended_well and self._unsaved_step is not None:
            logger.warning(
                "The run resumed step %d from memory, and ends without having saved or trained since, so that state is "
                "given up. To keep a run's last step whenever it fails, call save() after the loop.",
                self._unsaved_step,
            )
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
            self._listing, self._histories, self._problem = comm.broadcast(self._list(found))

    def _list(self, found: list[reading.State]) -> tuple[RunListing, dict[str, History], str | None]:
        """A state that belongs to the run is at least as new as all of its durable checkpoints."""
        usable = self._lineage.usable(found)
        self._states = {state.save_id: state for _, state in usable}
        first = 1 + max(tier.directory.last_sequence() for tier in self._durable)
        checkpoints = [
            CheckpointInfo(history.step, sequence, {}, state.save_id, state.is_finite)
            for sequence, (history, state) in enumerate(usable, first)
        ]
        histories = {state.save_id: history for history, state in usable}
        return RunListing(checkpoints[::-1], {}), histories, None if usable else self._lineage.explain(found)

    @property
    def _lineage(self) -> Lineage:
        listed = [each for tier in self._durable for each in tier.listing.checkpoints]
        return Lineage(self._marker, listed, self._disk.listing.broken)

    def unfinished_save(self) -> UnfinishedSave | None:
        if not self._listing.checkpoints:
            return None
        save = self._histories[self._listing.checkpoints[0].save_id].in_flight
        if save is None or self._lineage.checkpoint_of(save.save_id) is not None:
            return None
        source = next((each for each in self._listing.checkpoints if each.save_id == save.save_id), None)
        return UnfinishedSave(save.step, source, id_of_retry(save.save_id), decode(save.metrics), save.force_mirror)

    def last_save_of(self, checkpoint: CheckpointInfo) -> tuple[CheckpointInfo | None, float]:
        return self._lineage.checkpoint_of(checkpoint.save_id), self._histories[checkpoint.save_id].seconds_since_save

    def _history(self, save: PendingSave, number: int) -> History:
        """Only the coordinator's counts. A save may commit meanwhile, so the one in flight is looked at first."""
        last, in_flight = self._last_disk_save, None
        if last is not None and last.memory is not None and last.memory.save_id:
            managed = last.managed
            metrics = encode(managed.metrics, "metrics")
            in_flight = DiskSave(last.memory.save_id, managed.step, metrics, managed.force_mirror)
        base = self._lineage.newest
        return History(
            save.managed.step,
            self._marker.attempt,
            number,
            base.save_id,
            base.step,
            base.sequence,
            own_disks=not self._disk.topology.shared,
            seconds_since_save=save.seconds_since_save,
            in_flight=None if in_flight is None or in_flight.save_id == base.save_id else in_flight,
        )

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
        is_unsaved = checkpoint is not None and self._lineage.checkpoint_of(checkpoint.save_id) is None
        self._unsaved_step = checkpoint.step if checkpoint and is_unsaved and comm.is_coordinator else None
        self._last_disk_save = None
        with comm.sharing_errors():
            self._store.pool.keep_only(None if checkpoint is None else checkpoint.save_id)
            comm.barrier()

    def join_save(self, save: PendingSave) -> None:
        if save.managed.save_id:  # Its state is in memory already.
            return
        self.wait()
        self._saves, self._unsaved_step = self._saves + 1, None
        history = partial(self._history, save, self._saves)
        salt = f"{self._marker.run_id} {self._marker.attempt}"
        save.memory = self._last_save = MemorySave(
            self._store, salt, history, to_disk=save.to_disk, is_trial=save.is_trial
        )
        if save.to_disk:
            self._last_disk_save = save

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
