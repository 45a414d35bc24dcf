"""Running one save or load: after the one before, on all ranks, and on the right thread."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar
from weakref import WeakSet

from torch import nn

from booster.checkpoint_io.api import arguments
from booster.checkpoint_io.api.arguments import Async
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.callbacks import Callbacks
from booster.checkpoint_io.core.background import BackgroundRunner
from booster.checkpoint_io.core.monitor import CheckpointReport, Monitor
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.group import CheckpointGroup
from booster.checkpoint_io.distributed.job import Ranks
from booster.checkpoint_io.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointMissingError,
    CheckpointTimeoutError,
)
from booster.checkpoint_io.formats.safe_pickle import trusting_pickles
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.layouts.layout import Layouts
from booster.checkpoint_io.load.multi_host import combine_host_disks
from booster.checkpoint_io.load.pipeline import PARTLY_LOADED, LoadPlan, LoadRequest, load, plan_load
from booster.checkpoint_io.load.races import ChangeWatch
from booster.checkpoint_io.memory.saving import MemorySave
from booster.checkpoint_io.save.overlapped_staging import OverlappedSnapshot, WatchHistory
from booster.checkpoint_io.save.pipeline import save
from booster.checkpoint_io.save.plan_exchange import PlanCache
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.save.snapshot import Snapshot, StagedSnapshot
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions, resolve
from booster.checkpoint_io.storage.tuning import check_settings

T = TypeVar("T")

PrepareLoad = Callable[[Context], tuple[Sequence[LoadRequest], T]]
"""Opens the checkpoint at the context's path. Returns what to load, and the result for the caller."""


