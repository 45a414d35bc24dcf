"""Which ranks see the same folder: all of them on a shared disk, or those of each host on its own disk.

The lowest rank on each disk is its leader, and makes all changes to that disk's folders.
"""

import os
import secrets
import socket
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.storage import fs, posix
from booster.checkpoint_io.storage.remote import Location

T = TypeVar("T")

_PROBE = ".booster-probe-"
_STALE_SECONDS = 24 * 3600


class PathIdentity(NamedTuple):
    """A path as one rank sees it."""

    path: str
    host: str
    node: object
    """The same for all ranks that one launcher started on one host. None for a URL."""
    file_id: object
    """Ranks with equal ids see the same file. Over a network file system, ranks with different ids may too."""

    @classmethod
    def of(cls, path: Location, rank: int) -> "PathIdentity":
        host = socket.gethostname()
        if (local := fs.local_path(path)) is None:
            return cls(str(path), host, None, str(path))
        first_rank = rank - int(os.environ["LOCAL_RANK"]) if os.environ.get("LOCAL_RANK", "").isdigit() else None
        existing = next(folder for folder in (local, *local.parents) if os.path.isdir(folder))
        found = os.stat(existing)
        file_id = (posix.host_id(), found.st_dev, found.st_ino, local.parts[len(existing.parts) :])
        return cls(str(path), host, (host, os.environ.get("GROUP_RANK"), first_rank), file_id)


def differing_paths(identities: Sequence[PathIdentity]) -> tuple[int, int] | None:
    """Two ranks of one node that were given different paths, if there are any. Between nodes, paths may differ."""
    first: dict[object, int] = {}
    for rank, identity in enumerate(identities):
        other = first.setdefault(identity.node if identities[0].node else None, rank)
        if identities[other].path != identity.path or (identity.node is None) != (identities[0].node is None):
            return other, rank
    return None


def leaders_by_file_id(identities: Sequence[PathIdentity]) -> list[int]:
    """For each rank, the lowest rank with the same file id."""
    first: dict[object, int] = {}
    return [first.setdefault(identity.file_id, rank) for rank, identity in enumerate(identities)]


class StorageTopology(NamedTuple):
    """Its methods exchange values between the leaders. Every rank calls them.

    On a shared disk the coordinator is the only leader, so they send nothing, and cost no agreement.
    """

    shared: bool
    is_leader: bool
    leaders: Sequence[int] = ()
    """On the coordinator, the leader of each rank."""
    identities: Sequence[PathIdentity] = ()
    """On the coordinator, the folder as each rank sees it."""

    def gather_from_leaders(self, comm: Communicator, value: T | None) -> list[T]:
        """The other ranks pass None. A scatter or broadcast must follow."""
        return [each for each in ([value] if self.shared else comm.gather(value)) if each is not None]

    def scatter_to_leaders(self, comm: Communicator, values: Sequence[T]) -> T | None:
        """The coordinator passes a value for each rank, of which only the leaders' matter."""
        return next(iter(values), None) if self.shared else comm.scatter(values)

    def broadcast_to_leaders(self, comm: Communicator, value: T) -> T:
        return value if self.shared else comm.broadcast(value)

    def leader_barrier(self, comm: Communicator) -> None:
        self.broadcast_to_leaders(comm, None)


def find_topology(comm: Communicator, folder: Location) -> StorageTopology:
    identities = comm.gather(PathIdentity.of(folder, comm.rank))
    guess = comm.scatter(guess_topology(identities))
    return confirm_topology(comm, folder, guess)


def guess_topology(identities: Sequence[PathIdentity]) -> list[StorageTopology]:
    """Each rank's topology, going by file ids alone. Hosts on one network file system still look separate."""
    if not identities:
        return []
    if ranks := differing_paths(identities):
        raise CheckpointError(
            f"Ranks disagree: rank {ranks[0]} saves to {identities[ranks[0]].path} and rank {ranks[1]} to "
            f"{identities[ranks[1]].path}. Pass the same path on every rank. Only nodes may each have their own."
        )
    return _for_each_rank(leaders_by_file_id(identities), identities)


def confirm_topology(comm: Communicator, location: Location, guess: StorageTopology) -> StorageTopology:
    """Find out which of the disks that look separate are one, by having each leader look for the others' files."""
    if guess.shared or (folder := fs.local_path(location)) is None:
        return guess
    probe: Path | None = None
    try:
        with comm.sharing_errors():
            prefix = f"{_PROBE}{secrets.token_hex(8)}-"
            if comm.is_coordinator:
                fs.make_folder(folder)
                fs.write_bytes(probe := folder / f"{prefix}0", b"")
            prefix = comm.broadcast(prefix)
            if guess.is_leader and not comm.is_coordinator:
                fs.make_folder(folder)  # Trying to create it clears an NFS client's cached answer that it is absent.
                if not (folder / f"{prefix}0").exists():
                    fs.write_bytes(probe := folder / f"{prefix}{comm.rank}", b"")
            probe_count = comm.broadcast(sum(comm.gather(probe is not None)))
            lowest_seen = 0 if probe is None else _lowest_probe(probe, prefix)
            if probe_count == 1:
                return StorageTopology(True, comm.is_coordinator, [0] * len(guess.leaders), guess.identities)
            seen_by_rank = comm.gather(lowest_seen)
            leaders = [seen_by_rank[leader] for leader in guess.leaders]
            _warn_of_unintended_split(guess.identities, leaders)
            return comm.scatter(_for_each_rank(leaders, guess.identities))
    finally:
        if probe is not None:
            with suppress(OSError):
                fs.remove(probe)


def _for_each_rank(leaders: list[int], identities: Sequence[PathIdentity]) -> list[StorageTopology]:
    shared = not any(leaders)
    others = [StorageTopology(shared, leader == rank) for rank, leader in enumerate(leaders) if rank != 0]
    return [StorageTopology(shared, True, leaders, identities), *others]


def _lowest_probe(own: Path, prefix: str) -> int:
    """The lowest rank whose probe lies beside this rank's own. Old probes of killed jobs are removed on the way."""
    names = [name for name in fs.listdir(own.parent) if name.startswith(_PROBE)]
    for path in map(own.with_name, names):
        with suppress(OSError):  # A recent one may belong to a live job that is saving another file here.
            if path.stat().st_mtime < own.stat().st_mtime - _STALE_SECONDS:
                fs.remove(path)
    return min(int(name.removeprefix(prefix)) for name in (*names, own.name) if name.startswith(prefix))


def _warn_of_unintended_split(identities: Sequence[PathIdentity], leaders: list[int]) -> None:
    """Hosts that share a file system save to different folders if the path has the host's time or name in it."""
    for other in (identities[rank] for rank in set(leaders) - {0}):
        first = identities[0]
        if other.path != first.path and other.host != first.host and os.path.isdir(other.path):
            warnings.warn(
                f"{first.host} saves to {first.path} and {other.host} to {other.path}, so each folder gets only a part "
                "of the checkpoint. If they share that file system, pass one path on all hosts.",
                stacklevel=1,
            )
            return
