"""A folder of one run's checkpoints, as the coordinator sees and changes it.

While a checkpoint is being written or removed, a marker beside it says so and lists the files in it that are not ours.
Only a marker lets a folder without a manifest be cleared: without one, it may be a checkpoint that lost its manifest.
"""

import json
import os
import re
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from booster.checkpoint_io.documents import parse_count, parsing, read_object
from booster.checkpoint_io.encoding import decode, encode
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError, damaged
from booster.checkpoint_io.manifest import Manifest
from booster.checkpoint_io.naming import KINDS, MANIFEST, METADATA, RUN_LOCK, Naming, parse_staged
from booster.checkpoint_io.retention import Record, Retention
from booster.checkpoint_io.save import Content
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.storage.lock import Lock

_PATIENCE = 2.0
"""Seconds to wait for the lock, which a job that was just killed may hold a moment longer."""

Tick = Callable[[], None]


class Survey(NamedTuple):
    records: list[Record]
    """Newest first."""
    broken: dict[int, str]
    """The steps whose manifest is unusable, and why."""


class RunFolder:
    def __init__(self, root: Path, retention: Retention) -> None:
        self.root, self.retention = root, retention
        self.damaged: list[Record] = []
        """Those that failed to load. They neither count as kept nor are removed."""
        self._lock = Lock(root / RUN_LOCK)
        self._known: dict[Path, tuple[object, Record]] = {}

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:09d}"

    def _marker(self, step: int) -> Path:
        return self.root / f".{self.path(step).name}.pending"

    def _steps(self, pattern: str) -> list[int]:
        matches = (
            re.fullmatch(pattern.format(r"step-(\d{9}|[1-9]\d{9,})"), name) for name in local.names_in(self.root)
        )
        return [int(match[1]) for match in matches if match]

    def claim(self, tick: Tick) -> None:
        """Keep other jobs out until `release`, and clear away what dead saves left."""
        local.make_folder(self.root)
        deadline = time.monotonic() + _PATIENCE
        while not self._lock.acquire():
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"Another live job keeps its checkpoints in {self.root}, and each would prune the other's. Stop "
                    "it, or choose another folder. To read its checkpoints, use load_checkpoint."
                )
            tick()
            time.sleep(0.05)
        if not self._lock.enforced:
            warnings.warn(f"{self.root} has no file locks, so a second job there would go unnoticed.", stacklevel=2)
        self._tidy(tick)

    def release(self) -> None:
        self._lock.release()

    def survey(self) -> Survey:
        records, broken = [], {}
        for step in self._steps("{}"):
            folder = self.path(step)
            try:
                if (folder / MANIFEST).exists():
                    records.append(self._record(step))
                elif (folder / METADATA).exists() and not self._marker(step).exists():
                    raise damaged(folder / MANIFEST, "the file is missing")
            except (CheckpointDamagedError, FileNotFoundError) as error:
                broken[step] = str(error)
        return Survey(sorted(records, key=lambda record: (record.sequence, record.step), reverse=True), broken)

    def _record(self, step: int) -> Record:
        path = self.path(step) / MANIFEST
        status = path.stat()
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
        if path not in self._known or self._known[path][0] != stamp:
            run = Manifest.read(path.parent).content.get("run", {})
            with parsing(path):
                ours = run.get("step") == step  # not saved by hand, nor copied from another step
                metrics = {str(name): float(value) for name, value in decode(run["metrics"]).items()} if ours else {}
                self._known[path] = (stamp, Record(step, parse_count(run["sequence"]) if ours else 0, metrics))
        return self._known[path][1]

    def usable(self) -> list[Record]:
        damaged = {record[:2] for record in self.damaged}  # a step that is saved again has a new sequence number
        return [record for record in self.survey().records if record[:2] not in damaged]

    def begin(self, step: int, metrics: dict[str, float]) -> Content:
        self._tidy(lambda: None)
        sequence = 1 + max((record.sequence for record in self.survey().records), default=0)
        self._mark(step)
        return {"run": {"step": step, "sequence": sequence, "metrics": encode(metrics, "metrics")}}

    def committed(self, step: int, tick: Tick) -> None:
        self._known.pop(self.path(step) / MANIFEST, None)
        local.remove(self._marker(step))
        local.sync_folder(self.root)
        for record in self.retention.expired(self.usable()):
            try:
                self._prune(record.step, tick)
            except OSError as error:
                warnings.warn(f"Could not remove the old checkpoint {self.path(record.step)}: {error}", stacklevel=2)

    def _prune(self, step: int, tick: Tick) -> None:
        folder = self.path(step)
        if folder.is_symlink():  # the user moved it elsewhere
            return
        self._mark(step)
        local.remove(folder / MANIFEST)
        local.sync_folder(folder)
        self._clear(step, tick)

    def _mark(self, step: int) -> None:
        folder = self.path(step)
        listed: set[Path] = set()
        with suppress(CheckpointDamagedError):
            manifest = Manifest.read(folder)
            listed = {manifest.path, *manifest.documents, *manifest.shards}
        staged = {path for path in _files(folder) if parse_staged(path.name)}
        foreign = [
            str(path.relative_to(folder)) for path in _files(folder) if path not in listed and path not in staged
        ]
        local.make_folder(self.root)
        local.remove(self._marker(step))
        local.write_bytes(self._marker(step), json.dumps({"keep": foreign}).encode())
        local.sync_folder(self.root)

    def _tidy(self, tick: Tick) -> None:
        for step in self._steps(r"\.{}\.pending"):
            self._clear(step, tick)

    def _clear(self, step: int, tick: Tick) -> None:
        """Remove what an unfinished save or removal left of a step, and then its marker."""
        folder, marker = self.path(step), self._marker(step)
        # A torn marker means that nothing was touched yet. Beside a damaged manifest, nothing is safe to judge.
        with suppress(CheckpointDamagedError), parsing(marker):
            keep = {folder / name for name in read_object(marker)["keep"]}
            manifest = Manifest.read(folder) if (folder / MANIFEST).exists() else None
            for path in _files(folder):
                staged = parse_staged(path.name)
                if manifest is not None and staged and staged[1] == manifest.save_id:
                    local.rename(path, path.with_name(staged[0]))
                elif path not in keep and (
                    manifest is None or staged or (_is_shard(path) and path not in manifest.shards)
                ):
                    local.remove(path)
                tick()
            for name, _, _ in os.walk(folder, topdown=False):
                local.remove_if_empty(Path(name))
            local.sync_folder(self.root)
        local.remove(marker)


def _files(folder: Path) -> list[Path]:
    return [Path(name, file) for name, _, files in os.walk(folder) for file in files]


def _is_shard(path: Path) -> bool:
    return any(Naming(kind).is_shard(path.name) for kind in KINDS)
