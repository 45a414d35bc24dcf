"""A host's folder of checkpoints: choosing the one to resume from, and removing old ones."""

import re
import shutil
import warnings
import zipfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointMissingError
from booster.checkpoint_io.formats.filenames import MANIFEST
from booster.checkpoint_io.formats.manifest import NON_FINITE, Manifest
from booster.checkpoint_io.formats.safetensors_reader import SafetensorsFile
from booster.checkpoint_io.storage.remote import Location
from booster.integrations.engine import is_ours, verify

StockCheck = Callable[[Path], str | None]
"""Says why a checkpoint that the host itself has saved cannot be resumed from. None if it can."""


def numbered(root: Path, prefix: str) -> dict[int, Path]:
    """The folders whose name is the prefix and a number, lowest first."""
    matches = ((re.fullmatch(rf"{re.escape(prefix)}([0-9]+)", path.name), path) for path in root.glob("*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match and path.is_dir()))


def has_diverged(path: Location) -> bool:
    """Whether its save found NaN or infinite values in trainable weights."""
    with suppress(CheckpointDamagedError):
        return Manifest.exists(path) and NON_FINITE in Manifest.read(path).content
    return False


def truncated_file(folder: Path) -> str | None:
    """Stock files have no checksums, but most show whether they were written to their end."""
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".pt", ".pth") and path.is_file() and not zipfile.is_zipfile(path):
            return f"{path} is truncated"
        if path.suffix == ".safetensors":
            try:
                SafetensorsFile(path, None).checks()
            except CheckpointDamagedError as error:
                return str(error)
    return None


def choose(
    session: Session,
    list_newest_first: Callable[[], Sequence[Path]],
    check_stock: StockCheck,
    where: Path,
    *,
    stock_file: str | None = None,
    is_editable: Callable[[str], bool] = lambda name: False,
) -> tuple[Path | None, list[Path]]:
    """The newest intact checkpoint, preferring finite weights, and the unusable ones before it. All ranks call it.

    It gives None if there is none at all, and raises if there are some and none is intact.
    """
    comm = session.connect("resume", f"resume({where})")
    with comm.sharing_errors():
        paths = list_newest_first() if comm.is_coordinator else ()
        candidates = comm.broadcast([(path, is_ours(path, stock_file), has_diverged(path)) for path in paths])
    problems: dict[Path, str] = {}
    for path, ours, diverged in sorted(candidates, key=lambda each: each[2]):
        problem = (
            _problem_of_ours(session, path, is_editable) if ours else _problem_of_stock(session, path, check_stock)
        )
        if problem:
            problems[path] = problem
            continue
        for skipped, problem in problems.items():
            warnings.warn(f"Skipping the checkpoint {skipped}: {problem}", stacklevel=3)
        if diverged:
            warnings.warn(f"No finite checkpoint is intact. Resuming from {path}, with NaN weights.", stacklevel=3)
        elif candidates[0][2]:
            warnings.warn(f"{candidates[0][0]} has NaN or infinite weights. Resuming from {path}.", stacklevel=3)
        return path, list(problems)
    if problems:
        raise CheckpointDamagedError(
            f"{where} has no intact checkpoint. Restore one, or to start over, move these away:"
            + "".join(f"\n  - {problem}" for problem in list(problems.values())[:10])
        )
    return None, []


def _problem_of_ours(session: Session, path: Path, is_editable: Callable[[str], bool]) -> str | None:
    try:
        verify(session, path, is_editable)
    except (CheckpointDamagedError, CheckpointMissingError) as error:
        return str(error)
    return None


def _problem_of_stock(session: Session, path: Path, check: StockCheck) -> str | None:
    comm = session.connect("resume", f"resume({path})")
    with comm.sharing_errors():
        return comm.broadcast(check(path) if comm.is_coordinator else None)


def prune(oldest_first: Sequence[Path], limit: int | None, protected: Collection[Path]) -> None:
    """Remove the oldest until `limit` are left, but never the last, the last finite one, or a protected one."""
    if limit is None or limit <= 0:
        return
    last_finite = next((path for path in reversed(oldest_first) if not has_diverged(path)), None)
    removable = [path for path in oldest_first[:-1] if path != last_finite and path not in protected]
    for path in removable[: max(0, len(oldest_first) - limit)]:
        remove(path)


def remove(folder: Path) -> None:
    """The manifest goes first, so that a kill leaves a folder that counts as unfinished, and not as damaged."""
    try:
        if not folder.is_symlink():  # The user has moved it, and left a link.
            (folder / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(folder)
            logger.info("Pruned %s", folder)
    except OSError as error:
        warnings.warn(f"Could not remove the old checkpoint {folder}: {error}", stacklevel=1)
