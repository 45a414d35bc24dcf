"""Which ranks see the same folder. On each disk, one of them is the leader, and looks after the folder."""

import os
import secrets
import socket
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.team import Team

T = TypeVar("T")
U = TypeVar("U")

_PROBE = ".booster-probe-"
_STALE_SECONDS = 24 * 3600


class Sight(NamedTuple):
    """A path as one rank sees it."""

    path: str
    host: str
    node: object
    """Equal for the ranks that one launcher has started on one host."""
    identity: object
    """If it is equal on two ranks, the path is the same file. On a network's file system, it may be that regardless."""

    @classmethod
    def of(cls, path: Location, rank: int) -> "Sight":
        host = socket.gethostname()
        if not isinstance(path, Path):
            return cls(str(path), host, None, str(path))
        first_rank = rank - int(os.environ["LOCAL_RANK"]) if os.environ.get("LOCAL_RANK", "").isdigit() else None
        existing = next(folder for folder in (path, *path.parents) if os.path.isdir(folder))
        found = os.stat(existing)
        identity = (local.machine(), found.st_dev, found.st_ino, path.parts[len(existing.parts) :])
        return cls(str(path), host, (host, os.environ.get("GROUP_RANK"), first_rank), identity)


def differing_paths(sights: Sequence[Sight]) -> tuple[int, int] | None:
    """Two ranks of one node that were given different paths. Between nodes, paths may differ."""
    first: dict[object, int] = {}
    for rank, sight in enumerate(sights):
        other = first.setdefault(sight.node if sights[0].node else None, rank)
        if sights[other].path != sight.path or (sight.node is None) != (sights[0].node is None):
            return other, rank
    return None


def first_alike(sights: Sequence[Sight]) -> list[int]:
    """For each rank, the first one with its identity."""
    first: dict[object, int] = {}
    return [first.setdefault(sight.identity, rank) for rank, sight in enumerate(sights)]


class Disks(NamedTuple):
    shared: bool
    leading: bool
    """Whether this rank is a leader."""
    leaders: Sequence[int] = ()
    """That of each rank. Only the coordinator knows this, and the next."""
    hosts: Sequence[str] = ()

    def ask(self, team: Team, look: Callable[[], T], judge: Callable[[list[T]], U]) -> U:
        """Run `look` on the leaders and `judge` on the coordinator. Every rank gets the judgement."""
        if self.shared:
            return team.decide(lambda: judge([look()]))
        seen = team.run(lambda: [look()] if self.leading else [])
        return team.lead(seen, lambda all_seen: [judge([each for own in all_seen for each in own])] * team.size)

    def act(self, team: Team, *steps: Callable[[], object]) -> None:
        """Run steps on the leaders. None begins a step before all have finished the one before."""
        for group in [steps] if self.shared else [(step,) for step in steps]:
            team.run(lambda group=group: [step() for step in group if self.leading])  # type: ignore[misc]


def find_disks(team: Team, folder: Location) -> Disks:
    """Ranks of one host tell from the folder's inode. Between hosts, each looks for a file that another has made."""
    sights: list[Sight] = []
    leaders: list[int] = []

    def compare(seen: list[Sight]) -> list[tuple[bool, str | None]]:
        if odd := differing_paths(seen):
            raise CheckpointError(
                f"Ranks disagree: rank {odd[0]} saves to {seen[odd[0]].path} and rank {odd[1]} to "
                f"{seen[odd[1]].path}. Pass the same path on every rank. Only nodes may each have their own."
            )
        sights.extend(seen)
        leaders.extend(first_alike(seen))
        token = secrets.token_hex(8) if any(leaders) else None
        return [(leader == rank, token) for rank, leader in enumerate(leaders)]

    def merge(found: list[int]) -> list[tuple[bool, bool]]:
        leaders[:] = [found[leader] for leader in leaders]
        _warn_of_accident(sights, leaders)
        return [(not any(leaders), leader == rank) for rank, leader in enumerate(leaders)]

    leading, token = team.lead(team.run(lambda: Sight.of(folder, team.rank)), compare)
    shared = token is None
    if token is not None and isinstance(folder, Path):
        shared, leading = team.lead(_probe(team, folder, token, leading), merge)
    return Disks(shared, leading, leaders, [sight.host for sight in sights])


def _probe(team: Team, folder: Path, token: str, probing: bool) -> int:
    """The first rank whose probe this one sees. If that of rank 0 is seen by all, no other is made."""
    prefix, made = f"{_PROBE}{token}-", list[Path]()

    def leave() -> None:
        local.make_folder(folder)
        made.append(folder / f"{prefix}{team.rank}")
        local.write_bytes(made[0], b"")

    def look_for_first() -> None:
        # Unlike a mere look, trying to make the folder gets past an NFS client's memory that there is none.
        local.make_folder(folder)
        if not (folder / f"{prefix}0").exists():
            leave()

    def look_for_others() -> int:
        names = [name for name in local.names_in(folder) if name.startswith(_PROBE)]
        for name in names:
            with suppress(OSError):  # a recent one may be that of a live job which saves another file here
                if (folder / name).stat().st_mtime < made[0].stat().st_mtime - _STALE_SECONDS:
                    local.remove(folder / name)
        return min(int(name.removeprefix(prefix)) for name in (*names, made[0].name) if name.startswith(prefix))

    try:
        team.run(lambda: leave() if team.is_coordinator else None)
        team.run(lambda: look_for_first() if probing and not team.is_coordinator else None)
        return team.run(lambda: look_for_others() if made else 0)
    finally:
        for path in made:
            with suppress(OSError):
                local.remove(path)


def _warn_of_accident(sights: list[Sight], leaders: list[int]) -> None:
    """Paths with a host's time or name in them, on a file system that the hosts share."""
    others = (sights[rank] for rank in set(leaders) - {0})
    first = sights[0]
    if odd := next(
        (s for s in others if s.path != first.path and s.host != first.host and os.path.isdir(s.path)), None
    ):
        warnings.warn(
            f"{first.host} saves to {first.path} and {odd.host} to {odd.path}, so each folder gets only a part of the "
            "checkpoint. If they share that file system, pass one path on all hosts.",
            stacklevel=1,
        )
