"""A save from its request to the commit. `save` is the whole sequence."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Protocol

from booster.checkpoint_io.callbacks import Callbacks
from booster.checkpoint_io.commit.transaction import SCRATCH
from booster.checkpoint_io.commit.two_phase import TwoPhaseCommit
from booster.checkpoint_io.core.monitor import Monitor
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.topology import confirm_topology
from booster.checkpoint_io.errors import join_truncated
from booster.checkpoint_io.formats.checksummed_json import Content
from booster.checkpoint_io.formats.filenames import SaveTarget, temp_path
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.formats.manifest import FINGERPRINTS, NON_FINITE
from booster.checkpoint_io.formats.torch_file import repack
from booster.checkpoint_io.planning.rank_plan import FileKey, PieceKey
from booster.checkpoint_io.save.dedup import LinkedFiles, link_unchanged_files
from booster.checkpoint_io.save.file_writing import FileWriting
from booster.checkpoint_io.save.index_builder import build_index
from booster.checkpoint_io.save.non_finite import NonFiniteCheck
from booster.checkpoint_io.save.open_file import FileTask
from booster.checkpoint_io.save.plan_exchange import PlanCache, SavePlan, exchange_plan
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.save.snapshot import Snapshot, StagedSnapshot
from booster.checkpoint_io.save.writer import Writer
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.io_workers import threads_for
from booster.checkpoint_io.storage.remote import Location, relative

_NAMED_WEIGHTS = 8


class MemoryStage(Protocol):
    """The memory tier's part in a save, which `memory/saving.py` describes."""

    save_id: str

    def begin(self, comm: Communicator, request: SaveRequest, plan: SavePlan) -> dict[PieceKey, int]: ...

    def commit(self, comm: Communicator, request: SaveRequest, plan: SavePlan) -> int: ...

    def wait_for_replicas(self, comm: Communicator) -> None: ...


def save(
    comm: Communicator,
    request: SaveRequest,
    snapshot: Snapshot,
    cache: PlanCache,
    callbacks: Callbacks,
    monitor: Monitor,
    memory: MemoryStage | None = None,
) -> Iterator[None]:
    """Every rank runs this generator to its end, and the checkpoint is then durable.

    It yields once, when the tensors are staged. A background save goes on from there on another thread. With a memory
    tier, the staged tensors are a state that can be resumed, and the save may end there.
    """
    managed, targets = request.managed, [each.target for each in request.sets]
    with comm.sharing_errors():
        with monitor.phase("plan"), snapshot.reading():
            plan = exchange_plan(comm, request, snapshot.pieces, cache)
            request.release_tensors()

        if isinstance(snapshot, StagedSnapshot):
            with monitor.phase("stage"):
                _stage(comm, request, plan, snapshot, monitor, memory)

    yield

    if not request.to_disk:
        return
    with comm.sharing_errors():
        save_id = memory.save_id if memory is not None else managed.save_id if managed is not None else ""
        commit = TwoPhaseCommit(comm, request.base, targets, has_manifest=request.root is not None, save_id=save_id)
        # The inner block makes all ranks stop writing before `close` removes the files of a failed save.
        with closing(commit), ExitStack() as on_failure, comm.sharing_errors():
            with monitor.phase("begin"):
                paths = _begin(comm, request, plan, commit)

            linked = LinkedFiles()
            if managed is not None and plan.has_frozen_files:
                with monitor.phase("link"):
                    folders = [relative(target.folder, request.base) for target in targets]
                    linked = link_unchanged_files(comm, managed, folders, plan.rank_plan, snapshot.pieces, paths)
                    monitor.reused_bytes = sum(linked.sizes.values())

            with monitor.phase("write"):
                written, non_finite = _write(comm, request, plan, snapshot, paths, linked, commit, monitor, on_failure)
                snapshot.verify()

            with monitor.phase("commit"):
                if memory is not None:
                    memory.wait_for_replicas(comm)
                files = commit.collect(linked.own | written, non_finite)
                on_failure.pop_all()
                if commit.notes:
                    request.manifest[NON_FINITE] = commit.notes[:_NAMED_WEIGHTS]
                if commit.notes and managed is not None:
                    managed.check_non_finite(commit.notes)
                if comm.is_coordinator:
                    _add_indexes(request, plan, commit.files, files, linked)
                monitor.nbytes = commit.commit(request.documents, request.manifest)

        monitor.close_progress_bar()  # Callbacks and pruning may print.
        # The callback runs before pruning, as it may want a checkpoint that is about to be removed.
        with monitor.phase("finish"):
            if commit.notes:
                _warn_of_non_finite(request, commit.notes)
            for path in request.obsolete if plan.topology.is_leader else ():
                fs.remove(path)
            if request.root is not None:
                callbacks.run("after_commit", comm, request.root, request.metadata)
            if managed is None:
                comm.barrier()

        if managed is not None:
            with monitor.phase("prune"):
                managed.directory.finish_step(comm, managed.step)

    if managed is not None and managed.mirror is not None:
        with monitor.phase("mirror"):
            managed.mirror.maybe_copy(comm, managed.step, force=managed.force_mirror, owner=managed.owner)


