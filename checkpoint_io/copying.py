"""Copying a whole-run checkpoint as one transaction. Ranks share the work, and verify every byte on its way."""

import heapq
from collections import defaultdict
from contextlib import closing, suppress
from functools import partial

from booster.checkpoint_io.buffers import WINDOW
from booster.checkpoint_io.disks import Disks
from booster.checkpoint_io.documents import parse_object, seal
from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.index import Receipt
from booster.checkpoint_io.manifest import Manifest
from booster.checkpoint_io.naming import KINDS, Naming, Target
from booster.checkpoint_io.publication import Publication
from booster.checkpoint_io.read import SafetensorsFile
from booster.checkpoint_io.reuse import FINGERPRINTS, UNREADABLE, link_if_intact
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location, relative
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.workers import Worker, run_jobs, threads_for


def copy_checkpoint(
    team: Team, source: Location, source_disks: Disks, root: Location, disks: Disks, earlier: Location | None
) -> None:
    """Every rank calls it. Each disk of the source must have the manifest.

    Unchanged weights are shared with the `earlier` checkpoint beside the target.
    """
    manifest = team.run(lambda: Manifest.read(source))
    indexes = {
        path: Target.sharded(root / relative(path.parent, source), Naming(kind))
        for path in manifest.documents
        for kind in KINDS
        if path.name == Naming(kind).entry(sharded=True, torch_format=False) and path.parent != source
    }
    groups = [[shard for shard in manifest.shards if shard.parent == index.parent] for index in indexes]
    shards = [shard for group in groups for shard in group]

    still = manifest.content.get(FINGERPRINTS, {})

    def read_documents() -> dict[Location, bytes]:
        return {path: manifest.read_document(path) for path in manifest.documents if team.is_coordinator}

    def find_shards() -> list[bool]:
        return [size is not None for size in access.sizes_of(shards if source_disks.leading else ()).values()]

    documents = team.run(read_documents)
    owners = team.lead(
        team.run(find_shards), lambda held: [_share_out(manifest, shards, held, source_disks)] * team.size
    )
    owner_of = dict(zip(shards, owners, strict=True))
    others = {root / relative(path, source): data for path, data in documents.items() if path not in indexes}

    def copy_own(targets: list[Location], in_order: bool) -> dict[Location, Receipt]:
        own = dict(zip(targets, (shard for shard in shards if owner_of[shard] == team.rank), strict=True))
        known: dict[Receipt, Location] = {}
        with suppress(*UNREADABLE):
            if earlier is not None and any(relative(shard, source) in still for shard in own.values()):
                known = {receipt: path for path, receipt in Manifest.read(earlier).shards.items()}
        for target, shard in own.items():
            receipt = manifest.shards[shard]
            old = known.get(receipt) if relative(shard, source) in still else None
            if old is None or not link_if_intact(old, target, receipt, team.tick):
                _copy_shard(SafetensorsFile(shard, receipt), target, team, in_order)
        return {target: manifest.shards[shard] for target, shard in own.items()}

    def rename_in_indexes(files: list[list[Location]], _: object) -> dict[Location, bytes]:
        return {
            target.entry: _renamed(documents[index], index, {a.name: b.name for a, b in zip(old, new, strict=True)})
            for (index, target), old, new in zip(indexes.items(), groups, files, strict=True)
        }

    with closing(Publication(team, list(indexes.values()), others, root, disks)) as publication:
        targets = publication.begin([[owner_of[shard] for shard in group] for group in groups])
        receipts = team.run(lambda: copy_own(targets, publication.in_order))
        content = {key: value for key, value in manifest.content.items() if key not in ("hosts", FINGERPRINTS)}
        publication.commit(receipts, partial(rename_in_indexes, publication.files), content)


def _share_out(manifest: Manifest, shards: list[Location], held: list[list[bool]], disks: Disks) -> list[int]:
    """For each shard, the least busy of the ranks whose disk has it."""
    loads: dict[int, list[tuple[int, int]]] = defaultdict(list)  # for each disk, a heap of its ranks
    for rank, leader in enumerate(disks.leaders):
        loads[leader].append((0, rank))
    owners = [0] * len(shards)
    for number, shard in sorted(enumerate(shards), key=lambda pair: -manifest.shards[pair[1]].size):
        if not (able := [heap for leader, heap in loads.items() if held[leader][number]]):
            raise damaged(shard, "the file is missing")
        load, owners[number] = (heap := min(able, key=lambda heap: heap[0]))[0]
        heapq.heapreplace(heap, (load + manifest.shards[shard].size, owners[number]))
    return owners


def _copy_shard(file: SafetensorsFile, target: Location, team: Team, in_order: bool) -> None:
    start, size = file.header.data_start, file.header.data_size

    def copy_window(position: int, worker: Worker) -> None:
        try:
            if position < start:
                data = worker.buffer.bytes[: min(WINDOW, start - position)]
                data[:] = access.read_range(file.path, position, len(data))
            else:
                data = file.read_window(position - start, worker)
            writer.write(position, data)
        except BaseException:
            if in_order:  # threads with later windows are waiting for this one
                writer.close()
            raise

    with closing(access.open_writer(target, start + size, in_order=in_order)) as writer:
        jobs = [partial(copy_window, at) for at in (*range(0, start, WINDOW), *range(start, start + size, WINDOW))]
        run_jobs([jobs], (), team.tick, max(map(threads_for, (file.path, target))))
        writer.finish()


def _renamed(index: bytes, path: Location, names: dict[str, str]) -> bytes:
    """Over an existing checkpoint, shards get other names than they had."""
    document = parse_object(index, path)
    body = document["booster"] | {"files": {names[old]: each for old, each in document["booster"]["files"].items()}}
    weight_map = {key: names[old] for key, old in document["weight_map"].items()}
    return seal(body, beside={"metadata": document["metadata"], "weight_map": weight_map})
