"""From a path to a description of the tensors there: find the entry, tell its format, parse it."""

from typing import Any

from booster.checkpoint_io.contents import Reader
from booster.checkpoint_io.documents import checksum, parsing, read_object, unseal
from booster.checkpoint_io.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointMismatchError,
    CheckpointMissingError,
    damaged,
    listing,
)
from booster.checkpoint_io.index import Receipt, listed_files, parse_index
from booster.checkpoint_io.manifest import Manifest, current_version
from booster.checkpoint_io.naming import Naming, part_name
from booster.checkpoint_io.read import SafetensorsFile
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.stored import Stored
from booster.checkpoint_io.torch_format import TorchFile, is_torch_file


def missing(path: Location, wanted: str) -> CheckpointMissingError:
    folders = [path, *path.parents]
    existing = next((folder for folder in folders if folder.exists()), folders[-1])
    names = [name for name in access.names_in(existing) if not name.startswith(".")]
    problem = f"{path} holds no {wanted}" if existing == path else f"{path} does not exist"
    return CheckpointMissingError(f"{problem}. Check the path; {existing} contains: {listing(names, 10) or 'nothing'}.")


def find_entry(path: Location, kind: str, prefix: str | None) -> Location:
    """The index or single file that a path stands for."""
    if not path.is_dir():
        if not (entry := current_version(path)).exists():
            raise missing(path, kind)
        return entry
    names = access.names_in(path)
    for name in Naming(kind, prefix).entries():
        if (entry := current_version(path / name, names)).name in names and entry.exists():
            return entry
    variants = {naming.prefix for name in names if (naming := Naming.of_entry(kind, name))} - {None}
    if not prefix and len(variants) == 1:
        return find_entry(path, kind, variants.pop())
    if variants:
        raise CheckpointMissingError(
            f"{path} holds {kind}s under the prefixes {sorted(map(str, variants))}. Pass one as prefix=."
        )
    if Manifest.exists(path) and (path / part_name(kind)).is_dir():
        return find_entry(path / part_name(kind), kind, prefix)
    raise missing(path, f"{kind} checkpoint ({listing(Naming(kind, prefix).entries())})")


def sniff(path: Location) -> str:
    """A file's format by its first bytes, whatever its name: "torch", "json" or "safetensors"."""
    start = access.read_start(path, 64)[0]
    if start.startswith(b"version https://git-lfs"):
        raise damaged(path, "it is a Git LFS pointer; fetch the real file with 'git lfs pull'")
    if is_torch_file(start):
        return "torch"
    # The length that opens a safetensors file may begin with the byte of a brace, but JSON has no zero bytes.
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return "json" if text.startswith(b"{") and b"\0" not in start else "safetensors"


def kind_of(entry: Location, form: str) -> str | None:
    """What Booster saved in an index, a JSON document or a safetensors file. None if it is another library's."""
    body = unseal(read_object(entry), entry) if form == "json" else SafetensorsFile(entry).header.body
    with parsing(entry):
        return None if body is None else "model" if body["kind"] == "shard" else str(body["kind"])


def open_tensors(entry: Location, kind: str, reader: Reader) -> Stored:
    """An index, or a safetensors file."""
    if entry.suffix == ".json" or sniff(entry) == "json":
        return open_index(read_object(entry), entry, kind, reader)
    file = SafetensorsFile(entry)
    stored = Stored(entry, file.header.checksum, file.tensors())
    if file.header.body is not None:
        with parsing(entry):
            check_kind(entry, str(file.header.body["kind"]), kind)
            stored.kind, stored.content = kind, dict(file.header.body["content"])
    return stored


def open_index(document: dict[str, Any], path: Location, kind: str, reader: Reader) -> Stored:
    def open_file(file: Location, receipt: Receipt | None = None) -> SafetensorsFile | TorchFile:
        return (
            SafetensorsFile(file, receipt) if file.suffix == ".safetensors" else TorchFile(file, receipt, reader.tick)
        )

    body = unseal(document, path)
    if body is not None:
        with parsing(path):
            check_kind(path, str(body["kind"]), kind)
        stored = parse_index(document, body, path, open_file)
        try:
            access.each(path, lambda source: source.check(), stored.sources[reader.rank :: reader.size])
        except CheckpointDamagedError:
            sizes = access.sizes_of(listed_files(document, path).values())
            if len(lost := [file.name for file, size in sizes.items() if size is None]) > 1:
                raise damaged(path.parent, f"these files are missing: {', '.join(lost)}") from None
            raise
        return stored
    if "weight_map" not in document:
        raise CheckpointError(f"{path} is not an index of a {kind}: it has no weight_map. Pass the folder instead.")
    files = {name: open_file(file) for name, file in listed_files(document, path).items()}
    access.each(path, lambda file: file.open(), files.values())
    held = {name: file.tensors() for name, file in files.items()}
    tensors = {}
    for key, name in document["weight_map"].items():
        if key not in held[name]:
            raise damaged(files[name].path, f"it lacks '{key}', which the index lists")
        tensors[key] = held[name][key]
    marks = [file.identity if isinstance(file, TorchFile) else file.header.checksum for file in files.values()]
    return Stored(path, checksum("".join(marks).encode()), tensors)


def check_kind(path: Location, found: str, wanted: str) -> None:
    if found == "shard":
        raise CheckpointMismatchError(f"{path} is only one shard of a checkpoint. Pass its folder.")
    if found != wanted:
        raise CheckpointMismatchError(f"{path} holds a saved {found}, but the {wanted} was asked for. Check the path.")
