"""Finding the states that the hosts' memory holds, and showing one as a checkpoint's folder for the ordinary load."""

import errno
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.load.peer_reads import PeerReads
from booster.checkpoint_io.memory.hosts import Hosts
from booster.checkpoint_io.memory.layout import assemble_documents
from booster.checkpoint_io.memory.share import History, Share
from booster.checkpoint_io.memory.slot import read_share, shard_path, slot_folders
from booster.checkpoint_io.storage.base import FileStat
from booster.checkpoint_io.storage.remote import RemoteBackend, Url

COMMITTED = "committed"
"""The file beside rank 0's slots that has the id of the last state whose save to the disk has ended."""


class Copy(NamedTuple):
    """A share in one slot of one host."""

    host: int
    slot: str
    share: Share


class State(NamedTuple):
    save_id: str
    copies: list[list[Copy]]
    """For each rank that saved it, the copies of its share, with the original first."""

    @property
    def missing_ranks(self) -> list[int]:
        return [rank for rank, copies in enumerate(self.copies) if not copies]

    @property
    def history(self) -> History | None:
        return self.copies[0][0].share.history if self.copies[0] else None

    def with_each_copy(self) -> "list[State]":
        """The state itself, and if it has replicas, the states that have only one copy of each share."""
        count = max(map(len, self.copies))
        return [self] + [
            self._replace(copies=[[copies[number % len(copies)]] for copies in self.copies])
            for number in range(count if count > 1 else 0)
        ]

    @property
    def is_finite(self) -> bool:
        return not any(copies[0].share.non_finite for copies in self.copies if copies)


def find_states(comm: Communicator, hosts: Hosts, folder: Path) -> list[State]:
    """The coordinator gets all states, complete or not. A scatter or broadcast must follow."""
    own, committed = [], (folder / COMMITTED).read_text() if (folder / COMMITTED).exists() else ""
    for slot in slot_folders(folder) if hosts.host_of(comm.rank) == comm.rank else ():
        if (share := read_share(slot)) is not None:
            history = None if share.history is None else share.history.after_commit(committed)
            own.append(Copy(comm.rank, slot.name, share._replace(history=history, documents=None)))
    states: dict[str, State] = {}
    for copy in sorted((each for listed in comm.gather(own) for each in listed), key=lambda c: c.share.is_replica):
        share = copy.share
        if share.save_id not in states:
            states[share.save_id] = State(share.save_id, [[] for _ in range(share.world_size)])
        states[share.save_id].copies[share.rank].append(copy)
    return list(states.values())


@contextmanager
def opened(comm: Communicator, hosts: Hosts, folder: Path, state: State, label: str) -> Iterator[Url]:
    """Every rank calls it with the same complete state, and must leave the block just after an agreement."""
    backend, first = _StateBackend(comm, hosts, folder, state, label), state.copies[0][0]
    with comm.sharing_errors():
        documents: dict[str, bytes] = {}
        if comm.rank == first.host:
            share = read_share(folder / first.slot)
            if share is None or share.documents is None or share.save_id != state.save_id:
                raise damaged(folder / first.slot, "its record is gone")
            shards = {name: info for copies in state.copies for name, info in copies[0].share.files.items()}
            documents = assemble_documents(backend.root, state.save_id, share.documents, shards)
        by_rank = comm.gather(documents)
        backend.add_documents(comm.broadcast(by_rank[first.host] if by_rank else {}))
    is_everywhere = all({copy.host for copy in copies} == hosts.ranks.keys() for copies in state.copies)
    with nullcontext() if is_everywhere else backend.peers.serving():
        yield backend.root


class _StateBackend(RemoteBackend):
    """A rank reads a shard from its own host if that has a copy, and otherwise from a rank of a host that does."""

    def __init__(self, comm: Communicator, hosts: Hosts, folder: Path, state: State, label: str) -> None:
        self.root, self._label = Url(self, ("state",)), label
        self._documents: dict[Url, bytes] = {}
        self._listings: dict[Url, dict[str, FileStat | None]] = defaultdict(dict)
        self._local: dict[Url, Path] = {}
        self._remote: dict[Url, tuple[int, int]] = {}
        """The rank to ask for a shard, and the shard's number among `files`."""
        files: list[Path] = []
        for copies in state.copies:
            chosen = next((each for each in copies if each.host == hosts.host_of(comm.rank)), copies[0])
            servers = hosts.ranks[chosen.host]
            for copy in copies:
                for number, (name, info) in enumerate(copy.share.files.items()):
                    files.append(shard_path(folder / copy.slot, number))
                    if copy is chosen and comm.rank in servers:
                        self._local[self._list(name, info.size)] = files[-1]
                    elif copy is chosen:
                        self._remote[self._list(name, info.size)] = servers[comm.rank % len(servers)], len(files) - 1
        self.is_remote = bool(self._remote)
        self.peers = PeerReads(comm, files)

    def _list(self, name: str, size: int) -> Url:
        path = self.root / name
        self._listings[path.parent][path.name] = FileStat(size)
        for folder in path.parents[:-1]:
            self._listings[folder.parent][folder.name] = None
        return path

    def add_documents(self, documents: dict[str, bytes]) -> None:
        self._documents = {self._list(name, len(data)): data for name, data in documents.items()}

    def show(self, parts: tuple[str, ...]) -> str:
        return "/".join([self._label, *parts[1:]]) if parts else "memory:"

    def stat(self, path: Url) -> FileStat | None:
        return self.list_folder(path.parent).get(path.name)

    def list_folder(self, folder: Url) -> dict[str, FileStat | None]:
        return self._listings.get(folder, {})

    def local_path(self, path: Url) -> Path | None:
        return self._local.get(path)

    def read_into(self, path: Url, start: int, buffer: memoryview) -> int:
        if (found := self.stat(path)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        buffer = buffer[: max(0, found.size - start)]
        if path in self._documents:
            buffer[:] = self._documents[path][start : start + len(buffer)]
        elif path in self._local:
            with open(self._local[path], "rb") as file:
                file.seek(start)
                return file.readinto(buffer)
        else:
            self.peers.read(*self._remote[path], start, buffer)
        return len(buffer)