def _stage(
    comm: Communicator,
    request: SaveRequest,
    plan: SavePlan,
    snapshot: StagedSnapshot,
    monitor: Monitor,
    memory: MemoryStage | None,
) -> None:
    if memory is not None:
        snapshot.stage(memory.begin(comm, request, plan), comm.on_progress)
        snapshot.verify_copies()
        monitor.nbytes = memory.commit(comm, request, plan)
    else:
        snapshot.stage(plan.rank_plan.needed, comm.on_progress)
        if snapshot.holds_up_training:
            comm.barrier()  # If any rank is out of memory, the call itself raises on all of them.


def _warn_of_non_finite(request: SaveRequest, names: list[str]) -> None:
    advice = " The newest finite checkpoint will be kept, and resume() will prefer it." if request.managed else ""
    warnings.warn(
        f"{request.root or request.sets[0].target.entry} was saved with NaN or infinite values in trainable weights, "
        f"such as {join_truncated(map(repr, names), 2)}. Training has probably diverged.{advice}",
        stacklevel=1,
    )


def _begin(comm: Communicator, request: SaveRequest, plan: SavePlan, commit: TwoPhaseCommit) -> dict[FileKey, Location]:
    """Returns the paths of the files that this rank writes."""
    if request.managed is None:
        topology = confirm_topology(comm, request.base, plan.topology)
    else:
        topology = request.managed.directory.topology
        request.manifest["run"] = request.managed.begin(comm)
    owners = [[file.owner for file in each.files] for each in plan.global_plan.sets if comm.is_coordinator]
    paths = commit.begin(topology, request.documents, owners)
    return {file.key: path for file, path in zip(plan.rank_plan.files_to_write, paths, strict=True)}


def _write(
    comm: Communicator,
    request: SaveRequest,
    plan: SavePlan,
    snapshot: Snapshot,
    paths: dict[FileKey, Location],
    linked: LinkedFiles,
    commit: TwoPhaseCommit,
    monitor: Monitor,
    on_failure: ExitStack,
) -> tuple[dict[Location, FileInfo], list[str]]:
    """Returns this rank's files, and the names of some weights in them that are not finite.

    A file in torch's format is first written as safetensors, to a scratch file, and then repacked.
    """
    to_write = [file for file in plan.rank_plan.files_to_write if file.key not in linked.sizes]
    with ExitStack() as cleanup:
        tasks, scratch_files = [], {}
        for file in to_write:
            target, path = request.sets[file.set_index].target, paths[file.key]
            if target.torch_format:
                path = scratch_files[file.key] = _scratch_path(target, path, commit, cleanup)
            body: Content = {"kind": "shard"}
            if target.shard_bytes is None:  # A single file has no index, so its header holds the content.
                body = {"kind": target.kind, "content": plan.contents[file.set_index]}
            tasks.append(FileTask(file, path, body, NonFiniteCheck(file, request.sets[file.set_index].trainable)))
        are_copies = isinstance(snapshot, StagedSnapshot)
        writing = FileWriting(comm, request, plan, commit, tasks, linked.sizes)
        writing.run(
            Writer(comm, snapshot.pieces, threads_for(request.base), monitor, are_copies=are_copies), on_failure
        )
        infos = {task.path: task.info for task in tasks if task.info is not None}
        for task in tasks:
            if scratch := scratch_files.get(task.plan.key):
                to_state_dict = request.sets[task.plan.set_index].to_state_dict
                arrange = partial(to_state_dict, task.body["content"]) if "content" in task.body else dict
                on_progress = monitor.count_jobs(None, comm.on_progress)
                infos[paths[task.plan.key]] = repack(scratch, paths[task.plan.key], arrange, on_progress)
                fs.remove(scratch)
    non_finite = sorted({name for check in writing.checks for name in check.found})
    return {paths[file.key]: infos[paths[file.key]] for file in to_write}, non_finite[:_NAMED_WEIGHTS]


def _scratch_path(target: SaveTarget, path: Location, commit: TwoPhaseCommit, cleanup: ExitStack) -> Path:
    """Beside the final file if that is on an ordinary disk, and otherwise in the system's temporary folder."""
    final = target.entry if target.shard_bytes is None else path
    beside = temp_path(final.with_name(final.name + SCRATCH), commit.save_id)
    if not commit.sequential and (local := fs.local_path(beside)) is not None:
        cleanup.callback(fs.remove, local)
        return local
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="booster-")), beside.name)


def _add_indexes(
    request: SaveRequest,
    plan: SavePlan,
    paths: list[list[Location]],
    infos: dict[Location, FileInfo],
    linked: LinkedFiles,
) -> None:
    """On the coordinator, add what is known only once the files are written: their indexes and fingerprints."""
    for number, each in enumerate(request.sets):
        if each.target.shard_bytes is not None:
            files = [(path.name, infos[path]) for path in paths[number]]
            request.documents[each.target.entry] = build_index(
                each.target.kind, plan.contents[number], plan.global_plan.sets[number], plan.global_plan.tilings, files
            )
    if linked.fingerprints:
        request.manifest[FINGERPRINTS] = {
            relative(paths[set_index][number], request.base): fingerprint
            for (set_index, number), fingerprint in sorted(linked.fingerprints.items())
        }
