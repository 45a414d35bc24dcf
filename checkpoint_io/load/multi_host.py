"""A backend that shows the disks of all hosts as one during a load. A rank reads missing files from its peers."""

import errno
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.topology import PathIdentity, differing_paths, leaders_by_file_id
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError
from booster.checkpoint_io.formats.checksummed_json import checksum, read_object, verify_document
from booster.checkpoint_io.formats.filenames import KINDS, MANIFEST, FileNames, checkpoint_root, parse_temp_name
from booster.checkpoint_io.load.peer_reads import PeerReads
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import FileStat
from booster.checkpoint_io.storage.remote import Location, RemoteBackend, Url

MAX_FILES = 1_000_000
_SAMPLE = 4096
_ABOVE = ("",) * 4
"""Placeholders for the folders above the path, whose names may differ between hosts. One may hold its manifest."""

Parts = tuple[str, ...]


class _Copy(NamedTuple):
    """A file on one disk."""

    size: int
    fingerprint: str
    """A hash of its first and last bytes, where Booster's files have their checksums."""
    intact: bool
    """False for a document that fails its own checksum."""
    time: float


class _File(NamedTuple):
    size: int
    holders: list[int]
    """The disks with the newest version, each named by its lowest rank."""
    has_conflict: bool


class _Catalogue(NamedTuple):
    files: dict[Parts, _File]
    disks: list[int]
    """Each rank's disk, named by its lowest rank."""


def combine_host_disks(comm: Communicator, path: Location) -> "MultiHostBackend | None":
    """Every rank calls it. Returns None if all ranks see the same files at this path, or were given different paths."""
    checkpoint = checkpoint_root(path)
    with comm.sharing_errors():
        seen = comm.gather((PathIdentity.of(checkpoint, comm.rank), checkpoint.name))
        identities = [identity for identity, _ in seen]
        disks = leaders_by_file_id(identities)
        combinable = any(disks) and len({name for _, name in seen}) == 1 and not differing_paths(identities)
        leader = comm.scatter([disk if combinable else None for disk in disks])
        if leader is None or (local := fs.local_path(checkpoint)) is None:
            return None
        listings = comm.gather(dict(_list_files(local, comm)) if leader == comm.rank else {})
        catalogue = comm.broadcast(_merge(listings, disks))
    if catalogue is None:
        return None
    return MultiHostBackend(comm, local.parent, _ABOVE + path.parts[len(local.parent.parts) :], catalogue)


def _locate(base: Path, parts: Parts) -> Path:
    depth = parts.count("")
    folders = [base, *base.parents]
    return folders[min(len(_ABOVE) - depth, len(folders) - 1)].joinpath(*parts[depth:])


def _list_files(path: Path, comm: Communicator) -> Iterator[tuple[Parts, _Copy]]:
    """The files below a folder. For a file, those beside it, since it may be an index."""
    below = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    beside = (path.parent / name for name in fs.listdir(path.parent))
    members = (_ABOVE + file.parts[len(path.parent.parts) :] for file in (below if path.is_dir() else beside))
    manifests = ((*_ABOVE[:depth], MANIFEST) for depth in range(len(_ABOVE) + 1))
    for parts in chain(manifests, islice(members, MAX_FILES)):
        comm.on_progress()
        with suppress(OSError, CheckpointError):  # Folders and unreadable files are left out.
            size = fs.file_size(file := _locate(path.parent, parts))
            ends = fs.read_range(file, 0, _SAMPLE) + fs.read_range(file, max(0, size - _SAMPLE), _SAMPLE)
            yield parts, _Copy(size, checksum(ends), _is_intact(file), file.stat().st_mtime)


def _is_intact(file: Path) -> bool:
    try:
        if file.suffix in (".json", ""):
            verify_document(read_object(file), file)
    except CheckpointDamagedError:
        return False
    return True


