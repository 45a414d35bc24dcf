"""A folder of one run's checkpoints, on one disk or remote storage.

While a checkpoint is being written or removed, a marker beside it says so and lists the files in it that are not ours.
Only a marker lets a folder without a manifest be cleared: without one, it may be a checkpoint that lost its manifest.
"""

import json
import re
import threading
import warnings
from contextlib import suppress
from typing import NamedTuple

from booster.checkpoint_io.commit.recovery import recover
from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError, damaged
from booster.checkpoint_io.formats.checksummed_json import parse_count, parsing, read_object
from booster.checkpoint_io.formats.filenames import KINDS, MANIFEST, METADATA, RUN_LOCK, FileNames, parse_temp_name
from booster.checkpoint_io.formats.json_codec import decode
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.run.retention import CheckpointInfo, RetentionPolicy, commit_order
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import FileStat, OnProgress
from booster.checkpoint_io.storage.lease import Lease
from booster.checkpoint_io.storage.lock import FileLock
from booster.checkpoint_io.storage.remote import Location, relative


class RunListing(NamedTuple):
    checkpoints: list[CheckpointInfo]
    """Newest first."""
    broken: dict[int, str]
    """The steps whose manifest is unusable, and why."""
    ids: frozenset[str] = frozenset()
    """The ids of the committed saves."""


class RunDirectory:
    def __init__(self, root: Location, retention: RetentionPolicy) -> None:
        self.root, self.retention = root, retention
        self.damaged: list[CheckpointInfo] = []
        """The checkpoints that failed to load. They do not count towards retention, and are never pruned."""
        self._lock = _new_lock(root / RUN_LOCK)
        self._known: dict[int, tuple[FileStat | None, CheckpointInfo, str]] = {}
        self._changing = threading.Lock()
        self._pinned: dict[int, bool] = {}
        """The steps that are being copied, each with whether it has expired meanwhile."""

    def path(self, step: int) -> Location:
        return self.root / f"step-{step:09d}"

    def _marker(self, step: int) -> Location:
        return self.root / f".{self.path(step).name}.pending"

    def _steps(self, pattern: str) -> list[int]:
        matches = (re.fullmatch(pattern.format(r"step-(\d{9}|[1-9]\d{9,})"), name) for name in fs.listdir(self.root))
        return [int(match[1]) for match in matches if match]

    def lock(self, on_progress: OnProgress) -> None:
        """Keep other jobs out until `release`."""
        fs.make_folder(self.root)
        if not self._lock.acquire(on_progress):
            raise CheckpointError(
                f"Another live job keeps its checkpoints in {self.root}, and each would prune the other's. Stop "
                "it, or choose another folder. To read its checkpoints, use load_checkpoint."
            )
        if not self._lock.enforced:
            warnings.warn(f"{self.root} has no file locks, so a second job there would go unnoticed.", stacklevel=2)

    def release(self) -> None:
        self._lock.release()

    def scan(self) -> RunListing:
        checkpoints, broken, ids = [], {}, set()

        def read_step(step: int) -> None:
            folder = self.path(step)
            try:
                if (status := fs.stat(folder / MANIFEST)) or Manifest.exists(folder):
                    checkpoint, save_id = self._read_info(step, status)
                    checkpoints.append(checkpoint)
                    ids.add(save_id)
                elif (folder / METADATA).is_file() and not self._marker(step).is_file():
                    raise damaged(folder / MANIFEST, "the file is missing")
            except CheckpointDamagedError as error:
                broken[step] = str(error)

        fs.map_requests(self.root, read_step, self._steps("{}"))
        checkpoints.sort(key=commit_order, reverse=True)
        return RunListing(checkpoints, dict(sorted(broken.items())), frozenset(ids))

    def _read_info(self, step: int, status: FileStat | None) -> tuple[CheckpointInfo, str]:
        known = self._known.get(step)
        if known is None or known[0] != status or status is None or status.stamp is None:
            manifest = Manifest.read(self.path(step))
            with parsing(manifest.path):
                run = manifest.content.get("run", {})
                # It is false for a checkpoint that was saved by hand, or copied from another step.
                ours = run.get("step") == step
                metrics = {str(name): float(value) for name, value in decode(run["metrics"]).items()} if ours else {}
                checkpoint = CheckpointInfo(step, parse_count(run["sequence"]) if ours else 0, metrics)
            self._known[step] = known = (status, checkpoint, manifest.save_id)
        return known[1:]

    def usable(self, checkpoints: list[CheckpointInfo]) -> list[CheckpointInfo]:
        # A step that is saved again gets a new sequence number, and so is usable again.
        skipped = set(map(commit_order, self.damaged))
        return [checkpoint for checkpoint in checkpoints if commit_order(checkpoint) not in skipped]

    def begin_step(self, step: int, ids: frozenset[str], on_progress: OnProgress) -> None:
        self._lock.check()
        self.remove_incomplete(ids, on_progress)
        self._write_marker(step)

    def finish_step(self, step: int) -> None:
        self._known.pop(step, None)
        fs.remove(self._marker(step))
        fs.sync_folder(self.root)
        self._lock.check()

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
        """Clean up after killed saves and prunes. `ids` are the saves that any disk shows as committed."""
        with self._changing:
            for step in self._steps(r"\.{}\.pending"):
                self._clean_up(step, ids, on_progress)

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
    local = fs.local_path(path)
    return Lease(path) if local is None else FileLock(local)


def _is_shard(path: Location) -> bool:
    return any(FileNames(kind).is_shard(path.name) for kind in KINDS)
