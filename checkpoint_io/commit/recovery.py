"""Crash recovery: finishing or removing the temporary files that a killed save left."""

from collections.abc import Callable, Iterable

from booster.checkpoint_io.formats.atomic_rename import COPY_MARKER, publish
from booster.checkpoint_io.formats.filenames import MANIFEST, parse_temp_name, temp_path
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.remote import Location


def recover(files: Iterable[Location], is_committed: Callable[[Location, str], bool], on_progress: OnProgress) -> bool:
    """Publish the temporary files among `files` whose save was committed, and remove the others.

    `is_committed` is asked with a temporary file and the id of its save. Returns whether there were any such files.
    """
    temps = {path: parsed for path in sorted(files, key=str) if (parsed := parse_temp_name(path.name))}
    committed_ids, finished = set[str](), set[Location]()
    # A manifest goes first, because it is what shows that the other files of its save are committed.
    in_order = sorted(temps, key=lambda path: temps[path][0] != MANIFEST)
    for path in in_order:
        name, save_id = temps[path]
        marker = temp_path(path.with_name(name + COPY_MARKER), save_id)
        if marker in temps:  # Its copy to the final name was under way.
            publish(path.with_name(name), save_id, on_progress)
            finished |= {path, marker}
            if name == MANIFEST:
                committed_ids.add(save_id)
    for path in (path for path in in_order if path not in finished):
        name, save_id = temps[path]
        if not name.endswith(COPY_MARKER) and (save_id in committed_ids or is_committed(path, save_id)):
            publish(path.with_name(name), save_id, on_progress)
            fs.sync_folder(path.parent)
        else:
            fs.remove(path)
        on_progress()
    return bool(temps)
