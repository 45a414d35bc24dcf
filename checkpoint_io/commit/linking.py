"""Sharing a shard with an earlier checkpoint, by a hard link or a copy on the server."""

import warnings

from booster.checkpoint_io.errors import CheckpointDamagedError
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.formats.safetensors_reader import SafetensorsFile
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.io_workers import run_jobs, threads_for
from booster.checkpoint_io.storage.remote import Location


def link_if_intact(old: Location, new: Location, info: FileInfo, on_progress: OnProgress) -> bool:
    """Give a shard a second name, and verify all of it under that name. If this returns False, `new` does not exist.

    No fault of the earlier checkpoint may stop a save, so any only warns.
    """
    try:
        if not fs.backend(new).link(old, new, on_progress):
            return False
        run_jobs([SafetensorsFile(new, info).checks()], (), on_progress, threads_for(new))
    except fs.FAILURES as error:
        fs.remove(new)
        if isinstance(error, CheckpointDamagedError) and error.reason:
            problem = f"{old} is damaged ({error.reason}), as are the checkpoints that share it"
        else:
            problem = f"{old} cannot be shared ({str(error).rstrip('.')})"
        warnings.warn(f"{problem}. The new checkpoint gets a fresh copy.", stacklevel=1)
        return False
    return True
