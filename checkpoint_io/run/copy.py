"""Copying a whole-run checkpoint as one transaction. Ranks share the work, and verify every byte on its way."""

import heapq
from collections import defaultdict
from contextlib import closing, suppress
from functools import partial
from itertools import product

from booster.checkpoint_io.commit.linking import link_if_intact
from booster.checkpoint_io.commit.two_phase import TwoPhaseCommit
from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.topology import StorageTopology
from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.formats.checksummed_json import dump_document, parse_object
from booster.checkpoint_io.formats.filenames import KINDS, item_target
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.formats.manifest import FINGERPRINTS, Manifest
from booster.checkpoint_io.formats.safetensors_reader import SafetensorsFile
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.io_workers import IOWorker, run_jobs, threads_for
from booster.checkpoint_io.storage.remote import Location, relative


def copy_checkpoint(
    comm: Communicator,
    source: Location,
    source_topology: StorageTopology,
    root: Location,
    topology: StorageTopology,
    earlier: Location | None,
) -> int:
    """Copy `source` to `root`, and return its size. Every rank calls it, and each source disk must have the manifest.

    Files of frozen weights are shared with the `earlier` checkpoint beside the target, where it has them.
    """
    manifest = Manifest.read(source)
    indexes = {
        path: item_target(root / relative(path.parent, source), kind, in_pieces=in_pieces)
        for path in manifest.documents
        for kind, in_pieces in product(KINDS, (False, True))
        if path == item_target(path.parent, kind, in_pieces=in_pieces).entry and path.parent != source
    }
    groups = [[shard for shard in manifest.shards if shard.parent == index.parent] for index in indexes]
    shards = [shard for group in groups for shard in group]
    originals = {path: manifest.read_document(path) for path in manifest.documents if comm.is_coordinator}
    documents = {root / relative(path, source): data for path, data in originals.items() if path not in indexes}

    existing = fs.existing_sizes(shards if source_topology.is_leader else ())
    held = comm.gather([shard in existing for shard in shards] if source_topology.is_leader else [])
    owners = comm.broadcast(_assign_shards(manifest, shards, held, source_topology) if comm.is_coordinator else [])
    owner_of = dict(zip(shards, owners, strict=True))

    commit = TwoPhaseCommit(comm, root, list(indexes.values()), has_manifest=True)
    with closing(commit), comm.sharing_errors():
        targets = commit.begin(topology, documents, [[owner_of[shard] for shard in group] for group in groups])
        own = dict(zip(targets, (shard for shard in shards if owner_of[shard] == comm.rank), strict=True))
        _copy_own_shards(comm, manifest, own, earlier, commit.sequential)
        commit.collect({target: manifest.shards[shard] for target, shard in own.items()})
        if comm.is_coordinator:
            for (index, target), old, new in zip(indexes.items(), groups, commit.files, strict=True):
                names = {before.name: after.name for before, after in zip(old, new, strict=True)}
                documents[target.entry] = _rename_shards(originals[index], index, names)
        content = {key: value for key, value in manifest.content.items() if key not in ("hosts", FINGERPRINTS)}
        return commit.commit(documents, content)


def _copy_own_shards(
    comm: Communicator,
    manifest: Manifest,
    sources: dict[Location, Location],
    earlier: Location | None,
    sequential: bool,
) -> None:
    """`sources` has the source of each file that this rank is to create."""
    fingerprints = manifest.content.get(FINGERPRINTS, {})
    frozen = {shard for shard in sources.values() if relative(shard, manifest.root) in fingerprints}
    known: dict[FileInfo, Location] = {}
    if earlier is not None and frozen:
        with suppress(*fs.FAILURES):
            known = {info: path for path, info in Manifest.read(earlier).shards.items()}
    for target, shard in sources.items():
        info = manifest.shards[shard]
        old = known.get(info) if shard in frozen else None
        if old is None or not link_if_intact(old, target, info, comm.on_progress):
            _copy_shard(SafetensorsFile(shard, info), target, comm, sequential)


def _assign_shards(
    manifest: Manifest, shards: list[Location], held: list[list[bool]], topology: StorageTopology
) -> list[int]:
    """For each shard, the least busy of the ranks whose disk has it."""
    loads: dict[int, list[tuple[int, int]]] = defaultdict(list)  # Each disk has a heap of (bytes, rank).
    for rank, leader in enumerate(topology.leaders):
        loads[leader].append((0, rank))
    owners = [0] * len(shards)
    for number, shard in sorted(enumerate(shards), key=lambda pair: -manifest.shards[pair[1]].size):
        if not (able := [heap for leader, heap in loads.items() if held[leader][number]]):
            raise damaged(shard, "the file is missing")
        load, owners[number] = (heap := min(able, key=lambda heap: heap[0]))[0]
        heapq.heapreplace(heap, (load + manifest.shards[shard].size, owners[number]))
    return owners


def _copy_shard(file: SafetensorsFile, target: Location, comm: Communicator, sequential: bool) -> None:
    start, size = file.header.data_start, file.header.data_size

    def copy_chunk(position: int, worker: IOWorker) -> None:
        try:
            if position < start:
                data = worker.buffer.bytes[: min(CHUNK_BYTES, start - position)]
                data[:] = fs.read_range(file.path, position, len(data))
            else:
                data = file.read_chunk(position - start, worker)
            writer.write(position, data)
        except BaseException:
            if sequential:  # This releases the threads that are waiting for this chunk.
                writer.close()
            raise

    with closing(fs.open_writer(target, start + size, sequential=sequential)) as writer:
        jobs = [
            partial(copy_chunk, at) for at in (*range(0, start, CHUNK_BYTES), *range(start, start + size, CHUNK_BYTES))
        ]
        run_jobs([jobs], (), comm.on_progress, max(map(threads_for, (file.path, target))))
        writer.finish()


def _rename_shards(index: bytes, path: Location, names: dict[str, str]) -> bytes:
    """Rewrite an index for the shards' new names, which differ from the old if the target had a checkpoint."""
    document = parse_object(index, path)
    body = document["booster"] | {"files": {names[old]: each for old, each in document["booster"]["files"].items()}}
    weight_map = {key: names[old] for key, old in document["weight_map"].items()}
    return dump_document(body, beside={"metadata": document["metadata"], "weight_map": weight_map})
