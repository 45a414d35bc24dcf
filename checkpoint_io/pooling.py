"""The disks of all hosts as one folder, for the length of a load. What a rank's own lacks, it fetches from a peer."""

import errno
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from booster.checkpoint_io.disks import Sight, differing_paths, first_alike
from booster.checkpoint_io.documents import checksum, read_object, unseal
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError
from booster.checkpoint_io.naming import KINDS, MANIFEST, Naming, parse_staged
from booster.checkpoint_io.peer_reads import PeerReads
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.storage.url import Location, Status, Store, Url
from booster.checkpoint_io.team import Team

MAX_FILES = 1_000_000
_SAMPLE = 4096
_ABOVE = ("",) * 4
"""Stands for the folders around the path, whose names may differ between hosts. One of them may have its manifest."""

Parts = tuple[str, ...]


class _Copy(NamedTuple):
    """A file on one disk."""

    size: int
    fingerprint: str
    """Of its first and last bytes, where Booster's files have their checksums."""
    sound: bool
    """False for a document that fails its own checksum."""
    time: float


class _File(NamedTuple):
    size: int
    holders: list[int]
    """The disks with the newest version, each by its first rank."""
    contested: bool


class _Catalogue(NamedTuple):
    files: dict[Parts, _File]
    disks: list[int]
    """That of each rank."""


def pool_disks(team: Team, path: Location) -> "Pool | None":
    """Every rank calls it. None if all see the same at this path, or were not given the same one."""
    checkpoint = path.parent if path.name == MANIFEST else path
    disks: list[int] = []

    def compare(seen: list[tuple[Sight, str]]) -> list[bool | None]:
        sights, names = [sight for sight, _ in seen], {name for _, name in seen}
        disks.extend(first_alike(sights))
        useful = any(disks) and len(names) == 1 and not differing_paths(sights)
        return [disk == rank if useful else None for rank, disk in enumerate(disks)]

    first = team.lead(team.run(lambda: (Sight.of(checkpoint, team.rank), checkpoint.name)), compare)
    if first is None or not isinstance(checkpoint, Path):
        return None
    found = team.run(lambda: dict(_take_stock(checkpoint, team)) if first else None)
    catalogue = team.lead(found, lambda stocks: [_merge(stocks, disks)] * team.size)
    return catalogue and Pool(team, checkpoint.parent, _ABOVE + path.parts[len(checkpoint.parent.parts) :], catalogue)


def _locate(base: Path, parts: Parts) -> Path:
    depth = parts.count("")
    folders = [base, *base.parents]
    return folders[min(len(_ABOVE) - depth, len(folders) - 1)].joinpath(*parts[depth:])


def _take_stock(path: Path, team: Team) -> Iterator[tuple[Parts, _Copy]]:
    """All below a folder. For a file, all beside it, as it may be an index."""
    below = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    beside = (path.parent / name for name in local.names_in(path.parent))
    members = (_ABOVE + file.parts[len(path.parent.parts) :] for file in (below if path.is_dir() else beside))
    manifests = ((*_ABOVE[:depth], MANIFEST) for depth in range(len(_ABOVE) + 1))
    for parts in chain(manifests, islice(members, MAX_FILES)):
        team.tick()
        with suppress(OSError, CheckpointError):  # a folder, or a file that is of no use here
            size = local.file_size(file := _locate(path.parent, parts))
            ends = local.read_range(file, 0, _SAMPLE) + local.read_range(file, max(0, size - _SAMPLE), _SAMPLE)
            yield parts, _Copy(size, checksum(ends), _is_sound(file), file.stat().st_mtime)


def _is_sound(file: Path) -> bool:
    try:
        if file.suffix in (".json", ""):
            unseal(read_object(file), file)
    except CheckpointDamagedError:
        return False
    return True


def _merge(stocks: list[dict[Parts, _Copy] | None], disks: list[int]) -> _Catalogue | None:
    """Where disks differ, a host has missed a save or a crash has cut one short, and the newest version counts."""
    copies: dict[Parts, dict[int, _Copy]] = defaultdict(dict)
    for rank, stock in enumerate(stocks):
        for parts, copy in (stock or {}).items():
            copies[parts][rank] = copy
    files, entries = {}, defaultdict(list)
    for parts, held in copies.items():
        newest = max(held.values(), key=lambda copy: (copy.sound, copy.time))
        holders = [rank for rank, copy in held.items() if copy[:3] == newest[:3]]
        files[parts] = _File(newest.size, holders, len(holders) < len(held))
        for naming in filter(None, (Naming.of_entry(kind, parts[-1]) for kind in KINDS)):
            entries[parts[:-1], naming].append((newest.time, parts))
    count = len(set(disks))
    if all(len(file.holders) == count for file in files.values()):
        return None
    for rivals in entries.values():  # a single file and an index, say, from different saves
        latest = max(rivals)[1]
        for _, parts in rivals:
            if set(files[parts].holders).isdisjoint(files[latest].holders):
                del files[parts]
                files[latest] = files[latest]._replace(contested=True)
    return _Catalogue(files, disks)


class Pool(Store):
    def __init__(self, team: Team, base: Path, parts: Parts, catalogue: _Catalogue) -> None:
        self._team, self._base, self._files = team, base, catalogue.files
        self._disk = catalogue.disks[team.rank]
        self._ranks: dict[int, list[int]] = defaultdict(list)
        for rank, disk in enumerate(catalogue.disks):
            self._ranks[disk].append(rank)
        self._numbers = {parts: number for number, parts in enumerate(self._files)}
        self._peers = PeerReads(team, [_locate(base, parts) for parts in self._files])
        self._folders: dict[Parts, dict[str, Status | None]] = defaultdict(dict)
        for name, file in self._files.items():
            for depth in range(len(name)):
                self._folders[name[:depth]][name[depth]] = Status(file.size) if depth == len(name) - 1 else None
        self.path = Url(self, parts)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """All ranks enter and leave it together."""
        own = self.path.parts[: len(_ABOVE) + 1]
        names = [parts for parts, file in self._files.items() if file.contested and parts[: len(own)] == own]
        names = [parts for parts in names if not parse_staged(parts[-1])]
        if names and self._team.is_coordinator:
            warnings.warn(
                f"The hosts hold different versions of {self.show(min(names, key=len))}. The newest is loaded.",
                stacklevel=2,
            )
        with self._peers.serving():
            yield

    def show(self, parts: Parts) -> str:
        return str(_locate(self._base, parts))

    def status(self, url: Url) -> Status | None:
        return Status(self._files[url.parts].size) if url.parts in self._files else None

    def entries(self, folder: Url) -> dict[str, Status | None]:
        return self._folders.get(folder.parts, {})

    def local(self, url: Url) -> Path | None:
        here = url.parts in self._files and self._disk in self._files[url.parts].holders
        return _locate(self._base, url.parts) if here else None

    def read_into(self, url: Url, start: int, buffer: memoryview) -> int:
        if (file := self._files.get(url.parts)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))
        # Readers are spread over the disks that have the file, and over the ranks of each.
        turn, holder = divmod(self._team.rank, len(file.holders))
        ranks, length = self._ranks[file.holders[holder]], max(0, min(len(buffer), file.size - start))
        self._peers.read(ranks[turn % len(ranks)], self._numbers[url.parts], start, buffer[:length])
        return length
