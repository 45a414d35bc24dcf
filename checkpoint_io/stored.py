"""What a saved set of tensors holds, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io.geometry import Box, Shape
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.workers import Job, Worker


class Read(NamedTuple):
    """Fill `target` wherever it overlaps the box that a source holds under `key`."""

    key: str
    dtype: torch.dtype
    box: Box
    target: Piece


class Mode(Enum):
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
        return self in (Mode.ALONE, Mode.SHARED)


class Source(ABC):
    """Something that holds pieces under keys, usually a file."""

    is_far = False
    """Whether reading it takes requests over a network."""

    def check(self) -> None:  # noqa: B027
        """Raise if damage shows without reading, as that of a missing or truncated file does."""

    def open(self) -> None:  # noqa: B027
        """Read what `jobs` needs to know. Several sources may do so at once."""

    @abstractmethod
    def jobs(self, reads: Sequence[Read], mode: Mode) -> list[Job]:
        """The work that carries out the reads. Raises if the source does not hold what they expect."""


class TensorSource(Source):
    """A source that can produce each of its pieces as a tensor."""

    def __init__(self, load: Callable[[str], torch.Tensor]) -> None:
        self._load = load

    def jobs(self, reads: Sequence[Read], mode: Mode) -> list[Job]:
        return [] if mode is Mode.VERIFY else [partial(self._copy, read) for read in reads]

    def _copy(self, read: Read, worker: Worker) -> None:
        part = read.box.intersect(read.target.box)
        if part is not None:
            worker.mover.copy(read.target.select(part), self._load(read.key)[part.slices(read.box)])
            worker.mover.flush()


class StoredPiece(NamedTuple):
    box: Box
    source: Source
    key: str


@dataclass(eq=False)
class StoredTensor:
    dtype: torch.dtype
    shape: Shape
    pieces: Iterable[StoredPiece]
    alternative: "StoredTensor | None" = None
    """Another reading of the same files, if they leave the shape open."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def overlapping(self, box: Box) -> list[StoredPiece]:
        return [piece for piece in self.pieces if piece.box.intersect(box) is not None]

    def as_shape(self, shape: Shape) -> "StoredTensor":
        return self.alternative if self.alternative is not None and self.alternative.shape == shape else self

    @classmethod
    def whole(cls, dtype: torch.dtype, shape: Shape, source: Source, key: str) -> "StoredTensor":
        return cls(dtype, shape, [StoredPiece(Box.whole(shape), source, key)])


@dataclass
class Stored:
    path: Location
    identity: str
    """Equal on two ranks if they opened the same save."""
    tensors: dict[str, StoredTensor]
    kind: str | None = None
    """None if another library wrote it."""
    content: dict[str, Any] = field(default_factory=dict)
    """Everything but the tensors, as JSON data. Its structure depends on the kind."""
    sources: list[Source] = field(default_factory=list)

    @property
    def elements(self) -> int:
        return sum(prod(tensor.shape) for tensor in self.tensors.values())
