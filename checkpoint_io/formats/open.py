"""Opening the tensors at a path: finding the entry point, detecting its format, and parsing it."""

from typing import Any

from booster.checkpoint_io.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointMismatchError,
    CheckpointMissingError,
    damaged,
    join_truncated,
)
from booster.checkpoint_io.formats.checksummed_json import checksum, parsing, read_object, verify_document
from booster.checkpoint_io.formats.contents import RankInfo
from booster.checkpoint_io.formats.filenames import PIECES, FileNames, item_name, item_target
from booster.checkpoint_io.formats.index import FileInfo, listed_files, parse_index
from booster.checkpoint_io.formats.json_codec import decode
from booster.checkpoint_io.formats.manifest import Manifest, current_version
from booster.checkpoint_io.formats.safetensors_reader import SafetensorsFile
from booster.checkpoint_io.formats.stored import StoredTensorSet
from booster.checkpoint_io.formats.torch_file import TorchFile, is_torch_file
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location


def missing_error(path: Location, wanted: str) -> CheckpointMissingError:
    folders = [path, *path.parents]
    if link := next((each for each in folders if each.is_symlink() and not each.exists()), None):
        return CheckpointMissingError(f"{link} is a link to {link.resolve()}, which does not exist. Check the link.")
    existing = next((folder for folder in folders if folder.exists()), folders[-1])
    names = [name for name in fs.listdir(existing) if not name.startswith(".")]
    problem = f"{path} holds no {wanted}" if existing == path else f"{path} does not exist"
    return CheckpointMissingError(
        f"{problem}. Check the path; {existing} contains: {join_truncated(names, 10) or 'nothing'}."
    )


def find_entry(path: Location, kind: str, prefix: str | None) -> Location:
    """The index or single file that a path stands for."""
    if not path.is_dir():
        if not (entry := current_version(path)).exists():
            raise missing_error(path, kind)
        return entry
    names = fs.listdir(path)
    if kind == "model" and not prefix and _holds_pieces(path, names):
        prefix = PIECES
    for name in FileNames(kind, prefix).entries():
        if (entry := current_version(path / name, names)).name in names and entry.exists():
            return entry
    variants = {file_names.prefix for name in names if (file_names := FileNames.of_entry(kind, name))} - {None}
    if not prefix and len(variants) == 1:
        return find_entry(path, kind, variants.pop())
    if variants:
        raise CheckpointMissingError(
            f"{path} holds {kind}s under the prefixes {sorted(map(str, variants))}. Pass one as prefix=."
        )
    if Manifest.exists(path) and (path / item_name(kind)).is_dir():
        return find_entry(path / item_name(kind), kind, prefix)
    raise missing_error(path, f"{kind} checkpoint ({join_truncated(FileNames(kind, prefix).entries())})")


def _holds_pieces(folder: Location, names: list[str]) -> bool:
    """Whole weights may lie beside them, if the save that replaced those was killed. The manifest then decides."""
    index = item_target(folder, "model", in_pieces=True).entry
    if not any(index.name in name for name in names):
        return False
    root = next((each for each in folder.parents if Manifest.exists(each)), None)
    return root is not None and index in Manifest.read(root).documents


def detect_format(path: Location) -> str:
    """A file's format by its first bytes, whatever its name: "torch", "json" or "safetensors"."""
    start = fs.read_start(path, 64)[0]
    if start.startswith(b"version https://git-lfs"):
        raise damaged(path, "it is a Git LFS pointer; fetch the real file with 'git lfs pull'")
    if is_torch_file(start):
        return "torch"
    # A safetensors file starts with a length, whose first byte may equal "{". But JSON has no zero bytes.
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return "json" if text.startswith(b"{") and b"\0" not in start else "safetensors"


def kind_of(entry: Location, form: str) -> str | None:
    """What Booster saved in an index, a JSON document or a safetensors file. None if it is another library's."""
    body = verify_document(read_object(entry), entry) if form == "json" else SafetensorsFile(entry).header.body
    with parsing(entry):
        return None if body is None else "model" if body["kind"] == "shard" else str(body["kind"])


def open_tensors(entry: Location, kind: str, rank_info: RankInfo) -> StoredTensorSet:
    """Describe the tensors of an index or of a safetensors file."""
    if entry.suffix == ".json" or detect_format(entry) == "json":
        return open_index(read_object(entry), entry, kind, rank_info)
    file = SafetensorsFile(entry)
    stored = StoredTensorSet(entry, file.header.checksum, file.tensors())
    if file.header.body is not None:
        with parsing(entry):
            check_kind(entry, str(file.header.body["kind"]), kind)
            stored.kind, stored.content = kind, dict(file.header.body["content"])
    return stored


def open_index(document: dict[str, Any], path: Location, kind: str, rank_info: RankInfo) -> StoredTensorSet:
    def open_file(file: Location, info: FileInfo | None = None) -> SafetensorsFile | TorchFile:
        return (
            SafetensorsFile(file, info)
            if file.suffix == ".safetensors"
            else TorchFile(file, info, rank_info.on_progress)
        )

    body = verify_document(document, path)
    if body is not None:
        with parsing(path):
            check_kind(path, str(body["kind"]), kind)
        stored = parse_index(document, body, path, open_file)
        try:
            fs.map_requests(path, lambda reader: reader.check(), stored.readers[rank_info.rank :: rank_info.size])
        except CheckpointDamagedError:
            listed = listed_files(document, path).values()
            existing = fs.existing_sizes(listed)
            if len(lost := [file.name for file in listed if file not in existing]) > 1:
                raise damaged(path.parent, f"these files are missing: {', '.join(lost)}") from None
            raise
        return stored
    if "weight_map" not in document:
        raise CheckpointError(f"{path} is not an index of a {kind}: it has no weight_map. Pass the folder instead.")
    files = {name: open_file(file) for name, file in listed_files(document, path).items()}
    fs.map_requests(path, lambda file: file.open(), files.values())
    held = {name: file.tensors() for name, file in files.items()}
    tensors = {}
    for key, name in document["weight_map"].items():
        if key not in held[name]:
            raise damaged(files[name].path, f"it lacks '{key}', which the index lists")
        tensors[key] = held[name][key]
    checksums = [file.identity if isinstance(file, TorchFile) else file.header.checksum for file in files.values()]
    return StoredTensorSet(path, checksum("".join(checksums).encode()), tensors)


def check_kind(path: Location, found: str, wanted: str) -> None:
    if found == "shard":
        raise CheckpointMismatchError(f"{path} is only one shard of a checkpoint. Pass its folder.")
    if found != wanted:
        raise CheckpointMismatchError(f"{path} holds a saved {found}, but the {wanted} was asked for. Check the path.")


def read_scheduler(path: Location, document: dict[str, Any] | None = None) -> tuple[str, str | None, Any]:
    """The identity, class name and state of a scheduler in one of Booster's JSON files."""
    document = read_object(path) if document is None else document
    body = verify_document(document, path)
    if body is None:
        raise CheckpointMismatchError(f"{path} is not a scheduler that Booster or torch saved. Check the path.")
    with parsing(path):
        check_kind(path, body["kind"], "lr_scheduler")
        return document["booster_checksum"], body["class"] and str(body["class"]), decode(body["state"])