def _merge(listings: list[dict[Parts, _Copy]], disks: list[int]) -> _Catalogue | None:
    """Combine the disks' files. If a host has missed a save, or a crash has cut one short, the newest version wins."""
    copies: dict[Parts, dict[int, _Copy]] = defaultdict(dict)
    for rank, listing in enumerate(listings):
        for parts, copy in listing.items():
            copies[parts][rank] = copy
    files, entries = {}, defaultdict(list)
    for parts, held in copies.items():
        newest = max(held.values(), key=lambda copy: (copy.intact, copy.time))
        holders = [rank for rank, copy in held.items() if copy[:3] == newest[:3]]
        files[parts] = _File(newest.size, holders, len(holders) < len(held))
        for file_names in filter(None, (FileNames.of_entry(kind, parts[-1]) for kind in KINDS)):
            entries[parts[:-1], file_names].append((newest.time, parts))
    count = len(set(disks))
    if all(len(file.holders) == count for file in files.values()):
        return None
    # Different saves may have left a single file on one disk and an index on another.
    for alternatives in entries.values():
        latest = max(alternatives)[1]
        for _, parts in alternatives:
            if set(files[parts].holders).isdisjoint(files[latest].holders):
                del files[parts]
                files[latest] = files[latest]._replace(has_conflict=True)
    return _Catalogue(files, disks)


class MultiHostBackend(RemoteBackend):
    def __init__(self, comm: Communicator, base: Path, parts: Parts, catalogue: _Catalogue) -> None:
        self._comm, self._base, self._files = comm, base, catalogue.files
        self._disk = catalogue.disks[comm.rank]
        self._ranks: dict[int, list[int]] = defaultdict(list)
        for rank, disk in enumerate(catalogue.disks):
            self._ranks[disk].append(rank)
        self._numbers = {parts: number for number, parts in enumerate(self._files)}
        self._peers = PeerReads(comm, [_locate(base, parts) for parts in self._files])
        self._folders: dict[Parts, dict[str, FileStat | None]] = defaultdict(dict)
        for name, file in self._files.items():
            for depth in range(len(name)):
                self._folders[name[:depth]][name[depth]] = FileStat(file.size) if depth == len(name) - 1 else None
        self.path = Url(self, parts)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Serve this host's files to the other ranks. All ranks enter and leave the block together."""
        own = self.path.parts[: len(_ABOVE) + 1]
        names = [parts for parts, file in self._files.items() if file.has_conflict and parts[: len(own)] == own]
        names = [parts for parts in names if not parse_temp_name(parts[-1])]
        if names and self._comm.is_coordinator:
            warnings.warn(
                f"The hosts hold different versions of {self.show(min(names, key=len))}. The newest is loaded.",
                stacklevel=2,
            )
        with self._peers.serving():
            yield

    def show(self, parts: Parts) -> str:
        return str(_locate(self._base, parts))

    def stat(self, path: Url) -> FileStat | None:
        return FileStat(self._files[path.parts].size) if path.parts in self._files else None

    def list_folder(self, folder: Url) -> dict[str, FileStat | None]:
        return self._folders.get(folder.parts, {})

    def local_path(self, path: Url) -> Path | None:
        here = path.parts in self._files and self._disk in self._files[path.parts].holders
        return _locate(self._base, path.parts) if here else None

    def read_range(self, path: Url, start: int, length: int) -> bytes:
        local = self.local_path(path)
        return super().read_range(path, start, length) if local is None else fs.read_range(local, start, length)

    def read_into(self, path: Url, start: int, buffer: memoryview) -> int:
        if (file := self._files.get(path.parts)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        # Readers are spread over the disks that have the file, and over the ranks of each.
        turn, holder = divmod(self._comm.rank, len(file.holders))
        ranks, length = self._ranks[file.holders[holder]], max(0, min(len(buffer), file.size - start))
        self._peers.read(ranks[turn % len(ranks)], self._numbers[path.parts], start, buffer[:length])
        return length
