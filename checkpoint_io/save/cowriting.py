"""Several ranks write one file: each its own aligned ranges, and the file's owner the rest and the header.

It takes two agreements. In the first, owners offer the files that they have created, and the coordinator picks the
co-writers. In the second, the co-writers, whose ranges are durable by then, hand their checksums to the owners.
"""

import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from booster.checkpoint_io.core.buffers import CHUNK_BYTES, Buffer
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.safetensors_header import block_digests, block_size
from booster.checkpoint_io.planning.interiors import Division, divide, range_of
from booster.checkpoint_io.planning.rank_plan import FileKey, FilePlan
from booster.checkpoint_io.save.non_finite import NonFiniteCheck
from booster.checkpoint_io.storage.direct_io import ALIGNMENT, DirectReader, DirectWriter

PARALLEL_FILE_SYSTEM = "BOOSTER_PARALLEL_FILE_SYSTEM"
"""Set to 1, it says that several hosts may write to one file at once."""

Digests = dict[int, bytes]
"""The checksums of the blocks of some ranges, by where each range starts in the file's data."""


class Offer(NamedTuple):
    key: FileKey
    name: str
    data_start: int
    writers: frozenset[int]


class CowrittenFile:
    """Another rank's file, into which this one writes its ranges. The thread with the last makes them durable."""

    def __init__(self, plan: FilePlan, offer: Offer, path: Path, save_id: str, non_finite: NonFiniteCheck) -> None:
        self.plan, self.non_finite = plan, non_finite
        self._path, self._data_start, self._save_id = path, offer.data_start, save_id
        self._block = block_size(plan.size)
        self.division: Division = divide(plan, offer.writers, self._block)
        self.digests: Digests = {}
        self._chunks_left = len(self.division.interiors)
        self._lock = threading.Lock()
        self._writer: DirectWriter | None = None

    def _open(self) -> DirectWriter:
        with self._lock:
            if self._writer is None:
                writer = DirectWriter(self._path, self._data_start + self.plan.size, exists=True)
                try:
                    self._check_mark()
                except BaseException:
                    writer.close()
                    raise
                self._writer = writer
            return self._writer

    def _check_mark(self) -> None:
        """A rank that outlives its job must not write into a later save's file of the same name."""
        with closing(DirectReader(self._path)) as reader:
            mark = Buffer(ALIGNMENT, pinned=False)
            reader.read(0, len(self._save_id), mark.bytes, direct=True)
        if mark.bytes[: len(self._save_id)] != self._save_id.encode():
            raise CheckpointError(
                f"{self._path} is not the file that rank {self.plan.owner} has created. Give each job its own folder, "
                f"and set {PARALLEL_FILE_SYSTEM} only for a parallel file system."
            )

    def write(self, number: int, buffer: Buffer) -> None:
        writer, origin = self._open(), number * CHUNK_BYTES
        for start, stop in map(range_of, self.division.interiors[number]):
            self.digests[origin + start] = block_digests(buffer.bytes[start:stop], self._block)
            self.non_finite.check(number, buffer.bytes, start, stop)
            writer.write(self._data_start + origin + start, buffer.bytes[start:stop])
        with self._lock:
            self._chunks_left -= 1
            if self._chunks_left:
                return
        writer.flush()
        self.close()

    def abandon(self) -> None:
        """No thread waits for a range, so there is none to release."""

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


def hand_over_digests(comm: Communicator, files: Sequence[CowrittenFile]) -> Mapping[FileKey, Digests]:
    """Returns the checksums of what others have written into this rank's files."""
    by_writer = comm.gather([(file.plan.owner, file.plan.key, file.digests) for file in files])
    replies: list[dict[FileKey, Digests]] = [{} for _ in by_writer]
    for written in by_writer:
        for owner, key, digests in written:
            replies[owner].setdefault(key, {}).update(digests)
    return comm.scatter(replies)
