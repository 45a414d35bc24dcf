"""Readers of other libraries' checkpoints. Each returns None for a path that is not in its format."""

from booster.checkpoint_io.foreign import dcp, deepspeed, folders, state_tree, swin_moe
from booster.checkpoint_io.formats.checksummed_json import parsing
from booster.checkpoint_io.formats.contents import CheckpointContents, RankInfo
from booster.checkpoint_io.formats.filenames import RNG
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.state_tree import holds_tree
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.storage.remote import Location


def open_foreign(path: Location, rank_info: RankInfo) -> CheckpointContents | None:
    if Manifest.exists(path):
        reader = RunReader(path, rank_info)
        return state_tree.read(reader) if holds_tree(reader) else None
    if (path / RNG).exists():  # The random state marks one of ours that lost its manifest.
        return None
    for read in (deepspeed.read, dcp.read, swin_moe.read, folders.read):
        with parsing(path):
            if (contents := read(path, rank_info)) is not None:
                return contents
    return None
