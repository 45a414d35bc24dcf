"""Several ranks write one file: each its stripes, and then the file's owner the header.

It takes two agreements. In the first, owners offer the files that they have created. In the second, the writers, whose
stripes are durable by then, hand their checksums to the owners.
"""

import pickle
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.formats.safetensors_header import block_digests
from booster.checkpoint_io.planning.rank_plan import FileKey, FilePlan
from booster.checkpoint_io.planning.stripes import Grid
from booster.checkpoint_io.save.non_finite import NonFiniteCheck
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import Receipts, SharedWriter, Ticket
from booster.checkpoint_io.storage.direct_io import align
from booster.checkpoint_io.storage.remote import Location


class Offer(NamedTuple):
    """A file that its owner has created for others to write into."""

    owner: int
    name: str
    size: int
    data_start: int
    block: int
    ticket: Ticket
    trainable: frozenset[str]
    """A writer may hold no part of these weights, and so not know that they are to be checked."""

    @property
    def grid(self) -> Grid:
        """Stripes hold whole blocks, and start where the storage lets a writer start."""
        unit = max(self.block, self.ticket.unit)
        return Grid(min(-self.data_start % unit, self.size - self.data_start), unit)


class Written(NamedTuple):
    """What an owner must know of the stripes in its file."""

    digests: dict[int, bytes]
    """The checksums of each chunk's blocks, by where the chunk starts in the file's data."""
    receipts: Receipts


class CowrittenFile:
    """A file into which this rank writes stripes. The thread with the last chunk makes them durable."""

    def __init__(self, offer: Offer, path: Location, stripes: Iterable[FilePlan]) -> None:
        self.offer, self._path = offer, path
        self.written = Written({}, {})
        self._chunks_left = sum(stripe.chunks for stripe in stripes)
        self._lock = threading.Lock()
        self._writer: SharedWriter | None = None

    def write(self, start: int, length: int, chunk: memoryview) -> None:
        with self._lock:
            if self._writer is None:
                self._writer = fs.backend(self._path).open_shared(self._path, self.offer.size, self.offer.ticket, {})
            writer = self._writer
        self.written.digests[start] = block_digests(chunk[:length], self.offer.block)
        writer.write(self.offer.data_start + start, chunk[: align(length)])
        with self._lock:
            self._chunks_left -= 1
            if self._chunks_left:
                return
        self.written.receipts.update(writer.flush())
        self.close()  # A rank may write into more files than it has descriptors.

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


class Stripe(NamedTuple):
    plan: FilePlan
    file: CowrittenFile
    non_finite: NonFiniteCheck

    def write(self, number: int, chunk: memoryview) -> None:
        length = self.plan.length_of(number)
        self.non_finite.check(number, chunk[:length])
        self.file.write(self.plan.origin + number * self.plan.chunk_bytes, length, chunk)

    def abandon(self) -> None:
        """No thread waits for a stripe, so there is none to release."""

    def close(self) -> None:
        self.file.close()


def hand_over(comm: Communicator, files: dict[FileKey, CowrittenFile]) -> dict[FileKey, Written]:
    """Returns what all ranks have written into this rank's files.

    If each of 500 ranks writes into each of 1,000 files, the reports hold millions of objects. They therefore travel
    as one string of bytes for each rank, which the ranks along the tree pass on without parsing.
    """
    by_writer = comm.gather(pack_reports((file.offer.owner, key, file.written) for key, file in files.items()))
    return merge_reports(comm.scatter(sort_reports_by_owner(by_writer)))


def pack_reports(reports: Iterable[tuple[int, FileKey, Written]]) -> bytes:
    """Each report is a file's owner, its key, and what this rank has written into it."""
    by_owner = defaultdict(list)
    for owner, key, (digests, receipts) in reports:
        by_owner[owner].append((key, digests, receipts))
    return pickle.dumps({owner: pickle.dumps(each) for owner, each in by_owner.items()})


def sort_reports_by_owner(by_writer: Sequence[bytes]) -> list[bytes]:
    by_owner: list[list[bytes]] = [[] for _ in by_writer]
    for packed in by_writer:
        for owner, reports in pickle.loads(packed).items():
            by_owner[owner].append(reports)
    return [pickle.dumps(each) for each in by_owner]


def merge_reports(packed: bytes) -> dict[FileKey, Written]:
    merged: dict[FileKey, Written] = {}
    for of_one_writer in pickle.loads(packed):
        for key, digests, receipts in pickle.loads(of_one_writer):
            written = merged.setdefault(key, Written({}, {}))
            written.digests.update(digests)
            written.receipts.update(receipts)
    return merged
