"""A folder of one run's checkpoints, on one disk or remote storage.

While a checkpoint is being written or removed, a marker beside it says so and lists the files in it that are not ours.
Only a marker lets a folder without a manifest be cleared: without one, it may be a checkpoint that lost its manifest.
"""

import errno
import json
import re
import threading
import warnings
from contextlib import suppress
from typing import NamedTuple

from booster.checkpoint_io.commit.recovery import recover
from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.errors import AccessDeniedError, CheckpointDamagedError, CheckpointError, damaged
from booster.checkpoint_io.formats.checksummed_json import parse_count, parsing, read_object
from booster.checkpoint_io.formats.filenames import (
    KINDS,
    MANIFEST,
    METADATA,
    PIECES,
    RUN_LOCK,
    FileNames,
    parse_step_folder,
    parse_temp_name,
    pending_marker,
    step_folder,
)
from booster.checkpoint_io.formats.json_codec import decode
from booster.checkpoint_io.formats.manifest import NON_FINITE, Manifest
from booster.checkpoint_io.run.retention import CheckpointInfo, RetentionPolicy, comes_after, commit_order
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import FileStat, OnProgress
from booster.checkpoint_io.storage.lease import Lease
from booster.checkpoint_io.storage.lock import FileLock
from booster.checkpoint_io.storage.remote import Location, Url, relative


class RunListing(NamedTuple):
    checkpoints: list[CheckpointInfo]
    """Newest first."""
    broken: dict[int, str]
    """The steps whose manifest is unusable, and why."""
    ids: frozenset[str] = frozenset()
    """The ids of the committed saves."""


_ROLLED_BACK = re.compile(r"\.(step-[0-9]+)\.([0-9a-f]{16})\.rolled-back")


