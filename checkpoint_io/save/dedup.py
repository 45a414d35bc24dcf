"""Sharing a file of frozen tensors with the checkpoint before, instead of writing it again.

Each rank hashes its own pieces of such files, so no tensor data is sent. The sum of those hashes is the file's
fingerprint, which the manifest keeps for the next save to compare.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_128_intdigest

from booster.checkpoint_io.commit.linking import link_if_intact
from booster.checkpoint_io.core.buffers import CHUNK_BYTES, is_contiguous_host, memory_at
from booster.checkpoint_io.core.geometry import range_boxes
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.formats.checksummed_json import parse_member, parsing
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.formats.manifest import FINGERPRINTS, Manifest
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.rank_plan import FileKey, FilePlan, PieceKey, RankPlan
from booster.checkpoint_io.run.managed_step import DedupState, ManagedStep
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.io_workers import IOWorker, Job, run_jobs
from booster.checkpoint_io.storage.mmap_file import releasing_pages
from booster.checkpoint_io.storage.remote import Location


class _HashReport(NamedTuple):
    piece_sums: dict[FileKey, int]
    """For each file that the rank supplies pieces of."""
    layouts: dict[FileKey, int]
    """For each file that the rank writes, a hash of its names, shapes and offsets."""
    modified: set[tuple[str, str]]


@dataclass
class LinkedFiles:
    own: dict[Location, FileInfo] = field(default_factory=dict)
    """The files that this rank has linked."""
    sizes: dict[FileKey, int] = field(default_factory=dict)
    """The size of each file that any rank has linked."""
    fingerprints: dict[FileKey, str] = field(default_factory=dict)
    """On the coordinator, those of all frozen files."""


def link_unchanged_files(
    comm: Communicator,
    managed: ManagedStep,
    folders: list[str],
    rank_plan: RankPlan,
    pieces: Mapping[PieceKey, Piece],
    paths: Mapping[FileKey, Location],
) -> LinkedFiles:
    """Link the files whose fingerprint the run's newest checkpoint has. `folders` names each set's folder."""
    state, directory = managed.dedup, managed.directory
    reports = comm.gather(_hash_own_pieces(comm, state, folders, rank_plan, pieces))
    totals: Counter[FileKey] = Counter()
    for report in reports:
        totals.update(report.piece_sums)
        totals.update(report.layouts)
    fingerprints = {key: f"{total % (1 << 128):032x}" for key, total in totals.items()}
    known = _files_by_fingerprint(directory.newest()) if comm.is_coordinator else {}
    found = {key: known[fingerprint] for key, fingerprint in fingerprints.items() if fingerprint in known}
    modified = {tensor for report in reports for tensor in report.modified}
    matches, modified = comm.scatter(
        [({key: found[key] for key in report.layouts if key in found}, modified) for report in reports]
    )
    state.modified |= modified
    own = {
        key: info
        for key, (name, info) in matches.items()
        if link_if_intact(directory.root / name, paths[key], info, comm.on_progress)
    }
    by_rank = comm.gather(own)
    sizes = comm.broadcast({key: info.size for linked in by_rank for key, info in linked.items()})
    return LinkedFiles({paths[key]: info for key, info in own.items()}, sizes, fingerprints)


def _files_by_fingerprint(checkpoint: Location | None) -> dict[str, tuple[str, FileInfo]]:
    """Each with its name from the run's folder on. A checkpoint that cannot be read has none to share."""
    if checkpoint is not None:
        with suppress(*fs.FAILURES), parsing(checkpoint):
            manifest = Manifest.read(checkpoint)
            return {
                fingerprint: (f"{checkpoint.name}/{name}", manifest.shards[parse_member(checkpoint, name)])
                for name, fingerprint in manifest.content.get(FINGERPRINTS, {}).items()
            }
    return {}


def _hash_own_pieces(
    comm: Communicator, state: DedupState, folders: list[str], rank_plan: RankPlan, pieces: Mapping[PieceKey, Piece]
) -> _HashReport:
    files = [file for file in (*rank_plan.files_to_write, *rank_plan.files_to_send) if file.frozen]
    hashes = _hash_pieces({key: pieces[key] for file in files for key in file.supplied_by(comm.rank)}, comm)
    named = {(folders[number], name, box): value for (number, name, box), value in hashes.items()}
    modified = {key[:2] for key, value in named.items() if state.hashes.get(key, value) != value}
    state.hashes = named
    sums = {file.key: sum(hashes[key] for key in file.supplied_by(comm.rank)) for file in files}
    return _HashReport(
        sums, {file.key: _hash_layout(file) for file in rank_plan.files_to_write if file.frozen}, modified
    )


def _hash_layout(file: FilePlan) -> int:
    return xxh3_128_intdigest(ascii([entry[:6] for entry in file.entries]).encode())


def _hash_pieces(pieces: Mapping[PieceKey, Piece], comm: Communicator) -> dict[PieceKey, int]:
    """Each hash also covers the piece's name, position and type, so their sum changes if values swap places."""
    parts: dict[PieceKey, list[int]] = {key: [] for key in pieces}

    def hash_range(key: PieceKey, first: int, stop: int, worker: IOWorker) -> None:
        piece = pieces[key]
        size = piece.view.element_size()
        if is_contiguous_host(piece.view):
            data = memory_at(piece.view.data_ptr() + first * size, (stop - first) * size)
        else:
            position = 0
            for box in range_boxes(piece.box, first, stop):
                worker.stream.copy(worker.buffer.view(position, piece.view.dtype, box.shape), piece.select(box))
                position += box.numel * size
            worker.stream.flush()
            data = worker.buffer.bytes[:position]
        place = (piece.name, *piece.box, str(piece.view.dtype), first, xxh3_128_intdigest(data))
        parts[key].append(xxh3_128_intdigest(ascii(place).encode()))

    jobs: list[Job] = [
        partial(hash_range, key, first, min(piece.box.numel, first + step))
        for key, piece in pieces.items()
        for step in [CHUNK_BYTES // piece.view.element_size()]
        for first in range(0, piece.box.numel, step)
    ]
    with releasing_pages((piece.on_disk for piece in pieces.values()), comm.on_progress) as on_progress:
        run_jobs([jobs], (piece.view for piece in pieces.values()), on_progress)
    return {key: sum(values) for key, values in parts.items()}
