"""Readers of other libraries' checkpoints. Each tells from a path whether it is of its format."""

from booster.checkpoint_io.contents import Contents, Reader
from booster.checkpoint_io.documents import parsing
from booster.checkpoint_io.foreign import dcp, deepspeed, folders, swin
from booster.checkpoint_io.manifest import Manifest
from booster.checkpoint_io.naming import RNG
from booster.checkpoint_io.storage.url import Location


def open_foreign(path: Location, reader: Reader) -> Contents | None:
    if Manifest.exists(path) or (path / RNG).exists():  # the second is one of ours that lost its manifest
        return None
    for read in (deepspeed.read, dcp.read, swin.read, folders.read):
        with parsing(path):
            if (contents := read(path, reader)) is not None:
                return contents
    return None
