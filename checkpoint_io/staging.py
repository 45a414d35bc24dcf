"""Giving a staged file its final name.

Where no rename does that in one step, the file is copied. An empty mark is made first, and for as long as it exists,
readers take the staged file, since the final one may be absent or half written.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

from booster.checkpoint_io.naming import parse_staged, staged_path
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location

MARK = ".commit"


def publish(path: Location, save_id: str, tick: Callable[[], None]) -> None:
    """It can be called again after a crash."""
    staged, mark = staged_path(path, save_id), staged_path(path.with_name(path.name + MARK), save_id)
    if not mark.is_file():
        if access.rename(staged, path, tick):
            return
        access.write_bytes(mark, b"")
        access.sync_folder(path.parent)
    if isinstance(path, Path):
        access.remove(path)  # a mounted bucket may not overwrite
    access.copy(staged, path, tick)
    access.sync_folder(path.parent)
    access.remove(mark)
    access.sync_folder(path.parent)
    access.remove(staged)


def interrupted(names: Iterable[str]) -> dict[str, str]:
    """Among a folder's names, the files whose copying has begun and not ended, each with its save's id."""
    staged = {each for name in names if (each := parse_staged(name))}
    return {name: save_id for name, save_id in sorted(staged) if (name + MARK, save_id) in staged}
