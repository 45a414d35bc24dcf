"""The changes to a checkpoint's folders on one disk or store, ordered so that a crash leaves all old or all new."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from booster.checkpoint_io.documents import read_object, unseal
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError, listing
from booster.checkpoint_io.index import Receipt, listed_files
from booster.checkpoint_io.manifest import Manifest, is_committed
from booster.checkpoint_io.naming import MANIFEST, Target, parse_staged, staged_path
from booster.checkpoint_io.staging import MARK, interrupted, publish
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.lock import Lock
from booster.checkpoint_io.storage.url import Location, Status

SCRATCH = ".raw"


class Ground(NamedTuple):
    """What a save finds in its folders."""

    taken: list[set[str]]
    """The names in each target's folder."""
    in_order: bool
    """Files must be written from start to end."""


class Transaction:
    """Nothing old is touched before `publish`: new shards get unused names, and files with fixed names are staged.

    With a `root`, the manifest there is the commit. Without, it is the publishing of the index or single file.
    """

    def __init__(
        self,
        save_id: str,
        targets: Sequence[Target],
        documents: Iterable[Location],
        root: Location | None,
        tick: Callable[[], None],
    ) -> None:
        self._id, self._targets, self._root, self._tick = save_id, targets, root, tick
        # In the order of their publishing: an entry appears only once its side files have.
        self._fixed = [*documents, *(target.entry for target in targets)]
        self._folders = list(dict.fromkeys(path.parent for path in self._fixed))
        self._manifests = [] if root is None else [root / MANIFEST]
        self._listed: dict[Location, dict[str, bool]] = {}
        self._lock: Lock | None = None
        self._new_folders: list[Location] = []
        self.new_files: list[Location] = []
        """What to remove if the save fails."""
        self._old_shards: list[Location] = []
        self._old_documents: list[Location] = []
        self._phases: list[list[Location]] = []
        self._unwritten: dict[Location, bytes] = {}
        self._entries_before: dict[Location, Status | None] = {}
        self._alone, self._published = True, False

    def _each(self, function: Callable[[Location], object], paths: Iterable[Location]) -> None:
        def do(path: Location) -> None:
            function(path)
            self._tick()

        access.each(self._folders[0], do, paths)

    def _list(self) -> None:
        self._each(lambda folder: self._listed.update({folder: access.kinds_in(folder)}), self._folders)

    def _was_there(self, path: Location) -> bool:
        return path.name in self._listed[path.parent]

    def begin(self, patience: float, *, alone: bool) -> Ground:
        """Create the folders, keep other saves out of them, and clear away what dead saves left.

        Unless this disk is `alone`, shards that no index here lists may belong to a save that another has committed.
        """
        for folder in self._folders:
            self._new_folders += access.make_folder(folder)
        shared = self._root or next((target.folder for target in self._targets if target.naming), None)
        if isinstance(shared, Path):
            self._lock = Lock(shared)
            if not self._lock.acquire(self._tick, patience):
                raise CheckpointError(f"Another job is saving into {shared}. Give each job its own folder.")
        base = self._root or self._folders[0]
        jobs: list[Callable[[], None]] = [self._list, partial(access.abort_uploads, base, self._is_ours)]
        access.each(base, lambda job: job(), jobs)
        for path in self._fixed:
            if path.is_dir() if isinstance(path, Path) else self._listed[path.parent].get(path.name):
                raise CheckpointError(f"{path} is a folder, where a file is to be saved. Choose another path.")
        self._sweep_staged()
        self._alone = alone
        self._entries_before = {} if alone else {each.entry: access.status(each.entry) for each in self._targets}
        for target in self._targets:
            self._survey(target, tidy=alone)
        if self._root is not None and self._was_there(self._root / MANIFEST):
            self._survey_manifest(self._root)
        taken = [set(self._listed[target.folder]) for target in self._targets]
        probe = staged_path(self._fixed[-1].with_name(self._fixed[-1].name + SCRATCH), self._id)
        return Ground(taken, bool(self._targets) and access.writes_in_order(probe))

    def _is_ours(self, path: Location) -> bool:
        """Whether a save like this one writes such a file."""
        name = staged[0].removesuffix(SCRATCH).removesuffix(MARK) if (staged := parse_staged(path.name)) else None
        final = path.with_name(name) if name else path
        beside = [target for target in self._targets if target.folder == path.parent]
        return (
            final in (*self._fixed, *self._manifests)
            or any(final in _entries(target) for target in beside)
            or any(target.naming.is_shard(final.name) for target in beside if target.naming)
        )

    def _sweep_staged(self) -> None:
        copies = [
            (folder / name, save_id)
            for folder in self._folders
            for name, save_id in interrupted(self._listed[folder]).items()
            if self._is_ours(folder / name)
        ]
        for path, save_id in copies:
            publish(path, save_id, self._tick)
        if copies:
            self._list()
        staged = [
            (folder / name, *parsed)
            for folder in self._folders
            for name in sorted(self._listed[folder])
            if (parsed := parse_staged(name)) and self._is_ours(folder / name)
        ]
        for path, final, save_id in staged:
            if is_committed(path, save_id):
                publish(path.with_name(final), save_id, self._tick)
                access.sync_folder(path.parent)
            else:
                access.remove(path)
        if staged:
            self._list()

    def _survey(self, target: Target, *, tidy: bool) -> None:
        """Note the shards that this save replaces, and remove those that no index lists."""
        if target.naming is None:
            return
        listed: set[Location] = set()
        for entry in _entries(target):
            if entry.suffix == ".json" and self._was_there(entry):
                try:
                    document = read_object(entry)
                    unseal(document, entry)
                    listed.update(listed_files(document, entry).values())
                except CheckpointDamagedError:
                    tidy = False
        shards = {target.folder / name for name in self._listed[target.folder] if target.naming.is_shard(name)}
        if tidy:
            self._each(access.remove, shards - listed)
            for path in shards - listed:
                del self._listed[target.folder][path.name]
        foreign = {path for path in listed if path.parent == target.folder and path.suffix in (".safetensors", ".bin")}
        self._old_shards += sorted(shards | foreign, key=str)

    def _survey_manifest(self, root: Location) -> None:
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
        real_root = root.resolve().parts

        def inside(path: Location) -> bool:  # a manifest from elsewhere could name any file through a link
            return path.parent.resolve().parts[: len(real_root)] == real_root and path != old.path

        documents = filter(inside, old.documents)
        self._old_documents = [path for final in documents for path in (final, staged_path(final, old.save_id))]
        self._old_shards += filter(inside, old.shards)

    def stage(self, documents: dict[Location, bytes], files: dict[Location, Receipt]) -> None:
        """Make all durable but the commit itself. `files` are those that ranks have written to this disk."""
        sizes = access.sizes_of(files)
        if unseen := [path for path, receipt in files.items() if sizes[path] != receipt.size]:
            raise CheckpointError(
                f"The coordinator cannot see {listing(unseen, 4)}, which another rank wrote. Save to a folder that all "
                "ranks share, or that all ranks of each host do."
            )
        # A single file is on the disk of rank 0 alone.
        self._fixed = [path for path in self._fixed if path in documents or staged_path(path, self._id) in files]
        self.new_files = [*files, *(staged_path(path, self._id) for path in documents)]
        # Even if this disk is empty, another may hold a checkpoint that the new documents must not be mixed with.
        empty = self._alone and not any(map(self._was_there, (*self._manifests, *self._fixed)))
        if empty or not self._manifests:
            self._phases = [self._fixed, self._manifests]
        else:
            self._phases = [self._manifests, self._fixed]
        if access.is_atomic_store(self._folders[0]):
            # What comes before the commit, and the commit itself, can go straight to their names.
            direct = self._manifests if self._phases[0] is self._manifests else documents
            self._unwritten = {path: documents[path] for path in direct}
        staged = [path for path in documents if path not in self._unwritten]
        self._each(lambda path: access.write_bytes(staged_path(path, self._id), documents[path]), staged)
        self._sync(self._folders)

    def keep(self) -> None:
        """From now on a failure leaves the new files, as the commit may have happened."""
        self._published = True

    def publish(self) -> None:
        def one(path: Location) -> None:
            if path in self._unwritten:
                access.write_bytes(path, self._unwritten[path])
            else:
                publish(path, self._id, self._tick)

        entries = {target.entry for target in self._targets}
        for phase in self._phases:
            self._each(one, [path for path in phase if path not in entries])
            self._each(one, [path for path in phase if path in entries])
            self._sync({path.parent for path in phase})

    def retire(self) -> None:
        """Remove what the published files replace."""
        keep = {*self.new_files, *self._fixed}
        for target in self._targets:
            # Readers take the first entry that exists. Going from the last, they see the old one until they see ours.
            for entry in reversed(_entries(target) or [target.entry]):
                # If this disk is that of rank 0 after all, the entry may be the one that was just published.
                replaced = entry in self._entries_before and self._entries_before[entry] != access.status(entry)
                if entry not in keep and self._was_there(entry) and not replaced:
                    access.remove(entry)
                    access.sync_folder(target.folder)
        obsolete = [path for path in dict.fromkeys(self._old_documents + self._old_shards) if path not in keep]
        try:
            self._each(access.remove, obsolete)
        except access.FAILURES as error:
            warnings.warn(f"The checkpoint is saved, but a file of the one before it stays: {error}", stacklevel=1)
        if self._root is not None:
            emptied = {folder for path in obsolete for folder in path.parents if self._root in folder.parents}
            for folder in sorted(emptied, key=str, reverse=True):
                access.remove_if_empty(folder)

    def _sync(self, folders: Iterable[Location]) -> None:
        for folder in sorted(folders, key=str):
            access.sync_folder(folder)

    def close(self) -> None:
        """Release the folder. If nothing was published, remove all that this save created."""

        def remove(path: Location) -> None:
            with suppress(OSError):
                access.remove(path)

        if not self._published:
            with suppress(CheckpointError):  # the store is out of reach, and the next save will tidy up
                self._each(remove, self.new_files)
            for folder in reversed(self._new_folders):
                access.remove_if_empty(folder)
        if self._lock is not None:
            self._lock.release()


def _entries(target: Target) -> list[Location]:
    return [target.folder / name for name in target.naming.entries()] if target.naming else []
