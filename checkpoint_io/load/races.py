"""Telling damage from a checkpoint that another process removes or replaces while this one reads it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from booster.checkpoint_io.errors import AccessDeniedError, CheckpointDamagedError, CheckpointMissingError
from booster.checkpoint_io.formats.filenames import KINDS, MANIFEST, FileNames, checkpoint_root, pending_marker
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location


class ChangeWatch:
    """Create it before reading a checkpoint. It notes the files whose replacement commits another."""

    def __init__(self, path: Location) -> None:
        self._path = checkpoint_root(path)
        self._before = self._stamps()

    def _stamps(self) -> object:
        with suppress(OSError, AccessDeniedError):  # The load may not need these files, and reports any that it does.
            if (manifest := fs.stat(self._path / MANIFEST)) is not None:
                return manifest
            if self._path.is_file():
                return fs.stat(self._path)
            names = fs.listdir(self._path)
            entries = [name for name in names if any(FileNames.of_entry(kind, name) for kind in KINDS)]
            # The folder may be a part of a whole-run checkpoint, such as its model.
            files = [self._path.parent / MANIFEST, *(self._path / name for name in entries)]
            return dict(zip(files, fs.map_requests(self._path, fs.stat, files), strict=True))
        return None

    def _is_being_pruned(self) -> bool:
        with suppress(*fs.FAILURES):
            folders = (self._path, self._path.parent)
            return any(pending_marker(each).is_file() and not (each / MANIFEST).is_file() for each in folders)
        return False

    def explanation(self) -> str | None:
        """Why the reading failed, if the checkpoint has changed."""
        if self._stamps() == self._before and not self._is_being_pruned():
            return None
        return (
            f"{self._path} was removed or replaced while it was being read, as by a job that prunes or overwrites its "
            "checkpoints. Load it again, or load a newer one."
        )


@contextmanager
def explaining_changes(path: Location) -> Iterator[None]:
    """For a process that reads a checkpoint by itself."""
    watch = ChangeWatch(path)
    try:
        yield
    except CheckpointDamagedError:
        if explanation := watch.explanation():
            raise CheckpointMissingError(explanation) from None
        raise
