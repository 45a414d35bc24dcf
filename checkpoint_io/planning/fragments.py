"""What each rank puts into each chunk of a file. Sender and owner derive the same lists, and so the same messages."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from booster.checkpoint_io.core.buffers import Buffer, is_contiguous_host
from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.core.geometry import Box, ChunkSlice, chunk_slices, range_boxes
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.planning.rank_plan import FilePlan, PieceKey

_OWN_MESSAGE = 256 << 10
"""A fragment of at least this size is sent alone, which costs less than packing it with others."""


class Fragment(NamedTuple):
    piece: PieceKey
    dtype: torch.dtype
    chunk_slice: ChunkSlice
    flat: bool
    """The piece is contiguous in the file, and the slice is a range of its flattened elements."""

    @property
    def nbytes(self) -> int:
        return self.chunk_slice.part.numel * self.dtype.itemsize

    def copies(self, target: torch.Tensor, piece: Piece) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The (target, source) pairs that fill a tensor of the slice's shape."""
        if not self.flat:
            yield target, piece.select(self.chunk_slice.part)
            return
        (first,), (count,) = self.chunk_slice.part
        if piece.view.is_contiguous():
            yield target, piece.view.view(-1)[first : first + count]
            return
        boxes = range_boxes(piece.box, first, first + count)
        for box, part in zip(boxes, target.split([box.numel for box in boxes]), strict=True):
            yield part.view(box.shape), piece.select(box)

    def span(self, piece: Piece) -> tuple[int, int] | None:
        """The fragment's address and length in the piece's memory, if its bytes there are those for the file."""
        view = piece.view
        if not (self.flat and view.dtype == self.dtype and is_contiguous_host(view)):
            return None
        (first,), (count,) = self.chunk_slice.part
        return view.data_ptr() + first * self.dtype.itemsize, count * self.dtype.itemsize

    def as_bytes(self, piece: Piece) -> torch.Tensor | None:
        """The piece's own memory, if it can be sent as it is."""
        if self.span(piece) is None:
            return None
        (first,), (count,) = self.chunk_slice.part
        return piece.view.as_strided((count,), (1,), piece.view.storage_offset() + first).view(torch.uint8)


def fragments_of(plan: FilePlan) -> dict[int, dict[int, list[Fragment]]]:
    """A file's fragments, keyed by chunk and then by the rank that supplies them."""
    return plan.derive(_split_into_fragments)


def _split_into_fragments(plan: FilePlan) -> dict[int, dict[int, list[Fragment]]]:
    chunks: dict[int, dict[int, list[Fragment]]] = defaultdict(lambda: defaultdict(list))
    for entry in plan.entries:
        dtype = DTYPES[entry.dtype]
        for rank, box in entry.sources:
            if not box.numel:
                continue
            first, stop = box.span(entry.box)
            flat, line = stop - first == box.numel, Box((0,), (box.numel,))
            start, stored, wanted = (first * dtype.itemsize, line, line) if flat else (0, entry.box, box)
            slices = chunk_slices(entry.start + start, dtype.itemsize, stored, wanted, plan.chunk_bytes, plan.size)
            for number, chunk_slice in slices:
                chunks[number][rank].append(Fragment((plan.set_index, entry.name, box), dtype, chunk_slice, flat))
    return chunks


def is_large(fragments: list[Fragment]) -> bool:
    """Whether shared memory, with its two short messages, costs less than sending these."""
    return sum(fragment.nbytes for fragment in fragments) >= _OWN_MESSAGE


def group_messages(fragments: list[Fragment]) -> list[list[Fragment]]:
    alone, together = [], []
    for fragment in fragments:
        if fragment.flat and fragment.nbytes >= _OWN_MESSAGE:
            alone.append([fragment])
        else:
            together.append(fragment)
    return [*alone, together] if together else alone


def pack(fragments: list[Fragment], buffer: Buffer) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Lay the fragments end to end in a buffer. Returns a view for each, and the bytes of the whole message."""
    views, position = [], 0
    for fragment in fragments:
        views.append(buffer.view(position, fragment.dtype, fragment.chunk_slice.part.shape))
        position += views[-1].nbytes
    return views, buffer.tensor[:position]
