"""The record of one rank's share of a state in memory. A share counts as complete once its record exists."""

import json
from typing import Any, NamedTuple

from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.formats.checksummed_json import checksum, compact_json
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.version import LIBRARY_VERSION

_LAYOUT = f"1 {LIBRARY_VERSION}"
"""Memory only bridges a restart, so a record of any other layout or release is passed over."""


class DiskSave(NamedTuple):
    """A save to the disk that had begun, and may not have been committed."""

    save_id: str
    step: int
    metrics: Any
    """As `encode` gives them."""
    force_mirror: bool


class History(NamedTuple):
    """A state's place in its run."""

    step: int
    attempt: int
    """The start of the job that saved it. Later starts have higher numbers."""
    number: int
    """It counts the states of one attempt."""
    base_id: str
    base_step: int
    base_sequence: int
    """The newest durable checkpoint at the time. If there was none, the id is empty."""
    own_disks: bool
    """Whether each host keeps its part of the durable checkpoints on its own disk."""
    seconds_since_save: float
    in_flight: DiskSave | None

    def after_commit(self, save_id: str) -> "History":
        """The same, in the knowledge that the save with this id has been committed since."""
        if self.in_flight is None or self.in_flight.save_id != save_id:
            return self
        base = self._replace(base_id=save_id, base_step=self.in_flight.step, base_sequence=self.base_sequence + 1)
        return base._replace(in_flight=None)

    @classmethod
    def parse(cls, fields: list[Any]) -> "History":
        history = cls(*fields)
        return history._replace(in_flight=None if history.in_flight is None else DiskSave(*history.in_flight))


class Share(NamedTuple):
    save_id: str
    rank: int
    world_size: int
    files: dict[str, FileInfo]
    """Its shards under their names in the checkpoint, in the order in which its slot numbers them."""
    non_finite: list[str]
    is_replica: bool = False
    # Only rank 0's share has the rest.
    history: History | None = None
    documents: dict[str, Any] | None = None
    """What `assemble_documents` needs."""

    def serialise(self) -> bytes:
        text = compact_json([_LAYOUT, *self]).encode()
        return checksum(text).encode() + b"\n" + text

    @classmethod
    def parse(cls, data: bytes, path: object) -> "Share":
        digest, _, text = data.partition(b"\n")
        if checksum(text).encode() != digest:
            raise damaged(path, "checksum mismatch")
        layout, *fields = json.loads(text)
        if layout != _LAYOUT:
            raise damaged(path, "another release of Booster wrote it")
        share = cls(*fields)
        return share._replace(
            files={name: FileInfo(*info) for name, info in share.files.items()},
            history=None if share.history is None else History.parse(list(share.history)),
        )