class Session:
    """The settings of one CheckpointIO, and what it remembers from one save to the next."""

    def __init__(self, layouts: Layouts, timeout: float, *, progress_bar: bool = True, ranks: Ranks = None) -> None:
        self.layouts, self.timeout, self.ranks, self._progress_bar = layouts, timeout, ranks, progress_bar
        self.earlier_models: WeakSet[nn.Module] = WeakSet()
        """They name the parameters of an optimizer that is saved or loaded alone."""
        self.storage_options: StorageOptions = None
        """The default options for URLs."""
        self.callbacks = Callbacks()
        self.last_report: CheckpointReport | None = None
        self.last_loaded: Location | None = None
        """The whole-run checkpoint that was loaded last."""
        self._plan_cache: PlanCache = {}
        self._watch_history: WatchHistory = {}

    def group(self) -> CheckpointGroup:
        return PROCESS.group(self.ranks)

    def connect(self, call: str, label: str | None = None) -> Communicator:
        """Wait for the background save, and then for all ranks to make the same `call`. Errors use the `label`."""
        PROCESS.wait_for_save()
        comm = Communicator(self.group(), label or call, self.timeout)
        comm.connect(call)
        return comm

    def _start(
        self, operation: Literal["save", "load"], path: object, call: str, label: str
    ) -> tuple[Communicator, Monitor]:
        monitor = Monitor(operation, str(path), self.group().rank, quiet=not self._progress_bar)
        with monitor.phase("wait"):
            try:
                return self.connect(call, label), monitor
            finally:
                self.last_report = None  # This comes after the wait, as the save before sets it when it ends.

    def _finish(self, monitor: Monitor) -> None:
        self.last_report = report = monitor.finish()
        self.callbacks.report(report)

    @contextmanager
    def saving(
        self,
        name: str,
        path: PathLike,
        use_async: Async = False,
        options: StorageOptions = None,
        memory: MemorySave | None = None,
    ) -> Iterator[tuple[Context, SaveRequest]]:
        """The block fills in the request. When it ends, the save runs, or starts in the background."""
        overlap, shown = arguments.overlaps(use_async), _for_messages(path)
        mode = f", use_async={use_async if overlap else True!r}" if use_async else ""
        # Each node may keep the checkpoint in a folder of its own. `guess_topology` compares the rest of the path.
        compared = f".../{shown.name}" if isinstance(shown, Path) else shown
        call, label = f"{name}({compared}{mode})", f"{name}({shown}{mode})"
        to_disk = memory is None or memory.to_disk
        if memory is None or to_disk:
            comm, monitor = self._start("save", shown, call, label)
        else:
            comm, monitor = self._start_in_memory(memory, shown, call, label)
        runner = PROCESS.saves if to_disk else PROCESS.memory_saves
        with _releasing_peers(comm, runner), ExitStack() as on_failure:
            if memory is not None:
                # Once a background save has started, it alone may give up the memory that it reads.
                on_failure.callback(lambda: None if runner.is_running else memory.close())
                memory.start()
            with monitor.progress_bar(), ExitStack() as layouts:
                with monitor.phase("describe"), _gc_paused(), comm.sharing_errors():
                    check_settings()
                    location = resolve(path, options, self.storage_options)
                    request = SaveRequest(to_disk=to_disk)
                    context = Context(self.layouts, comm, location, self.earlier_models, is_save=True)
                    yield layouts.enter_context(context), request
                    snapshot = self._take_snapshot(comm, request, use_async, monitor, memory)
                plans = self._plan_cache if memory is None else memory.store.plans
                phases = save(comm, request, snapshot, plans, self.callbacks, monitor, memory)
                if isinstance(snapshot, OverlappedSnapshot):
                    on_failure.callback(snapshot.abandon)
                    PROCESS.step_guard.guard(snapshot)
                is_staged_now = not isinstance(snapshot, OverlappedSnapshot) or snapshot.is_warmup
                if is_staged_now:
                    with _gc_paused():
                        next(phases)
                goes_on = bool(use_async) and (to_disk or not is_staged_now)
                if not goes_on:
                    next(phases, None)
            if goes_on:
                monitor.training_resumes()
                runner.start(partial(self._finish_in_background, phases, snapshot, monitor, memory))
                if to_disk:
                    PROCESS.save_monitor = monitor
            else:
                self._finish_save(monitor, memory)
            on_failure.pop_all()

    def _start_in_memory(self, memory: MemorySave, path: object, call: str, label: str) -> tuple[Communicator, Monitor]:
        """It does not wait for a save that is being written to the disk."""
        monitor = Monitor("memory", str(path), self.group().rank, quiet=not self._progress_bar)
        with monitor.phase("wait"):
            PROCESS.wait_for_memory_save()
            return memory.store.connect(call, label), monitor

    def _take_snapshot(
        self, comm: Communicator, request: SaveRequest, use_async: Async, monitor: Monitor, memory: MemorySave | None
    ) -> Snapshot:
        if not use_async and memory is None:
            return Snapshot(request)
        if memory is not None:
            request.forget_mappings()
        folder, stager = self.layouts.runtime_info().snapshot_folder, memory or PROCESS.stager
        if use_async != "overlap":
            return StagedSnapshot(request, stager, folder)
        snapshot = OverlappedSnapshot(request, stager, folder, monitor, self._watch_history, PROCESS.step_guard)
        snapshot.stage_eager(comm, PROCESS.eager_stager if memory is None else memory.store.eager_stager)
        return snapshot

    def _finish_in_background(
        self, phases: Iterator[None], snapshot: Snapshot, monitor: Monitor, memory: MemorySave | None
    ) -> None:
        with ExitStack() as cleanup:
            if memory is not None:
                cleanup.callback(memory.close)
            with ExitStack() as watch:
                watch.callback(snapshot.close)
                for _ in phases:
                    pass
                if memory is not None and not memory.to_disk:
                    watch.pop_all()  # A copy to memory ends too soon to have seen what a forward pass changes.
        self._finish_save(monitor, memory)

    def _finish_save(self, monitor: Monitor, memory: MemorySave | None) -> None:
        if memory is not None:
            memory.close()
        if memory is not None and memory.to_disk:
            memory.note_commit()
        if memory is None or memory.to_disk:
            self._finish(monitor)
        elif not memory.is_trial:  # The last report stays that of the disk.
            self.callbacks.report(monitor.finish())

    def load(
        self,
        name: str,
        path: PathLike,
        prepare: PrepareLoad[T],
        num_threads: int | None = None,
        low_cpu_mem_mode: bool = True,
        *,
        verify_first: bool = False,
        trust_pickle: bool = False,
        options: StorageOptions = None,
    ) -> T:
        # Ranks may read copies at different paths, as from each host's hub cache. Their contents are compared instead.
        shown = _for_messages(path)
        comm, monitor = self._start("load", shown, name, f"{name}({shown})")
        with (
            _releasing_peers(comm, PROCESS.saves),
            monitor.progress_bar(),
            trusting_pickles(trust_pickle),
            ExitStack() as outermost,
            ExitStack() as cleanup,
        ):
            with monitor.phase("plan"):
                with comm.sharing_errors():
                    check_settings()
                    location = resolve(path, options, self.storage_options)
                    threads = arguments.choose_threads(location, num_threads, low_cpu_mem_mode)
                    watch = ChangeWatch(location) if comm.is_coordinator else None
                    comm.barrier()
                outermost.enter_context(_explaining_changes(comm, watch))
                new_context = partial(Context, self.layouts, comm, earlier_models=self.earlier_models, is_save=False)
                try:
                    context = cleanup.enter_context(new_context(location))
                    plan, result = _plan_load(context, prepare, verify_first)
                except CheckpointTimeoutError:
                    raise
                except CheckpointError:
                    # The files may be spread over the hosts' disks. Listing those is slow, so it is the second try.
                    if (hosts := combine_host_disks(comm, location)) is None:
                        raise
                    cleanup.close()
                    cleanup.enter_context(hosts.serving())
                    context = cleanup.enter_context(new_context(hosts.path, given_path=location))
                    plan, result = _plan_load(context, prepare, verify_first)
            load(comm, plan, threads, monitor)
        self._finish(monitor)
        return result


def _plan_load(context: Context, prepare: PrepareLoad[T], verify_first: bool) -> tuple[LoadPlan, T]:
    with _gc_paused(), context.comm.sharing_errors():
        requests, result = prepare(context)
        return plan_load(context.comm, requests, context, verify_first=verify_first), result


@contextmanager
def _releasing_peers(comm: Communicator, runner: BackgroundRunner) -> Iterator[None]:
    """If this rank is interrupted between two phases, the others must not wait for it until they time out."""
    try:
        yield
    except CheckpointError:
        raise
    except BaseException:
        if not runner.is_running:
            comm.disconnect()
        raise


@contextmanager
def _explaining_changes(comm: Communicator, watch: ChangeWatch | None) -> Iterator[None]:
    """All ranks get a load's error together, so they can ask the coordinator's `watch` whether it was damage."""
    try:
        yield
    except CheckpointDamagedError as error:
        with comm.sharing_errors():
            explanation = comm.broadcast(watch and watch.explanation())
        if not explanation:
            raise
        raise CheckpointMissingError(explanation + PARTLY_LOADED * str(error).endswith(PARTLY_LOADED)) from None


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Describing state makes many small objects, which would trigger collections over the whole program's heap."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _for_messages(path: PathLike) -> Location | str:
    """The path without credentials. A bad one is reported later, on every rank."""
    with suppress(CheckpointError):
        return resolve(path)
    return "..."
