"""The empty file in a run's folder that ties states in memory to that run.

Whoever removes or empties the folder removes the marker with it, so the states cannot resume into the next run there.
All that it says is in its name, so it appears whole or not at all on any storage.
"""

import re
import secrets
import time
from typing import NamedTuple

from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location

_NAME = re.compile(r"in-memory\.([0-9a-f]{16})\.([0-9]+)-([0-9]+)")


class Marker(NamedTuple):
    run_id: str
    first_attempt: int
    attempt: int
    """The states of the attempts from the first to this one belong to the run."""
    attempt_before: int = 0
    """That of the marker which this one has replaced. It is not stored."""

    @classmethod
    def following(cls, markers: "list[Marker]") -> "Marker":
        """The marker of a new attempt. Counting by the clock keeps it ahead of those on disks that are absent."""
        last = max(markers, key=lambda each: each.attempt, default=None)
        attempt = max(time.time_ns() // 1_000_000, 0 if last is None else last.attempt + 1)
        return (
            cls(secrets.token_hex(8), attempt, attempt)
            if last is None
            else last._replace(attempt=attempt, attempt_before=last.attempt)
        )

    def covers(self, attempt: int) -> bool:
        """Attempts that the marker before did not know of are those that came after a backup, now restored."""
        return attempt == self.attempt or self.first_attempt <= attempt <= self.attempt_before

    @property
    def name(self) -> str:
        return f"in-memory.{self.run_id}.{self.first_attempt}-{self.attempt}"


def read_markers(root: Location) -> list[Marker]:
    matches = filter(None, map(_NAME.fullmatch, fs.listdir(root)))
    return [Marker(match[1], int(match[2]), int(match[3])) for match in matches]


def replace_markers(root: Location, marker: Marker | None) -> None:
    earlier = read_markers(root)
    if marker is not None:
        fs.write_bytes(root / marker.name, b"")
        fs.sync_folder(root)
    for each in earlier:
        fs.remove(root / each.name)
