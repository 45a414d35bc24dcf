"""From the path given to `load_model` and its siblings to the object there, in Booster's format or another."""

from typing import Any

from booster.checkpoint_io.contents import Contents, Reader
from booster.checkpoint_io.documents import parsing
from booster.checkpoint_io.errors import CheckpointMissingError
from booster.checkpoint_io.foreign import folders, open_foreign, swin
from booster.checkpoint_io.manifest import current_version
from booster.checkpoint_io.naming import Naming
from booster.checkpoint_io.opening import find_entry, missing, open_tensors, sniff
from booster.checkpoint_io.scheduler_state import read_scheduler
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.stored import Stored
from booster.checkpoint_io.torch_format import TorchFile
from booster.checkpoint_io.trees import read_tree


def _open_file(path: Location, reader: Reader) -> Contents:
    with parsing(path):
        return swin.read(path, reader) or folders.read_file(path, reader)


def find_tensors(path: Location, kind: str, prefix: str | None, reader: Reader) -> Stored:
    try:
        entry = find_entry(path, kind, prefix)
    except CheckpointMissingError:
        if path.is_dir() and any(Naming.of_entry(kind, name) for name in access.names_in(path)):  # under another prefix
            raise
        if (contents := open_foreign(path, reader)) is None or not contents.names(kind):
            raise
        return contents.tensors(kind, prefix, "prefix=")
    if entry.suffix != ".json" and sniff(entry) == "torch":
        return _open_file(entry, reader).tensors(kind, None if path.is_dir() else prefix, "prefix=")
    if kind == "optimizer" and (contents := folders.read_colossalai_optimizer(entry)) is not None:
        return contents.tensors(kind, None, "prefix=")
    return open_tensors(entry, kind, reader)


def find_scheduler(path: Location, reader: Reader) -> tuple[Location, str, str | None, Any]:
    """Its file, identity, class and state."""
    file = current_version(path / "lr_scheduler" if path.is_dir() else path)
    if file.is_file() and sniff(file) != "torch":
        return file, *read_scheduler(file)
    contents = _open_file(file, reader) if file.is_file() else open_foreign(path, reader)
    if contents is not None and contents.names("lr_scheduler"):
        return (
            contents.path,
            contents.identity,
            None,
            read_tree(contents.choose("lr_scheduler", None, "load_checkpoint").value),
        )
    if contents is None or not file.is_file() or contents.names("optimizer") or contents.names("model"):
        raise missing(path, "lr_scheduler")
    return file, contents.identity, None, read_tree(TorchFile(file).tree)  # of a class with other keys than torch's
