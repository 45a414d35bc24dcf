"""Giving a temporary file its final name.

Where the storage has no atomic rename, the file is copied. An empty marker file is created first. While it exists,
readers use the temporary file, since the final one may be absent or half written.
"""

from collections.abc import Iterable

from booster.checkpoint_io.formats.filenames import parse_temp_name, temp_path
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.remote import Location

COPY_MARKER = ".commit"


def publish(path: Location, save_id: str, on_progress: OnProgress) -> None:
    """Move a save's temporary version of `path` into place. After a crash, calling it again finishes the job."""
    temp, marker = temp_path(path, save_id), temp_path(path.with_name(path.name + COPY_MARKER), save_id)
    if not marker.is_file():
        if fs.backend(path).rename(temp, path, on_progress):
            return
        fs.write_bytes(marker, b"")
        fs.sync_folder(path.parent)
    if not fs.is_remote(path):
        fs.remove(path)  # A mounted bucket may refuse to overwrite it.
    fs.copy(temp, path, on_progress)
    fs.sync_folder(path.parent)
    fs.remove(marker)
    fs.sync_folder(path.parent)
    fs.remove(temp)


def interrupted_copies(names: Iterable[str]) -> dict[str, str]:
    """Given a folder's names, the final names of the files that are half copied, each with the id of its save."""
    temps = {parsed for name in names if (parsed := parse_temp_name(name))}
    return {name: save_id for name, save_id in sorted(temps) if (name + COPY_MARKER, save_id) in temps}
