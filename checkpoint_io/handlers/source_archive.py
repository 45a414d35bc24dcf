"""An archive of the user's source files. Checkpoints get shared, so a file that may hold a secret is left out."""

import io
import os
import re
import subprocess
import sys
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from booster.checkpoint_io.errors import CheckpointError, join_truncated
from booster.checkpoint_io.formats.filenames import MANIFEST, RUN_LOCK
from booster.checkpoint_io.storage.remote import Location

SourceFiles = bool | str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None

MAX_FILE_BYTES, MAX_TOTAL_BYTES = 1 << 20, 64 << 20

_SOURCE = re.compile(
    r".*\.(py|pyi|pyx|sh|bash|sbatch|slurm|toml|ya?ml|cfg|ini|gin|c|cc|cpp|cu|cuh|h|hpp)|requirements.*\.txt|Makefile|Dockerfile"
)
_SECRET_NAME = re.compile(
    r"(?<![a-z])(secrets?|credentials?|passwords?|tokens?|api.?keys?|private.?keys?)(?![a-z])", re.I
)
_SECRET_TEXT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY|\b(AKIA|ASIA)[0-9A-Z]{16}\b|\b(hf_|gh[pousr]_)[A-Za-z0-9]{30,}"
    rb"|\b(sk-|xox[abps]-|AIza|glpat-|github_pat_)[\w-]{20,}|://[^\s/:@'\"]+:[^\s/@'\"${}]+@"
    # This matches a literal assigned to a name such as "password" or "api_key".
    rb"|(?im:(passw(or)?d|secret|(api|access|secret).?key|(auth|access|api|hf|hub).?token)['\"]?\]?[ \t]*[:=][ \t]*"
    rb"(['\"][^\s'\"${}]{6,}['\"]|(?=[\w+/-]*\d)[\w+/=-]{8,}[ \t]*\r?$))"
)
_NOT_OURS = {"__pycache__", "node_modules", "site-packages", "wandb"}
_SIGNS_OF_OTHER_FOLDERS = {MANIFEST, RUN_LOCK, "pyvenv.cfg", "conda-meta"}


class SourceArchive:
    """Reads the files when it is first asked, and gives every later checkpoint the same archive."""

    def __init__(self, source: SourceFiles, exclude: Location | None = None) -> None:
        """`exclude` is a folder to leave out, in place of the checkpoint's own."""
        self._source, self._exclude = source, exclude
        self._data: bytes | None = None

    def read(self, checkpoint: Location) -> bytes | None:
        self._data = self._data or _archive(self._source, self._exclude or checkpoint)
        return self._data


def _archive(source: SourceFiles, checkpoint: Location) -> bytes | None:
    """A zip file of the given files and folders; for True, of the running script's folder."""
    if source is None or source is False:
        return None
    if source is True:
        source = Path(getattr(sys.modules["__main__"], "__file__", "./interactive")).absolute().parent
    given = [source] if isinstance(source, str | os.PathLike) else source
    roots = [Path(os.fspath(each).removeprefix("file://")).expanduser().absolute() for each in given]
    if absent := [root for root in roots if not root.exists()]:
        raise CheckpointError(f"source names {join_truncated(absent)}, which does not exist. Check the path.")
    base = Path(os.path.commonpath([root if root.is_dir() else root.parent for root in roots] or [Path()]))
    buffer, total, left_out = io.BytesIO(), 0, []
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in dict.fromkeys(path for root in roots for path in _candidates(root, checkpoint)):
            name, size = path.relative_to(base).as_posix(), path.stat().st_size
            if size > MAX_FILE_BYTES or total + size > MAX_TOTAL_BYTES:
                left_out.append(f"{name} (too large)")
            elif not os.access(path, os.R_OK):
                left_out.append(f"{name} (unreadable)")
            elif _SECRET_NAME.search(name) or path.name.startswith(".") or _SECRET_TEXT.search(path.read_bytes()):
                left_out.append(f"{name} (may hold a secret)")
            else:
                archive.write(path, name)
                total += size
    if left_out:
        warnings.warn(f"Left out of the checkpoint's sources: {join_truncated(left_out)}.", stacklevel=2)
    return buffer.getvalue()


def _candidates(root: Path, checkpoint: Location) -> Iterator[Path]:
    if not root.is_dir():
        yield root
        return
    ignored = _ignored_by_git(root)
    for name, folders, files in os.walk(root):
        folder = Path(name)
        if folder == checkpoint or (folder != root and not _SIGNS_OF_OTHER_FOLDERS.isdisjoint(folders + files)):
            folders.clear()
            continue
        folders[:] = sorted(
            f for f in folders if not f.startswith(".") and f not in _NOT_OURS and folder / f not in ignored
        )
        for path in (folder / file for file in sorted(files) if _SOURCE.fullmatch(file) and not file.startswith(".")):
            if path not in ignored and path.is_file() and not path.is_symlink():
                yield path


def _ignored_by_git(folder: Path) -> set[Path]:
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        output = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return set()
    return {folder / os.fsdecode(name) for name in output.split(b"\0") if name}
