"""The record of one rank's share of a state in memory. A share counts as complete once its record exists."""

import json
from typing import Any, NamedTuple

from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.formats.checksummed_json import checksum, compact_json
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.version import LIBRARY_VERSION

_LAYOUT = f"1 {LIBRARY_VERSION}"
"""Memory only bridges a restart, so a record of any other layout or release is passed over."""


class History(NamedTuple):
    """A state's place in its run."""

    step: int
    attempt: int
    """The start of the job that saved it. Later starts have higher numbers."""
    number: int
    """It counts the states of one attempt."""
    follows: list[str]
    """The ids that the run's newest durable checkpoint may have: the last to be committed, and any being written.

    An empty one stands for no checkpoint.
    """
    base_step: int
    base_sequence: int
    """The step and sequence number of the last to be committed."""
    own_disks: bool
    """Whether each host keeps its part of the durable checkpoints on its own disk."""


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
            history=None if share.history is None else History(*share.history),
        )
