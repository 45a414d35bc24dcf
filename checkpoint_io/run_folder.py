"""A folder of one run's checkpoints, on one disk or store.

While a checkpoint is being written or removed, a marker beside it says so and lists the files in it that are not ours.
Only a marker lets a folder without a manifest be cleared: without one, it may be a checkpoint that lost its manifest.
"""

import json
import re
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from booster.checkpoint_io.documents import parse_count, parsing, read_object
from booster.checkpoint_io.encoding import decode
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError, damaged
from booster.checkpoint_io.manifest import Manifest
from booster.checkpoint_io.naming import KINDS, MANIFEST, METADATA, RUN_LOCK, Naming, parse_staged
from booster.checkpoint_io.retention import Record, Retention
from booster.checkpoint_io.staging import MARK, publish
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.lease import Lease
from booster.checkpoint_io.storage.lock import Lock
from booster.checkpoint_io.storage.url import Location, Status, relative

Tick = Callable[[], None]


class Survey(NamedTuple):
    records: list[Record]
    """Newest first."""
    broken: dict[int, str]
    """The steps whose manifest is unusable, and why."""
    ids: frozenset[str] = frozenset()
    """Those of the manifests."""


class RunFolder:
    def __init__(self, root: Location, retention: Retention) -> None:
        self.root, self.retention = root, retention
        self.damaged: list[Record] = []
        """Those that failed to load. They neither count as kept nor are removed."""
        self._lock = Lock(root / RUN_LOCK) if isinstance(root, Path) else Lease(root / RUN_LOCK)
        self._known: dict[int, tuple[Status | None, Record, str]] = {}
        self._changing = threading.Lock()
        self._pinned: dict[int, bool] = {}
        """The steps that are being copied, each with whether it has expired meanwhile."""

    def path(self, step: int) -> Location:
        return self.root / f"step-{step:09d}"

    def _marker(self, step: int) -> Location:
        return self.root / f".{self.path(step).name}.pending"

    def _steps(self, pattern: str) -> list[int]:
        matches = (
            re.fullmatch(pattern.format(r"step-(\d{9}|[1-9]\d{9,})"), name) for name in access.names_in(self.root)
        )
        return [int(match[1]) for match in matches if match]

    def claim(self, tick: Tick) -> None:
        """Keep other jobs out until `release`."""
        access.make_folder(self.root)
        if not self._lock.acquire(tick):
            raise CheckpointError(
                f"Another live job keeps its checkpoints in {self.root}, and each would prune the other's. Stop "
                "it, or choose another folder. To read its checkpoints, use load_checkpoint."
            )
        if not self._lock.enforced:
            warnings.warn(f"{self.root} has no file locks, so a second job there would go unnoticed.", stacklevel=2)

    def release(self) -> None:
        self._lock.release()

    def survey(self) -> Survey:
        records, broken, ids = [], {}, set()

        def look(step: int) -> None:
            folder = self.path(step)
            try:
                if (status := access.status(folder / MANIFEST)) or Manifest.exists(folder):
                    record, save_id = self._record(step, status)
                    records.append(record)
                    ids.add(save_id)
                elif (folder / METADATA).is_file() and not self._marker(step).is_file():
                    raise damaged(folder / MANIFEST, "the file is missing")
            except CheckpointDamagedError as error:
                broken[step] = str(error)

        access.each(self.root, look, self._steps("{}"))
        records.sort(key=lambda record: (record.sequence, record.step), reverse=True)
        return Survey(records, dict(sorted(broken.items())), frozenset(ids))

    def _record(self, step: int, status: Status | None) -> tuple[Record, str]:
        known = self._known.get(step)
        if known is None or known[0] != status or status is None or status.stamp is None:
            manifest = Manifest.read(self.path(step))
            with parsing(manifest.path):
                run = manifest.content.get("run", {})
                ours = run.get("step") == step  # not saved by hand, nor copied from another step
                metrics = {str(name): float(value) for name, value in decode(run["metrics"]).items()} if ours else {}
                record = Record(step, parse_count(run["sequence"]) if ours else 0, metrics)
            self._known[step] = known = (status, record, manifest.save_id)
        return known[1:]

    def usable(self, records: list[Record]) -> list[Record]:
        damaged = {record[:2] for record in self.damaged}  # a step that is saved again has a new sequence number
        return [record for record in records if record[:2] not in damaged]

    def begin(self, step: int, ids: frozenset[str], tick: Tick) -> None:
        self._lock.check()
        self.tidy(ids, tick)
        self._mark(step)

    def committed(self, step: int) -> None:
        self._known.pop(step, None)
        access.remove(self._marker(step))
        access.sync_folder(self.root)
        self._lock.check()

    def pin(self, step: int) -> None:
        """Put off the pruning of a step until `unpin`."""
        with self._changing:
            self._pinned[step] = False

    def unpin(self, step: int) -> None:
        with self._changing:
            if self._pinned.pop(step):
                self._prune(step, lambda: None)

    def prune(self, steps: list[int], tick: Tick) -> None:
        with self._changing:
            for step in steps:
                if step in self._pinned:
                    self._pinned[step] = True
                else:
                    self._prune(step, tick)

    def _prune(self, step: int, tick: Tick) -> None:
        folder = self.path(step)
        try:
            if folder.is_dir() and not folder.is_symlink():  # else it is another host's, or the user moved it away
                self._mark(step)
                access.remove(folder / MANIFEST)
                access.sync_folder(folder)
                self._clear(step, frozenset(), tick)
        except access.FAILURES as error:
            warnings.warn(f"Could not remove the old checkpoint {folder}: {error}", stacklevel=2)

    def _mark(self, step: int) -> None:
        folder = self.path(step)
        files = {path for path in access.walk(folder)[0] if not parse_staged(path.name)}
        with suppress(CheckpointDamagedError):
            if files:
                manifest = Manifest.read(folder)
                files -= {manifest.path, *manifest.documents, *manifest.shards}
        foreign = sorted(relative(path, folder) for path in files)
        access.make_folder(self.root)
        access.remove(self._marker(step))
        access.write_bytes(self._marker(step), json.dumps({"keep": foreign}).encode())
        access.sync_folder(self.root)

    def tidy(self, ids: frozenset[str], tick: Tick) -> None:
        """Clear away what dead saves left. `ids` are those of the checkpoints that any disk shows as committed."""
        with self._changing:
            for step in self._steps(r"\.{}\.pending"):
                self._clear(step, ids, tick)

    def _clear(self, step: int, ids: frozenset[str], tick: Tick) -> None:
        """Finish a save that is committed; remove what any other, or a removal, left of a step; then its marker."""
        folder, marker = self.path(step), self._marker(step)
        # A torn marker means that nothing was touched yet. Beside a damaged manifest, nothing is safe to judge.
        with suppress(CheckpointDamagedError), parsing(marker):
            keep = {folder / name for name in read_object(marker)["keep"]}
            files, folders = access.walk(folder)
            if folder / MANIFEST in files and any(parse_staged(path.name) for path in files):
                ids |= {Manifest.read(folder).save_id}
            if _finish(files, ids, tick):
                files, folders = access.walk(folder)
            manifest = Manifest.read(folder) if folder / MANIFEST in files else None

            def sweep(path: Location) -> None:
                if manifest is None or parse_staged(path.name) or (_is_shard(path) and path not in manifest.shards):
                    access.remove(path)
                tick()

            access.each(folder, sweep, [path for path in files if path not in keep])
            access.abort_uploads(folder, lambda path: _is_shard(path) or bool(parse_staged(path.name)))
            for each in folders:
                access.remove_if_empty(each)
            access.sync_folder(self.root)
        access.remove(marker)


def _finish(files: list[Location], ids: frozenset[str], tick: Tick) -> bool:
    """Publish the staged files of committed saves, a manifest first. Returns whether there were any."""
    staged = [(path.with_name(each[0]), each[1]) for path in files if (each := parse_staged(path.name))]
    copying = {(path, save_id) for path, save_id in staged if (path.with_name(path.name + MARK), save_id) in staged}
    ids |= {save_id for path, save_id in copying if path.name == MANIFEST}
    due = [pair for pair in staged if pair in copying or (pair[1] in ids and not pair[0].name.endswith(MARK))]
    for path, save_id in sorted(due, key=lambda pair: pair[0].name != MANIFEST):
        publish(path, save_id, tick)
        access.sync_folder(path.parent)
    return bool(due)


def _is_shard(path: Location) -> bool:
    return any(Naming(kind).is_shard(path.name) for kind in KINDS)
