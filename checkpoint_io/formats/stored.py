"""What a saved set of tensors holds, whatever its format."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io.core.geometry import Box, Shape
from booster.checkpoint_io.core.thread_pool import parallel_map
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.storage.io_workers import IOWorker, Job, run_jobs
from booster.checkpoint_io.storage.mmap_file import releasing_pages
from booster.checkpoint_io.storage.remote import Location


class ReadItem(NamedTuple):
    """Fill `target` wherever it overlaps the box that a reader holds under `key`."""

    key: str
    dtype: torch.dtype
    box: Box
    target: Piece


class ReadMode(Enum):
    ALONE = auto()
    """No other rank wants the same bytes, so what is not cached need not pass through the page cache."""
    SHARED = auto()
    """Several ranks read them, and the page cache spares the disk all but one read for each host."""
    VERIFY = auto()
    """Check the bytes and change nothing. They stay in the page cache for the load that follows."""
    SCAN = auto()
    """Check the bytes that the disk has, and not those in the page cache."""

    @property
    def fills(self) -> bool:
        return self in (ReadMode.ALONE, ReadMode.SHARED)


class TensorReader(ABC):
    """Something that holds pieces under keys, usually a file."""

    is_remote = False
    """Whether reading it takes requests over a network."""

    def check(self) -> None:  # noqa: B027
        """Raise if the file is missing or has the wrong size, which shows without reading it."""

    def open(self) -> None:  # noqa: B027
        """Read what `jobs` needs to know. It is called for several readers in parallel."""

    @abstractmethod
    def jobs(self, reads: Sequence[ReadItem], mode: ReadMode) -> list[Job]:
        """The jobs that carry out the reads. Raises if the file does not hold what they expect."""


class FunctionReader(TensorReader):
    """A reader that gets each piece as a whole tensor from a function."""

    def __init__(self, load: Callable[[str], torch.Tensor]) -> None:
        self._load = load

    def jobs(self, reads: Sequence[ReadItem], mode: ReadMode) -> list[Job]:
        return [] if mode is ReadMode.VERIFY else [partial(self._copy, read) for read in reads]

    def _copy(self, read: ReadItem, worker: IOWorker) -> None:
        part = read.box.intersect(read.target.box)
        if part is not None:
            worker.stream.copy(read.target.select(part), self._load(read.key)[part.slices(read.box)])
            worker.stream.flush()


class StoredPiece(NamedTuple):
    box: Box
    reader: TensorReader
    key: str


@dataclass(eq=False)
class StoredTensor:
    dtype: torch.dtype
    shape: Shape
    pieces: Iterable[StoredPiece]
    alternative: "StoredTensor | None" = None
    """Another interpretation of the same data, if the format leaves the shape ambiguous."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def overlapping(self, box: Box) -> list[StoredPiece]:
        return [piece for piece in self.pieces if piece.box.intersect(box) is not None]

    def as_shape(self, shape: Shape) -> "StoredTensor":
        return self.alternative if self.alternative is not None and self.alternative.shape == shape else self

    @classmethod
    def whole(cls, dtype: torch.dtype, shape: Shape, reader: TensorReader, key: str) -> "StoredTensor":
        return cls(dtype, shape, [StoredPiece(Box.whole(shape), reader, key)])


@dataclass
class StoredTensorSet:
    path: Location
    identity: str
    """Equal on two ranks if they opened the same save."""
    tensors: dict[str, StoredTensor]
    kind: str | None = None
    """None if another library wrote it."""
    content: dict[str, Any] = field(default_factory=dict)
    """Everything but the tensors, as JSON data. Its structure depends on the kind."""
    readers: list[TensorReader] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


Fill = tuple[StoredTensor, Piece]
"""A stored tensor, and a piece of live memory to fill from it."""


def read_jobs(fills: Iterable[Fill], mode: ReadMode) -> list[Job]:
    reads: dict[TensorReader, list[ReadItem]] = defaultdict(list)
    for tensor, target in fills:
        for box, reader, key in tensor.overlapping(target.box):
            reads[reader].append(ReadItem(key, tensor.dtype, box, target))
    parallel_map(lambda reader: reader.open(), [reader for reader in reads if reader.is_remote])
    return [job for reader, items in reads.items() for job in reader.jobs(items, mode)]


def read_box(tensor: StoredTensor, box: Box | None = None) -> torch.Tensor:
    """Read part of a tensor, or all of it, into new host memory, on this rank alone."""
    box = box or Box.whole(tensor.shape)
    result = torch.empty(box.shape, dtype=tensor.dtype, device="cpu")
    read_into(tensor, Piece("", tensor.shape, box.offset, result))
    return result


def read_into(tensor: StoredTensor, piece: Piece) -> None:
    with releasing_pages([piece.on_disk], lambda: None) as on_progress:
        run_jobs([read_jobs([(tensor, piece)], ReadMode.SHARED)], (), on_progress)
