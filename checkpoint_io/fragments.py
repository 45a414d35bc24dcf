"""What each rank puts into each window of a file. Sender and owner derive the same lists, and so the same messages."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from booster.checkpoint_io.buffers import WINDOW, Buffer, is_raw
from booster.checkpoint_io.dtypes import DTYPES
from booster.checkpoint_io.geometry import Box, Cut, range_boxes, window_cuts
from booster.checkpoint_io.pieces import Piece
from booster.checkpoint_io.shares import FilePlan, PieceKey

_OWN_MESSAGE = 256 << 10
"""From this many bytes on, a message of its own costs a fragment less than being packed with others."""


class Fragment(NamedTuple):
    piece: PieceKey
    dtype: torch.dtype
    cut: Cut
    flat: bool
    """The piece is contiguous in the file, and the cut is a range of its flattened elements."""

    def copies(self, target: torch.Tensor, piece: Piece) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The (target, source) pairs that fill a tensor of the cut's shape."""
        if not self.flat:
            yield target, piece.select(self.cut.part)
            return
        (first,), (count,) = self.cut.part
        if piece.view.is_contiguous():
            yield target, piece.view.view(-1)[first : first + count]
            return
        boxes = range_boxes(piece.box, first, first + count)
        for box, part in zip(boxes, target.split([box.numel for box in boxes]), strict=True):
            yield part.view(box.shape), piece.select(box)

    def span(self, piece: Piece) -> tuple[int, int] | None:
        """Its address and length in the piece's own memory, if it lies there as it will in the file."""
        view = piece.view
        if not (self.flat and view.dtype == self.dtype and is_raw(view)):
            return None
        (first,), (count,) = self.cut.part
        return view.data_ptr() + first * self.dtype.itemsize, count * self.dtype.itemsize

    def as_bytes(self, piece: Piece) -> torch.Tensor | None:
        """The piece's own memory, if it can be sent as it is."""
        if self.span(piece) is None:
            return None
        (first,), (count,) = self.cut.part
        return piece.view.as_strided((count,), (1,), piece.view.storage_offset() + first).view(torch.uint8)


def fragments_of(plan: FilePlan) -> dict[int, dict[int, list[Fragment]]]:
    """By window, then by rank."""
    return plan.derive(_cut_up)


def _cut_up(plan: FilePlan) -> dict[int, dict[int, list[Fragment]]]:
    windows: dict[int, dict[int, list[Fragment]]] = defaultdict(lambda: defaultdict(list))
    for entry in plan.entries:
        dtype = DTYPES[entry.dtype]
        for rank, box in entry.sources:
            if not box.numel:
                continue
            first, stop = box.span(entry.box)
            flat, line = stop - first == box.numel, Box((0,), (box.numel,))
            start, stored, wanted = (first * dtype.itemsize, line, line) if flat else (0, entry.box, box)
            for number, cut in window_cuts(entry.start + start, dtype.itemsize, stored, wanted, WINDOW):
                windows[number][rank].append(Fragment((plan.request, entry.name, box), dtype, cut, flat))
    return windows


def group_messages(fragments: list[Fragment]) -> list[list[Fragment]]:
    alone, together = [], []
    for fragment in fragments:
        if fragment.flat and fragment.cut.part.numel * fragment.dtype.itemsize >= _OWN_MESSAGE:
            alone.append([fragment])
        else:
            together.append(fragment)
    return [*alone, together] if together else alone


def pack(fragments: list[Fragment], buffer: Buffer) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Room for the fragments, end to end in a buffer, and the message that they make."""
    views, position = [], 0
    for fragment in fragments:
        views.append(buffer.view(position, fragment.dtype, fragment.cut.part.shape))
        position += views[-1].nbytes
    return views, buffer.tensor[:position]
