"""Sharing a file with an earlier checkpoint instead of writing it again.

Each rank hashes its own pieces of the files that may be unchanged, so nothing is sent. The sum of those hashes is a
file's fingerprint, which the manifest keeps for the next save.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from xxhash import xxh3_128_intdigest

from booster.checkpoint_io.buffers import WINDOW, is_raw, memory_at
from booster.checkpoint_io.documents import parse_member, parsing
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError
from booster.checkpoint_io.geometry import Box, range_boxes
from booster.checkpoint_io.index import Receipt
from booster.checkpoint_io.manifest import Manifest
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.read import SafetensorsFile
from booster.checkpoint_io.shares import FileKey, FilePlan, PieceKey, Share
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.paged import releasing
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.workers import Job, Worker, run_jobs, threads_for

FINGERPRINTS = "fingerprints"
"""The manifest's field."""
UNREADABLE = (OSError, CheckpointError)
"""No trouble with an earlier checkpoint may stop a save. Writing afresh will show a fault that concerns the new one."""


@dataclass
class History:
    """What one rank has seen of a run's still tensors. Sets are known by their folders."""

    hashes: dict[tuple[str, str, Box], int] = field(default_factory=dict)
    restless: set[tuple[str, str]] = field(default_factory=set)
    """Those that have changed after all. All ranks know the same."""


def link_if_intact(old: Location, new: Location, receipt: Receipt, tick: Callable[[], None]) -> bool:
    """Give a shard a second name, and read it through under that one. If this returns False, there is no `new`."""
    try:
        if not access.link(old, new, tick):
            return False
        run_jobs([SafetensorsFile(new, receipt).checks()], (), tick, threads_for(new))
    except UNREADABLE as error:
        access.remove(new)
        if isinstance(error, CheckpointDamagedError):
            why = str(error).replace(str(new), str(old)).partition(". Load an earlier")[0]
            why += ", as are the checkpoints that share it"
        else:
            why = f"{old} cannot be shared ({str(error).rstrip('.')})"
        warnings.warn(f"{why}. The new checkpoint gets a fresh copy.", stacklevel=1)
        return False
    return True


class Reuse:
    """Every rank makes every call."""

    def __init__(self, team: Team, history: History, folders: list[str], earlier: Location | None) -> None:
        self._team, self._history, self._folders, self._earlier = team, history, folders, earlier
        self.fingerprints: dict[FileKey, str] = {}
        """On the coordinator."""

    def link(
        self, share: Share, pieces: Mapping[PieceKey, Piece], paths: Mapping[FileKey, Location]
    ) -> tuple[dict[Location, Receipt], set[FileKey]]:
        """Returns the files that this rank has linked to its `paths`, and those that any rank has."""
        team, earlier = self._team, self._earlier

        def link_own() -> dict[FileKey, Receipt]:
            return {
                key: receipt
                for key, (name, receipt) in matches.items()
                if earlier is not None and link_if_intact(earlier / name, paths[key], receipt, team.tick)
            }

        matches, restless = team.lead(team.run(lambda: self._hash(share, pieces)), self._match)
        self._history.restless |= restless
        own = team.run(link_own)
        everyones = team.lead(list(own), lambda keys: [{key for each in keys for key in each}] * team.size)
        return {paths[key]: receipt for key, receipt in own.items()}, everyones

    def _hash(self, share: Share, pieces: Mapping[PieceKey, Piece]) -> "_Report":
        files = [file for file in (*share.own, *share.owed) if file.still]
        hashes = _hash_pieces({key: pieces[key] for file in files for key in file.supplied_by(share.rank)}, self._team)
        named = {(self._folders[request], name, box): value for (request, name, box), value in hashes.items()}
        changed = {key[:2] for key, value in named.items() if self._history.hashes.get(key, value) != value}
        self._history.hashes = named
        sums = {file.key: sum(hashes[key] for key in file.supplied_by(share.rank)) for file in files}
        own = {file.key: _hash_layout(file) for file in share.own if file.still}
        return sums, own, changed

    def _match(
        self, reports: "list[_Report]"
    ) -> "list[tuple[dict[FileKey, tuple[str, Receipt]], set[tuple[str, str]]]]":
        totals: dict[FileKey, int] = defaultdict(int)
        for sums, own, _ in reports:
            for key, value in (*sums.items(), *own.items()):
                totals[key] += value
        self.fingerprints = {key: f"{total % (1 << 128):032x}" for key, total in totals.items()}
        known: dict[str, tuple[str, Receipt]] = {}
        if self._earlier is not None:
            with suppress(*UNREADABLE), parsing(self._earlier):
                manifest = Manifest.read(self._earlier)
                for name, fingerprint in manifest.content.get(FINGERPRINTS, {}).items():
                    known[fingerprint] = name, manifest.shards[parse_member(self._earlier, name)]
        restless = {each for _, _, changed in reports for each in changed}
        found = {key: known[each] for key, each in self.fingerprints.items() if each in known}
        return [({key: found[key] for key in own if key in found}, restless) for _, own, _ in reports]


_Report = tuple[dict[FileKey, int], dict[FileKey, int], set[tuple[str, str]]]
"""A rank's sum for each file that it supplies, the hash of each own file's layout, and its pieces that changed."""


def _hash_layout(file: FilePlan) -> int:
    return xxh3_128_intdigest(ascii([entry[:6] for entry in file.entries]).encode())


def _hash_pieces(pieces: Mapping[PieceKey, Piece], team: Team) -> dict[PieceKey, int]:
    """Each hash covers the piece's name, place and type as well, so that a sum of them tells where values lie."""
    parts: dict[PieceKey, list[int]] = {key: [] for key in pieces}

    def hash_range(key: PieceKey, first: int, stop: int, worker: Worker) -> None:
        piece = pieces[key]
        size = piece.view.element_size()
        if is_raw(piece.view):
            data = memory_at(piece.view.data_ptr() + first * size, (stop - first) * size)
        else:
            position = 0
            for box in range_boxes(piece.box, first, stop):
                worker.mover.copy(worker.buffer.view(position, piece.view.dtype, box.shape), piece.select(box))
                position += box.numel * size
            worker.mover.flush()
            data = worker.buffer.bytes[:position]
        place = (piece.name, *piece.box, str(piece.view.dtype), first, xxh3_128_intdigest(data))
        parts[key].append(xxh3_128_intdigest(ascii(place).encode()))

    jobs: list[Job] = [
        partial(hash_range, key, first, min(piece.box.numel, first + step))
        for key, piece in pieces.items()
        for step in [WINDOW // piece.view.element_size()]
        for first in range(0, piece.box.numel, step)
    ]
    with releasing((piece.on_disk for piece in pieces.values()), team.tick) as tick:
        run_jobs([jobs], (piece.view for piece in pieces.values()), tick)
    return {key: sum(values) for key, values in parts.items()}
