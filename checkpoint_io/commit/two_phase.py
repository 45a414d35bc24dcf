"""A two-phase commit across disks, with one transaction on each.

Each disk gets the files of its own ranks, and all documents. No disk publishes before all have prepared, and none
removes anything old before all have published. So a checkpoint that any disk shows as committed is complete.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from booster.checkpoint_io.commit.transaction import FolderState, Transaction
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.topology import StorageTopology
from booster.checkpoint_io.formats.checksummed_json import Content, check_document, checksum
from booster.checkpoint_io.formats.filenames import MANIFEST, SaveTarget, temp_path
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location, relative


class _Assignment(NamedTuple):
    """What the coordinator tells a rank. Names are relative, as hosts may keep the checkpoint at different paths."""

    save_id: str
    sequential: bool
    own_files: list[str]
    disk_files: list[str]
    """For a leader, the files of all ranks on its disk."""


class TwoPhaseCommit:
    """Every rank calls `begin`, writes its files, and calls `collect`, `commit` and `close`."""

    def __init__(
        self,
        comm: Communicator,
        base: Location,
        targets: Sequence[SaveTarget],
        *,
        has_manifest: bool,
        save_id: str = "",
    ) -> None:
        """`base` is the folder that holds all the files. Without a `save_id`, the coordinator draws one."""
        self._comm, self._base, self._targets = comm, base, targets
        self.topology = StorageTopology(shared=True, is_leader=False)
        self._root = base if has_manifest else None
        self._transaction: Transaction | None = None
        self._owners: dict[Location, int] = {}
        self._written: dict[Location, FileInfo] = {}
        self.save_id = save_id
        self.sequential = False
        """Whether files must be written from start to end."""
        self.files: list[list[Location]] = []
        """On the coordinator, the files of each target."""
        self.notes: list[str] = []
        """On the coordinator, what the ranks have passed to `collect` about their files."""

    def begin(
        self, topology: StorageTopology, documents: Iterable[Location], owners: Sequence[Sequence[int]]
    ) -> list[Location]:
        """Open the folders and name the files. Returns this rank's files, in the order of `owners`.

        Only the coordinator's `documents` and `owners` count. `owners` has the writer of each file of each target.
        """
        comm, self.topology, state = self._comm, topology, None
        proposal = self.save_id or secrets.token_hex(8), [relative(path, self._base) for path in documents]
        self.save_id, names = topology.broadcast_to_leaders(comm, proposal)
        if topology.is_leader:
            paths = [self._base / name for name in names]
            self._transaction = Transaction(self.save_id, self._targets, paths, self._root, comm.on_progress)
            state = self._transaction.begin(comm.timeout, only_disk=topology.shared)
        states = topology.gather_from_leaders(comm, state)
        assignment = comm.scatter(self._assign(owners, states) if comm.is_coordinator else ())
        self.save_id, self.sequential = assignment.save_id, assignment.sequential
        if self._transaction is not None:
            self._transaction.new_files += [self._base / name for name in assignment.disk_files]
        own_files = [self._base / name for name in assignment.own_files]
        # On a mounted bucket, the folder that another host has made shows only once it holds a file.
        for folder in () if topology.is_leader or fs.is_remote(self._base) else {path.parent for path in own_files}:
            fs.make_folder(folder)
        return own_files

    def _assign(self, owners: Sequence[Sequence[int]], states: list[FolderState]) -> list[_Assignment]:
        sequential = any(state.sequential for state in states)
        assignments = [_Assignment(self.save_id, sequential, [], []) for _ in range(self._comm.size)]
        for number, (target, ranks) in enumerate(zip(self._targets, owners, strict=True)):
            taken = {name for state in states for name in state.existing_names[number]}
            self.files.append(self._name_files(target, len(ranks), taken))
            for path, rank in zip(self.files[-1], ranks, strict=True):
                self._owners[path] = rank
                assignments[rank].own_files.append(relative(path, self._base))
                assignments[self.topology.leaders[rank]].disk_files.append(relative(path, self._base))
        return assignments

    def _name_files(self, target: SaveTarget, number: int, taken: set[str]) -> list[Location]:
        """Shards get the first generation of names that no existing file has."""
        if (file_names := target.file_names) is None or target.shard_bytes is None:
            return [temp_path(target.entry, self.save_id)]
        generations = (
            [file_names.shard(i + 1, number, generation, torch_format=target.torch_format) for i in range(number)]
            for generation in count(target.first_generation)
        )
        return [target.folder / name for name in next(filter(taken.isdisjoint, generations))]

    def collect(self, own_files: dict[Location, FileInfo], notes: Sequence[str] = ()) -> dict[Location, FileInfo]:
        """Report this rank's durable files. The coordinator gets those of all ranks, and must call `commit` next."""
        by_rank = self._comm.gather(({relative(path, self._base): info for path, info in own_files.items()}, notes))
        infos = {name: info for own, _ in by_rank for name, info in own.items()}
        self.notes = sorted({note for _, own in by_rank for note in own})
        self._written = {path: infos[relative(path, self._base)] for path in self._owners}
        return self._written

    def commit(self, documents: dict[Location, bytes], manifest_content: Content) -> int:
        """Publish the files with the coordinator's documents and manifest. Returns the checkpoint's size in bytes."""
        comm, topology, transaction = self._comm, self.topology, self._transaction
        if comm.is_coordinator and self._root is not None:
            documents = documents | {self._root / MANIFEST: self._build_manifest(documents, manifest_content)}
        for path, data in documents.items() if comm.is_coordinator else ():
            check_document(path, data)
        message = topology.scatter_to_leaders(comm, self._leader_messages(documents) if comm.is_coordinator else ())
        if transaction is not None and message is not None:
            transaction.prepare(
                {self._base / name: data for name, data in message[0].items()},
                {self._base / name: info for name, info in message[1].items()},
            )
        topology.leader_barrier(comm)
        if transaction is not None:
            transaction.keep_files()
        topology.leader_barrier(comm)
        if transaction is not None:
            transaction.publish()
        topology.leader_barrier(comm)
        if transaction is not None:
            transaction.remove_replaced()
            self.close()  # This releases the folder before the other ranks go on, perhaps to the next save.
        return comm.broadcast(sum(map(len, documents.values())) + sum(info.size for info in self._written.values()))

    def _files_by_leader(self) -> dict[int, dict[str, FileInfo]]:
        files: dict[int, dict[str, FileInfo]] = defaultdict(dict)
        for path, rank in self._owners.items():
            files[self.topology.leaders[rank]][relative(path, self._base)] = self._written[path]
        return files

    def _leader_messages(
        self, documents: dict[Location, bytes]
    ) -> list[tuple[dict[str, bytes], dict[str, FileInfo]] | None]:
        named, files = {relative(path, self._base): data for path, data in documents.items()}, self._files_by_leader()
        return [(named, files[rank]) if leader == rank else None for rank, leader in enumerate(self.topology.leaders)]

    def _build_manifest(self, documents: dict[Location, bytes], content: Content) -> bytes:
        if not self.topology.shared:
            hosts = [
                {"name": f"{self.topology.identities[rank].host}, with rank {rank}", "files": list(files)}
                for rank, files in self._files_by_leader().items()
            ]
            content = content | {"hosts": hosts}
        listed = {path: FileInfo(len(data), checksum(data)) for path, data in documents.items()}
        return Manifest(self._base, self.save_id, listed, self._written, content).serialise()

    def close(self) -> None:
        """Release the folders, and remove this save's files if it failed. All ranks must have stopped writing."""
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.close()
