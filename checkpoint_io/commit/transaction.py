"""The changes to a checkpoint's folders on one disk, ordered so that a crash leaves all old or all new."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from booster.checkpoint_io.commit.recovery import recover
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError, join_truncated
from booster.checkpoint_io.formats.atomic_rename import COPY_MARKER, publish
from booster.checkpoint_io.formats.checksummed_json import read_object, verify_document
from booster.checkpoint_io.formats.filenames import MANIFEST, SAVE_LOCK, SaveTarget, parse_temp_name, temp_path
from booster.checkpoint_io.formats.index import FileInfo, listed_files
from booster.checkpoint_io.formats.manifest import Manifest, is_committed
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import FileStat, OnProgress
from booster.checkpoint_io.storage.lock import FileLock
from booster.checkpoint_io.storage.remote import Location

SCRATCH = ".raw"
"""The suffix of a temporary file that is never published."""


class FolderState(NamedTuple):
    """What a save finds in its folders."""

    existing_names: list[set[str]]
    """The names in each target's folder."""
    sequential: bool
    """Files must be written from start to end."""


class Transaction:
    """Nothing old is touched before `publish`: new shards get unused names, and other files get temporary ones.

    With a `root`, the commit is the publishing of its manifest. Without one, it is that of the index or single file.
    """

    def __init__(
        self,
        save_id: str,
        targets: Sequence[SaveTarget],
        documents: Iterable[Location],
        root: Location | None,
        on_progress: OnProgress,
    ) -> None:
        self._id, self._targets, self._root, self._on_progress = save_id, targets, root, on_progress
        # The files with fixed names, in the order of publishing: an entry point appears after its side files.
        self._fixed = [*documents, *(target.entry for target in targets)]
        self._folders = list(dict.fromkeys(path.parent for path in self._fixed))
        self._manifests = [] if root is None else [root / MANIFEST]
        self._listed: dict[Location, dict[str, bool]] = {}
        self._lock: FileLock | None = None
        self._new_folders: list[Location] = []
        self.new_files: list[Location] = []
        """What to remove if the save fails."""
        self._old_shards: list[Location] = []
        self._old_documents: list[Location] = []
        self._publish_order: list[list[Location]] = []
        self._direct_writes: dict[Location, bytes] = {}
        self._entries_before: dict[Location, FileStat | None] = {}
        self._only_disk, self._keep_files = True, False

    def _for_each(self, function: Callable[[Location], object], paths: Iterable[Location]) -> None:
        def do(path: Location) -> None:
            function(path)
            self._on_progress()

        fs.map_requests(self._folders[0], do, paths)

    def _list(self) -> None:
        self._for_each(lambda folder: self._listed.update({folder: fs.scandir(folder)}), self._folders)

    def _was_there(self, path: Location) -> bool:
        return path.name in self._listed[path.parent]

    def begin(self, timeout: float, *, only_disk: bool) -> FolderState:
        """Create the folders, keep other saves out of them, and clear away what killed saves left.

        Shards that no index here lists are removed only on the `only_disk`. Another disk may have committed them.
        """
        for folder in self._folders:
            self._new_folders += fs.make_folder(folder)
        shared = self._root or next((target.folder for target in self._targets if target.file_names), None)
        if shared is not None and (local := fs.local_path(shared)) is not None:
            # A host's own disk may in truth be shared with another leader's, who must not be locked out.
            self._lock = FileLock(local / SAVE_LOCK, temporary=True) if only_disk else FileLock(local)
            if not self._lock.acquire(self._on_progress, timeout):
                raise CheckpointError(f"Another job is saving into {shared}. Give each job its own folder.")
        base = self._root or self._folders[0]
        jobs: list[Callable[[], None]] = [self._list, partial(fs.backend(base).abort_uploads, base, self._is_ours)]
        fs.map_requests(base, lambda job: job(), jobs)
        for path in self._fixed:
            # A listing does not follow links, so a local path is checked itself.
            if self._listed[path.parent].get(path.name) or (not fs.is_remote(path) and path.is_dir()):
                raise CheckpointError(f"{path} is a folder, where a file is to be saved. Choose another path.")
        found = (folder / name for folder in self._folders for name in self._listed[folder] if parse_temp_name(name))
        if recover(filter(self._is_ours, found), is_committed, self._on_progress):
            self._list()
        self._only_disk = only_disk
        self._entries_before = {} if only_disk else {each.entry: fs.stat(each.entry) for each in self._targets}
        for target in self._targets:
            self._find_old_shards(target, remove_orphans=only_disk)
        if self._root is not None and self._was_there(self._root / MANIFEST):
            self._find_old_checkpoint(self._root)
        names = [set(self._listed[target.folder]) for target in self._targets]
        probe = temp_path(self._fixed[-1].with_name(self._fixed[-1].name + SCRATCH), self._id)
        return FolderState(names, bool(self._targets) and fs.backend(probe).needs_sequential_writes(probe))

    def _is_ours(self, path: Location) -> bool:
        """Whether the file has a name that a save to these targets could have created."""
        final = path
        if parsed := parse_temp_name(path.name):
            final = path.with_name(parsed[0].removesuffix(SCRATCH).removesuffix(COPY_MARKER) or path.name)
        beside = [target for target in self._targets if target.folder == path.parent]
        return (
            final in (*self._fixed, *self._manifests)
            or any(final in _entry_points(target) for target in beside)
            or any(_is_shard(target, final.name) for target in beside)
        )

    def _find_old_shards(self, target: SaveTarget, *, remove_orphans: bool) -> None:
        """Note the shards that this save replaces, and remove those that no index lists."""
        if target.file_names is None:
            return
        listed: set[Location] = set()
        for entry in _entry_points(target):
            if entry.suffix == ".json" and self._was_there(entry):
                try:
                    document = read_object(entry)
                    verify_document(document, entry)
                    listed.update(listed_files(document, entry).values())
                except CheckpointDamagedError:
                    remove_orphans = False
        shards = {target.folder / name for name in self._listed[target.folder] if _is_shard(target, name)}
        if remove_orphans:
            self._for_each(fs.remove, shards - listed)
            for path in shards - listed:
                del self._listed[target.folder][path.name]
        foreign = {path for path in listed if path.parent == target.folder and path.suffix in (".safetensors", ".bin")}
        self._old_shards += sorted(shards | foreign, key=str)

    def _find_old_checkpoint(self, root: Location) -> None:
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

        def inside(path: Location) -> bool:  # A manifest from elsewhere could name any file through a link.
            return path.parent.resolve().parts[: len(real_root)] == real_root and path != old.path

        documents = filter(inside, old.documents)
        self._old_documents = [path for final in documents for path in (final, temp_path(final, old.save_id))]
        self._old_shards += filter(inside, old.shards)

    def prepare(self, documents: dict[Location, bytes], files: dict[Location, FileInfo]) -> None:
        """Make everything durable except the commit itself. `files` are those that ranks have written to this disk."""
        sizes = fs.existing_sizes(files)
        if unseen := [path for path, info in files.items() if sizes.get(path) != info.size]:
            raise CheckpointError(
                f"The coordinator cannot see {join_truncated(unseen, 4)}, which another rank wrote. Save to a folder "
                "that all ranks share, or that all ranks of each host do."
            )
        # A single file is on the disk of rank 0 alone.
        self._fixed = [path for path in self._fixed if path in documents or temp_path(path, self._id) in files]
        self.new_files = [*files, *(temp_path(path, self._id) for path in documents)]
        # Even if this disk is empty, another may hold a checkpoint that the new documents must not be mixed with.
        empty = self._only_disk and not any(map(self._was_there, (*self._manifests, *self._fixed)))
        # Over an old checkpoint the manifest goes first, and tells readers to use the other files' temporary names.
        if empty or not self._manifests:
            self._publish_order = [self._fixed, self._manifests]
        else:
            self._publish_order = [self._manifests, self._fixed]
        if fs.backend(self._folders[0]).atomic_writes:
            # Writes are atomic here, so the commit and the files before it need no temporary names.
            direct = self._manifests if self._publish_order[0] is self._manifests else documents
            self._direct_writes = {path: documents[path] for path in direct}
        temporary = [path for path in documents if path not in self._direct_writes]
        self._for_each(lambda path: fs.write_bytes(temp_path(path, self._id), documents[path]), temporary)
        self._sync(self._folders)

    def keep_files(self) -> None:
        """From now on a failure leaves the new files, as the commit may have happened."""
        self._keep_files = True

    def publish(self) -> None:
        def publish_file(path: Location) -> None:
            if path in self._direct_writes:
                fs.write_bytes(path, self._direct_writes[path])
            else:
                publish(path, self._id, self._on_progress)

        entries = {target.entry for target in self._targets}
        for group in self._publish_order:
            self._for_each(publish_file, [path for path in group if path not in entries])
            self._for_each(publish_file, [path for path in group if path in entries])
            self._sync({path.parent for path in group})

    def remove_replaced(self) -> None:
        """Remove what the published files replace."""
        keep = {*self.new_files, *self._fixed}
        for target in self._targets:
            # Readers take the first entry point that exists. Removing from the last, they see the old or the new.
            for entry in reversed(_entry_points(target) or [target.entry]):
                # If this disk only seemed separate from that of rank 0, this may be the file just published.
                replaced = entry in self._entries_before and self._entries_before[entry] != fs.stat(entry)
                if entry not in keep and self._was_there(entry) and not replaced:
                    fs.remove(entry)
                    fs.sync_folder(target.folder)
        obsolete = [path for path in dict.fromkeys(self._old_documents + self._old_shards) if path not in keep]
        try:
            self._for_each(fs.remove, obsolete)
        except fs.FAILURES as error:
            warnings.warn(f"The checkpoint is saved, but a file of the one before it stays: {error}", stacklevel=1)
        if self._root is not None:
            emptied = {folder for path in obsolete for folder in path.parents if self._root in folder.parents}
            for folder in sorted(emptied, key=str, reverse=True):
                fs.remove_if_empty(folder)

    def _sync(self, folders: Iterable[Location]) -> None:
        for folder in sorted(folders, key=str):
            fs.sync_folder(folder)

    def close(self) -> None:
        """Release the folder. If nothing was published, remove all that this save created."""

        def remove(path: Location) -> None:
            with suppress(OSError):
                fs.remove(path)

        try:
            if not self._keep_files:
                with suppress(CheckpointError):  # If the storage is out of reach, the next save cleans up.
                    self._for_each(remove, self.new_files)
        finally:
            if self._lock is not None:
                self._lock.release()
        for folder in () if self._keep_files else reversed(self._new_folders):
            fs.remove_if_empty(folder)


def _entry_points(target: SaveTarget) -> list[Location]:
    return [target.folder / name for file_names in target.all_file_names for name in file_names.entries()]


def _is_shard(target: SaveTarget, name: str) -> bool:
    return any(file_names.is_shard(name) for file_names in target.all_file_names)
