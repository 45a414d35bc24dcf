"""Crash recovery: finishing or removing the temporary files that a killed save left."""

from collections.abc import Collection, Iterable

from booster.checkpoint_io.formats.atomic_rename import COPY_MARKER, publish
from booster.checkpoint_io.formats.filenames import MANIFEST, parse_temp_name, temp_path
from booster.checkpoint_io.formats.manifest import is_committed
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.remote import Location


def recover(files: Iterable[Location], on_progress: OnProgress, committed_ids: Collection[str] = ()) -> bool:
    """Publish the temporary files among `files` whose save was committed, and remove the others.

    `committed_ids` names saves that another host's disk shows as committed. Returns whether anything was changed.
    """
    temps = {path: parsed for path in sorted(files, key=str) if (parsed := parse_temp_name(path.name))}
    if not temps:
        return False
    # A manifest goes first, because it is what shows that the other files of its save are committed.
    in_order = sorted(temps, key=lambda path: temps[path][0] != MANIFEST)
    finished: set[Location] = set()
    for path in in_order:
        name, save_id = temps[path]
        marker = temp_path(path.with_name(name + COPY_MARKER), save_id)
        if marker in temps:
            publish(path.with_name(name), save_id, on_progress)
            finished |= {path, marker}
    for path in in_order:
        if path in finished:
            continue
        name, save_id = temps[path]
        if not name.endswith(COPY_MARKER) and (save_id in committed_ids or is_committed(path, save_id)):
            publish(path.with_name(name), save_id, on_progress)
            fs.sync_folder(path.parent)
        else:
            fs.remove(path)
        on_progress()
    return True
