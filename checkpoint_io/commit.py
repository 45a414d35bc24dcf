"""The coordinator's changes to a checkpoint's folders, ordered so that a crash leaves all old or all new."""

import secrets
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from booster.checkpoint_io.documents import checksum, read_object, unseal
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError, listing
from booster.checkpoint_io.index import Receipt, listed_files
from booster.checkpoint_io.manifest import Manifest, is_committed
from booster.checkpoint_io.naming import MANIFEST, Target, parse_staged, staged_path
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.storage.lock import Lock

_RAW = ".raw"


class Transaction:
    """Nothing old is touched before `commit`: new shards get unused names, and files with fixed names are staged.

    With a `root`, the manifest there is the commit. Without, it is the renaming of the index or single file.
    """

    def __init__(self, targets: Sequence[Target], documents: Iterable[Path], root: Path | None) -> None:
        self.save_id = secrets.token_hex(8)
        self._targets, self._root = targets, root
        # In the order of their renaming: an entry appears only once its side files have.
        self._fixed = [*documents, *(target.entry for target in targets)]
        self._folders = list(dict.fromkeys(path.parent for path in self._fixed))
        self._lock: Lock | None = None
        self._new_folders: list[Path] = []
        self._new_files: list[Path] = []
        self._old_shards: list[Path] = []
        self._old_documents: list[Path] = []
        self._published = False

    def begin(self, patience: float, tick: Callable[[], None]) -> None:
        """Create the folders, keep other saves out of them, and clear away what dead saves left."""
        for folder in self._folders:
            self._new_folders += local.make_folder(folder)
        for path in self._fixed:
            if path.is_dir():
                raise CheckpointError(f"{path} is a folder, where a file is to be saved. Choose another path.")
        shared = self._root or next((target.folder for target in self._targets if target.naming), None)
        if shared is not None:
            self._lock, deadline = Lock(shared), time.monotonic() + patience
            while not self._lock.acquire():
                if time.monotonic() > deadline:
                    raise CheckpointError(f"Another job is saving into {shared}. Give each job its own folder.")
                tick()
                time.sleep(0.05)
        self._sweep_staged()
        for target in self._targets:
            self._survey(target)
        if self._root is not None and (self._root / MANIFEST).exists():
            self._survey_manifest(self._root)

    def _sweep_staged(self) -> None:
        ours = {*self._fixed, *(path for target in self._targets for path in _entries(target))}
        if self._root is not None:
            ours.add(self._root / MANIFEST)
        for folder in self._folders:
            namings = [target.naming for target in self._targets if target.naming and target.folder == folder]
            for name in local.names_in(folder):
                if (staged := parse_staged(name)) is None:
                    continue
                final = staged[0].removesuffix(_RAW)
                if folder / final in ours or any(naming.is_shard(final) for naming in namings):
                    if is_committed(folder / name, staged[1]):
                        local.rename(folder / name, folder / final)
                        local.sync_folder(folder)
                    else:
                        local.remove(folder / name)

    def _survey(self, target: Target) -> None:
        """Note the shards that this save replaces, and remove those that no index lists."""
        if target.naming is None:
            return
        listed: set[Path] = set()
        readable = True
        for entry in _entries(target):
            if entry.suffix == ".json" and entry.exists():
                try:
                    document = read_object(entry)
                    unseal(document, entry)
                    listed.update(listed_files(document, entry).values())
                except CheckpointDamagedError:
                    readable = False
        shards = {target.folder / name for name in local.names_in(target.folder) if target.naming.is_shard(name)}
        if readable:
            for path in shards - listed:
                local.remove(path)
        foreign = {path for path in listed if path.parent == target.folder and path.suffix in (".safetensors", ".bin")}
        self._old_shards += sorted(shards | foreign)

    def _survey_manifest(self, root: Path) -> None:
        try:
            old = Manifest.read(root)
        except CheckpointDamagedError:
            with suppress(CheckpointDamagedError):
                document = read_object(root / MANIFEST)
                if not document.keys() & {"booster", "booster_checksum"}:
                    raise CheckpointError(
                        f"{root / MANIFEST} is not Booster's, and would be overwritten. Choose another folder."
                    ) from None
            return
        real_root = root.resolve()

        def inside(path: Path) -> bool:  # a manifest from elsewhere could name any file through a link
            return path.parent.resolve().is_relative_to(real_root) and path != old.path

        documents = filter(inside, old.documents)
        self._old_documents = [path for final in documents for path in (final, staged_path(final, old.save_id))]
        self._old_shards += filter(inside, old.shards)

    def name_files(self, target: Target, number: int) -> list[Path]:
        """Where the ranks write a target's data files."""
        if target.naming is None or target.shard_bytes is None:
            paths = [staged_path(target.entry, self.save_id)]
        else:
            taken = set(local.names_in(target.folder))
            for generation in count(1):
                names = [
                    target.naming.shard(i + 1, number, generation, torch_format=target.torch_format)
                    for i in range(number)
                ]
                if taken.isdisjoint(names):
                    break
            paths = [target.folder / name for name in names]
        self._new_files += paths
        return paths

    def scratch_for(self, target: Target, path: Path) -> Path:
        """Where the tensors of a file in torch's format are assembled."""
        final = target.entry if target.shard_bytes is None else path
        self._new_files.append(staged_path(final.with_name(final.name + _RAW), self.save_id))
        return self._new_files[-1]

    def commit(self, documents: dict[Path, bytes], files: dict[Path, Receipt], content: dict[str, Any]) -> None:
        """Publish the durable `files` with their documents, and then remove what they replace."""
        unseen = [path for path, receipt in files.items() if not path.exists() or path.stat().st_size != receipt.size]
        if unseen:
            raise CheckpointError(
                f"The coordinator cannot see {listing(unseen, 4)}, which another rank wrote. Save to a folder that all "
                "ranks share."
            )
        if self._root is not None:
            receipts = {path: Receipt(len(data), checksum(data)) for path, data in documents.items()}
            manifest = Manifest(self._root, self.save_id, receipts, files, content)
            documents = {**documents, manifest.path: manifest.serialise()}
        for path, data in documents.items():
            self._new_files.append(staged_path(path, self.save_id))
            local.write_bytes(self._new_files[-1], data)
        self._sync()
        if self._root is None:
            phases = [self._fixed]
        elif any(path.exists() for path in (self._root / MANIFEST, *self._fixed)):
            phases = [[self._root / MANIFEST], self._fixed]
        else:
            phases = [self._fixed, [self._root / MANIFEST]]
        self._published = True
        for phase in phases:
            for path in phase:
                local.rename(staged_path(path, self.save_id), path)
            self._sync({path.parent for path in phase})
        self._retire(files)

    def _retire(self, files: dict[Path, Receipt]) -> None:
        for target in self._targets:
            # Readers take the first entry that exists. Going from the last, they see the old one until they see ours.
            for entry in reversed(_entries(target)):
                if entry != target.entry and entry.exists():
                    local.remove(entry)
                    local.sync_folder(target.folder)
        keep = {*files, *self._fixed}
        obsolete = [path for path in dict.fromkeys(self._old_documents + self._old_shards) if path not in keep]
        try:
            for path in obsolete:
                local.remove(path)
        except OSError as error:
            warnings.warn(f"The checkpoint is saved, but a file of the one before it stays: {error}", stacklevel=1)
        if self._root is not None:
            emptied = {folder for path in obsolete for folder in path.parents if self._root in folder.parents}
            for folder in sorted(emptied, reverse=True):
                local.remove_if_empty(folder)

    def _sync(self, folders: Iterable[Path] | None = None) -> None:
        for folder in sorted(self._folders if folders is None else folders):
            local.sync_folder(folder)

    def close(self) -> None:
        """Release the folder. If nothing was published, remove all that this save created."""
        if not self._published:
            for path in self._new_files:
                with suppress(OSError):
                    local.remove(path)
            for folder in reversed(self._new_folders):
                local.remove_if_empty(folder)
        if self._lock is not None:
            self._lock.release()


def _entries(target: Target) -> list[Path]:
    return [target.folder / name for name in target.naming.entries()] if target.naming else []
