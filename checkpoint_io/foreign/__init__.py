"""Readers of other libraries' checkpoints. Each tells from a path whether it is of its format."""

from pathlib import Path

from booster.checkpoint_io.contents import Contents, Reader
from booster.checkpoint_io.documents import parsing
from booster.checkpoint_io.foreign import dcp, deepspeed, folders, swin
from booster.checkpoint_io.naming import MANIFEST, RNG


def open_foreign(path: Path, reader: Reader) -> Contents | None:
    if (path / MANIFEST).exists() or (path / RNG).exists():  # the second is one of ours that lost its manifest
        return None
    for read in (deepspeed.read, dcp.read, swin.read, folders.read):
        with parsing(path):
            if (contents := read(path, reader)) is not None:
                return contents
    return None
