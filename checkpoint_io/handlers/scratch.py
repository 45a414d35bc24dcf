"""Room on the disk for tensors that a save must hold until it writes them, and that memory may be too small for."""

import errno
import tempfile
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import torch

from booster.checkpoint_io.formats.stored import StoredTensor
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.storage import fs, posix
from booster.checkpoint_io.storage.direct_io import align
from booster.checkpoint_io.storage.mmap_file import MmapBacking, MmapFile
from booster.checkpoint_io.storage.remote import Location


def scratch_pieces(tensors: Mapping[str, torch.Tensor | StoredTensor], target: Location) -> dict[str, Piece]:
    """An empty piece for the whole of each tensor, in a nameless file on the disk of `target`, if it has one."""
    if not tensors:
        return {}
    *starts, size = accumulate((align(tensor.nbytes) for tensor in tensors.values()), initial=0)
    file, pieces = _scratch_file(target, size), {}
    for (name, tensor), start in zip(tensors.items(), starts, strict=True):
        shape = tuple(tensor.shape)
        view = file.view(start, tensor.dtype, shape)
        pieces[name] = Piece(name, shape, (0,) * len(shape), view, on_disk=MmapBacking(file, lambda: None))
    return pieces


def release(piece: Piece) -> None:
    """Take the pages that have been touched out of the process's memory, if the piece lies in a file."""
    if piece.on_disk is not None:
        piece.on_disk.file.release()


def _scratch_file(target: Location, size: int) -> MmapFile:
    if (local := fs.local_path(target)) is not None:
        try:
            return MmapFile(local if local.is_dir() else local.parent, size)
        except OSError as error:
            if error.errno not in posix.REFUSED_BY_MOUNTS | {errno.ENODEV}:
                raise
    return MmapFile(Path(tempfile.gettempdir()), size)