class RunDirectory:
    def __init__(self, root: Location, retention: RetentionPolicy) -> None:
        self.root, self.retention = root, retention
        self.damaged: list[CheckpointInfo] = []
        """The checkpoints that failed to load. They do not count towards retention, and are never pruned."""
        self._lock = _new_lock(root / RUN_LOCK)
        self._known: dict[int, tuple[FileStat | None, CheckpointInfo]] = {}
        self._left_out: dict[str, tuple[FileStat | None, CheckpointInfo]] = {}
        """What is known of the folders that a scan of recent checkpoints passes over."""
        self._is_open, self.is_writable = False, True
        self._changing = threading.Lock()
        self._pinned: dict[int, bool] = {}
        """The steps that are being copied, each with whether it has expired meanwhile."""

    def path(self, step: int) -> Location:
        return self.root / step_folder(step)

    def _marker(self, step: int) -> Location:
        return pending_marker(self.path(step))

    def _rollback_marker(self, checkpoint: CheckpointInfo) -> Location:
        """It names the save, so it does not apply to a later one of the same step."""
        return self.root / f".{step_folder(checkpoint.step)}.{checkpoint.save_id}.rolled-back"

    def lock(self, on_progress: OnProgress) -> None:
        """Keep other jobs out until `release`. A folder that cannot be written needs no lock to be resumed from."""
        fs.make_folder(self.root)
        self._is_open = True
        try:
            self._acquire(on_progress)
        except (OSError, AccessDeniedError) as error:
            is_refusal = not isinstance(error, OSError) or error.errno in (errno.EROFS, errno.EACCES, errno.EPERM)
            if not is_refusal or not self.scan().checkpoints:
                raise
            self.is_writable = False
            warnings.warn(f"{self.root} is read-only, so resume() will work, but no save will: {error}", stacklevel=1)

    def _acquire(self, on_progress: OnProgress) -> None:
        if not self._lock.acquire(on_progress):
            raise CheckpointError(
                f"Another live job keeps its checkpoints in {self.root}, and each would prune the other's. Stop "
                "it, or choose another folder. To read its checkpoints, use load_checkpoint."
            )
        if not self._lock.enforced:
            warnings.warn(f"{self.root} has no file locks, so a second job there would go unnoticed.", stacklevel=2)
        self.is_writable = True

    def _check_lock(self, on_progress: OnProgress) -> None:
        # A background save goes on if the manager's closing is interrupted, and must not take the lock back then.
        if (self.is_writable and self._lock.is_held()) or not self._is_open:
            return
        if self.is_writable and isinstance(self._lock, Lease):
            raise CheckpointError(
                f"Another job has taken over {self.root}, and each would prune the other's checkpoints. Stop one of "
                "them, or choose another folder."
            )
        was_lost = self.is_writable
        fs.make_folder(self.root)
        self._acquire(on_progress)
        self._known.clear()
        self._left_out.clear()
        if was_lost:
            warnings.warn(
                f"{self.root}, or its file {RUN_LOCK}, was removed or moved during the run. The manager has locked the "
                "folder again, and goes on saving there.",
                stacklevel=1,
            )

    def release(self) -> None:
        self._is_open = False
        self._lock.release()

    def scan(self, *, quick: bool = False, recent_only: bool = False) -> RunListing:
        """A `quick` scan does not look again at old checkpoints that play no part in pruning, which can be many.

        With `recent_only`, it leaves them out of the listing too, so that its cost does not grow with the run.
        """
        names = fs.scandir(self.root).keys() - (self._left_out.keys() if recent_only else ())
        steps = {step for name in names if (step := parse_step_folder(name)) is not None}
        self._known = known = {step: each for step, each in self._known.copy().items() if step in steps}
        checkpoints, broken = self._settled([info for _, info in known.values()]) if quick else [], {}
        if recent_only:
            newest = max((info.sequence for _, info in known.values()), default=0)
            self._left_out |= {
                step_folder(each.step): known[each.step] for each in checkpoints if each.sequence < newest
            }

        def read_step(step: int) -> None:
            folder = self.path(step)
            try:
                if (status := fs.stat(folder / MANIFEST)) or Manifest.exists(folder):
                    checkpoints.append(self._read_info(step, status))
                elif folder.is_symlink() and not folder.exists():
                    raise damaged(folder, f"it is a link to {folder.resolve()}, which does not exist")
                elif (folder / METADATA).is_file() and not self._marker(step).is_file():
                    raise damaged(folder / MANIFEST, "the file is missing")
            except CheckpointDamagedError as error:
                broken[step] = str(error)

        fs.map_requests(self.root, read_step, steps - {checkpoint.step for checkpoint in checkpoints})
        markers = (_ROLLED_BACK.fullmatch(name) for name in names if name[0] == ".")
        if rolled_back := {(parse_step_folder(match[1]), match[2]) for match in markers if match}:
            checkpoints = [each._replace(rolled_back=(each.step, each.save_id) in rolled_back) for each in checkpoints]
        checkpoints.sort(key=commit_order, reverse=True)
        return RunListing(checkpoints, dict(sorted(broken.items())), frozenset(each.save_id for each in checkpoints))

    def _settled(self, checkpoints: list[CheckpointInfo]) -> list[CheckpointInfo]:
        relied_on = self.retention.keeps_for_now(self.usable(checkpoints))
        return [each for each in checkpoints if each.step not in relied_on and self.retention.keeps_for_good(each)]

    def _read_info(self, step: int, status: FileStat | None) -> CheckpointInfo:
        known = self._known.get(step) or self._left_out.get(step_folder(step))
        if known is None or known[0] != status or status is None or status.stamp is None:
            manifest = Manifest.read(self.path(step))
            with parsing(manifest.path):
                run = manifest.content.get("run", {})
                # It is false for a checkpoint that was saved by hand, or copied from another step.
                ours = run.get("step") == step
                metrics = {str(name): float(value) for name, value in decode(run["metrics"]).items()} if ours else {}
                sequence, finite = parse_count(run["sequence"]) if ours else 0, NON_FINITE not in manifest.content
            known = status, CheckpointInfo(step, sequence, metrics, manifest.save_id, finite)
        self._known[step] = known
        return known[1]

    def roll_back(self, target: CheckpointInfo) -> None:
        """Mark the checkpoints that came after this one. The newest goes last, so a crash leaves the run as it was."""
        checkpoints = self.scan().checkpoints
        self._left_out.clear()
        for each in checkpoints:
            if each.step == target.step and each.rolled_back:
                fs.remove(self._rollback_marker(each))
        for each in reversed(checkpoints):
            if comes_after(each, target) and not each.rolled_back:
                fs.write_bytes(self._rollback_marker(each), b"")
        fs.sync_folder(self.root)

    def usable(self, checkpoints: list[CheckpointInfo]) -> list[CheckpointInfo]:
        # A step that is saved again gets a new sequence number, and so is usable again.
        if not self.damaged:
            return checkpoints
        skipped = set(map(commit_order, self.damaged))
        return [checkpoint for checkpoint in checkpoints if commit_order(checkpoint) not in skipped]

    def begin_step(self, step: int, ids: frozenset[str], on_progress: OnProgress) -> None:
        self._check_lock(on_progress)
        self._known.pop(step, None)
        self._left_out.pop(step_folder(step), None)
        self.remove_incomplete(ids, on_progress)
        self._write_marker(step)

    def finish_step(self, step: int, on_progress: OnProgress) -> None:
        self._known.pop(step, None)
        fs.remove(self._marker(step))
        fs.sync_folder(self.root)
        self._check_lock(on_progress)

    def pin(self, step: int) -> None:
        """Postpone the pruning of a step until `unpin`."""
        with self._changing:
            self._pinned[step] = False

    def unpin(self, step: int) -> None:
        with self._changing:
            if self._pinned.pop(step):
                self._prune(step, lambda: None)

    def prune(self, steps: list[int], on_progress: OnProgress) -> None:
        with self._changing:
            for step in steps:
                if step in self._pinned:
                    self._pinned[step] = True
                else:
                    self._prune(step, on_progress)

    def _prune(self, step: int, on_progress: OnProgress) -> None:
        folder = self.path(step)
        try:
            # It may be on another host's disk only, or the user may have moved it and left a link.
            if folder.is_dir() and not folder.is_symlink():
                self._write_marker(step)
                fs.remove(folder / MANIFEST)
                fs.sync_folder(folder)
                self._clean_up(step, frozenset(), on_progress)
                logger.info("Pruned %s", folder)
        except fs.FAILURES as error:
            warnings.warn(f"Could not remove the old checkpoint {folder}: {error}", stacklevel=2)

    def _write_marker(self, step: int) -> None:
        folder = self.path(step)
        files = {path for path in fs.walk(folder)[0] if not parse_temp_name(path.name)}
        with suppress(CheckpointDamagedError):
            if files:
                manifest = Manifest.read(folder)
                files -= {manifest.path, *manifest.documents, *manifest.shards}
        foreign = sorted(relative(path, folder) for path in files)
        fs.make_folder(self.root)
        fs.remove(self._marker(step))
        fs.write_bytes(self._marker(step), json.dumps({"keep": foreign}).encode())
        fs.sync_folder(self.root)

    def remove_incomplete(self, ids: frozenset[str], on_progress: OnProgress) -> None:
        """Clean up after killed saves, prunes and rollbacks. `ids` are the saves that any disk shows as committed."""
        with self._changing:
            for name in [name for name in fs.scandir(self.root) if name[0] == "." and self.is_writable]:
                if (step := parse_step_folder(name[1:].removesuffix(".pending"))) is not None and name.endswith(
                    ".pending"
                ):
                    self._clean_up(step, ids, on_progress)
                elif (match := _ROLLED_BACK.fullmatch(name)) and self._is_replaced(match[1], match[2]):
                    fs.remove(self.root / name)

    def _is_replaced(self, folder: str, save_id: str) -> bool:
        """Whether that save of a step is known to be gone."""
        with suppress(CheckpointDamagedError):
            return not Manifest.exists(self.root / folder) or Manifest.read(self.root / folder).save_id != save_id
        return False

    def _clean_up(self, step: int, committed_ids: frozenset[str], on_progress: OnProgress) -> None:
        """Finish a marked step if it is committed, and otherwise remove its files. Then remove its marker."""
        folder, marker = self.path(step), self._marker(step)
        # If the marker is torn, nothing was touched yet. If the manifest is damaged, nothing is safe to remove.
        with suppress(CheckpointDamagedError), parsing(marker):
            keep = {folder / name for name in read_object(marker)["keep"]}
            files, folders = fs.walk(folder)
            manifest = Manifest.read(folder) if folder / MANIFEST in files else None
            ids = committed_ids if manifest is None else committed_ids | {manifest.save_id}
            if recover(files, lambda _, save_id: save_id in ids, on_progress):
                files, folders = fs.walk(folder)
                manifest = Manifest.read(folder) if folder / MANIFEST in files else None

            def remove_if_unlisted(path: Location) -> None:
                if manifest is None or (_is_shard(path) and path not in manifest.shards):
                    fs.remove(path)
                on_progress()

            fs.map_requests(folder, remove_if_unlisted, [path for path in files if path not in keep])
            fs.backend(folder).abort_uploads(folder, lambda path: _is_shard(path) or bool(parse_temp_name(path.name)))
            for each in folders:
                fs.remove_if_empty(each)
            fs.sync_folder(self.root)
        fs.remove(marker)


def _new_lock(path: Location) -> FileLock | Lease:
    return Lease(path) if isinstance(path, Url) else FileLock(path)


def _is_shard(path: Location) -> bool:
    return any(FileNames(kind, prefix).is_shard(path.name) for kind in KINDS for prefix in (None, PIECES))
