"""Finding the model, optimizer or scheduler at the path given to a load, in Booster's format or another."""

from typing import Any

from booster.checkpoint_io.errors import CheckpointMissingError
from booster.checkpoint_io.foreign import folders, open_foreign, swin_moe
from booster.checkpoint_io.formats.checksummed_json import parsing
from booster.checkpoint_io.formats.contents import CheckpointContents, RankInfo
from booster.checkpoint_io.formats.filenames import FileNames
from booster.checkpoint_io.formats.lazy_tree import read_tree
from booster.checkpoint_io.formats.manifest import current_version
from booster.checkpoint_io.formats.open import detect_format, find_entry, missing_error, open_tensors, read_scheduler
from booster.checkpoint_io.formats.stored import StoredTensorSet
from booster.checkpoint_io.formats.torch_file import TorchFile
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location


def _open_file(path: Location, rank_info: RankInfo) -> CheckpointContents:
    with parsing(path):
        return swin_moe.read(path, rank_info) or folders.read_file(path, rank_info)


def find_tensors(path: Location, kind: str, prefix: str | None, rank_info: RankInfo) -> StoredTensorSet:
    try:
        entry = find_entry(path, kind, prefix)
    except CheckpointMissingError:
        # The folder has such a save, but under another prefix.
        if path.is_dir() and any(FileNames.of_entry(kind, name) for name in fs.listdir(path)):
            raise
        if (contents := open_foreign(path, rank_info)) is None or not contents.names(kind):
            raise
        return contents.choose(kind, prefix, "prefix=").tensor_set
    if entry.suffix != ".json" and detect_format(entry) == "torch":
        return _open_file(entry, rank_info).choose(kind, None if path.is_dir() else prefix, "prefix=").tensor_set
    if kind == "optimizer" and (contents := folders.read_colossalai_optimizer(entry)) is not None:
        return contents.choose(kind, None, "prefix=").tensor_set
    return open_tensors(entry, kind, rank_info)


def find_scheduler(path: Location, rank_info: RankInfo) -> tuple[Location, str, str | None, Any]:
    """Returns the scheduler's file, identity, class name and state."""
    file = current_version(path / "lr_scheduler" if path.is_dir() else path)
    if file.is_file() and detect_format(file) != "torch":
        return file, *read_scheduler(file)
    contents = _open_file(file, rank_info) if file.is_file() else open_foreign(path, rank_info)
    if contents is not None and contents.names("lr_scheduler"):
        return (
            contents.path,
            contents.identity,
            None,
            read_tree(contents.choose("lr_scheduler", None, "load_checkpoint").value),
        )
    if contents is None or not file.is_file() or contents.names("optimizer") or contents.names("model"):
        raise missing_error(path, "lr_scheduler")
    # The file may hold a scheduler whose keys differ from torch's.
    return file, contents.identity, None, read_tree(TorchFile(file).tree)
