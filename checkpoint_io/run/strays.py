"""Things in a run's folder that look like checkpoints, but that the manager would pass over."""

import re

from booster.checkpoint_io.formats.filenames import KINDS, MANIFEST, METADATA, FileNames, parse_step_folder
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location

_MAX_FOLDERS = 32
"""A run's folder may be shared with logs and data, so only this many subfolders of each level are looked into."""


def misnamed_steps(root: Location) -> list[str]:
    """Describe the checkpoints whose names only resemble a step's, such as `step-3`."""
    names = (name for name in fs.listdir(root) if parse_step_folder(name) is None)
    alike = [name for name in names if re.fullmatch(r"step[-_ ]?\d+", name, re.IGNORECASE)]
    return [
        f"{name} is not named like step-000000003"
        for name in alike[:_MAX_FOLDERS]
        if (root / name / MANIFEST).is_file()
    ]


def other_checkpoints(root: Location) -> list[str]:
    """Describe whatever the user may have expected to resume from, in a folder that holds no step."""
    names = fs.listdir(root)
    if MANIFEST in names:
        return ["it is itself one checkpoint, where a manager wants the folder that holds the steps"]
    folders = _subfolders(root)
    found = fs.map_requests(root, _describe, folders)
    own = ["it holds saved weights itself"] if any(map(_is_saved_state, names)) else []
    return own + [f"{folder.name} {text}" for folder, text in zip(folders, found, strict=True) if text]


def _subfolders(folder: Location) -> list[Location]:
    names = sorted(name for name, is_folder in fs.scandir(folder).items() if is_folder and not name.startswith("."))
    return [folder / name for name in names[-_MAX_FOLDERS:]]


def _describe(folder: Location) -> str | None:
    try:
        names = fs.listdir(folder)
        if MANIFEST in names:
            return "is a checkpoint, but is not named like step-000000003"
        if any(parse_step_folder(name) is not None for name in names):
            return "is the folder of a run"
        names += [name for inner in _subfolders(folder) for name in fs.listdir(inner)]
    except fs.FAILURES:  # Such as a disk's lost+found, which only root may read.
        return None
    return f"holds saved state, but no {MANIFEST}" if any(map(_is_saved_state, names)) else None


def _is_saved_state(name: str) -> bool:
    return name == METADATA or any(FileNames.of_entry(kind, name) or FileNames(kind).is_shard(name) for kind in KINDS)
