"""A file, or a folder with a file or subfolder for each object: ColossalAI's, Accelerate's and Trainer's layouts."""

import json
import re
from dataclasses import replace
from typing import Any

from booster.checkpoint_io.errors import damaged
from booster.checkpoint_io.foreign import dcp
from booster.checkpoint_io.foreign.nested_dict import add_other, from_tree
from booster.checkpoint_io.formats.checksummed_json import checksum, parse_member, parsing, read_object
from booster.checkpoint_io.formats.contents import CheckpointContents, RankInfo, SavedItem
from booster.checkpoint_io.formats.filenames import METADATA, RNG, FileNames
from booster.checkpoint_io.formats.index import listed_files
from booster.checkpoint_io.formats.manifest import Manifest, current_version
from booster.checkpoint_io.formats.open import detect_format, kind_of, open_tensors, read_scheduler
from booster.checkpoint_io.formats.safe_pickle import load_pickle
from booster.checkpoint_io.formats.safetensors_reader import SafetensorsFile
from booster.checkpoint_io.formats.stored import read_box
from booster.checkpoint_io.formats.torch_file import TorchFile
from booster.checkpoint_io.formats.user_metadata import parse_metadata
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location

_KINDS = ("model", "optimizer")
_MEMBER = re.compile(
    r"((?:pytorch_)?(?:model(?:ing)?|optim(?:izer)?)|(?:lr_)?scheduler|scaler|custom_checkpoint|state_dict)"
    r"((?:_fsdp)?(?:_\d+)?)(?:\.(?:safetensors|bin|pt|pth|pkl))?"
)


def read(path: Location, rank_info: RankInfo) -> CheckpointContents | None:
    if not path.is_dir():
        return read_file(file, rank_info) if (file := current_version(path)).exists() else None
    names = fs.listdir(path)
    members = _members(path, names)
    found = {name: each for name, file in sorted(members.items()) if (each := _read_member(file, rank_info))}
    if not found:  # Shards without an index are what an unfinished first save leaves.
        return None
    for name, folder in members.items():
        if name not in found and not _is_whole_run(folder) and _has_shards(folder):
            raise damaged(folder, "it has shards, but no index")
    # This is Determined's layout, whose other files are only metadata.
    if len(found) == 1 and len(names) > 1 and "state_dict" in found:
        return found["state_dict"]
    form = "Accelerate" if "random_states_0.pkl" in names else "ColossalAI" if "modeling" in names else None
    forms = {each.format for each in found.values()}
    form = "Booster" if forms == {"Booster"} else form or " and ".join(sorted(forms))
    contents = CheckpointContents(path, form, checksum("".join(each.identity for each in found.values()).encode()))
    for name, each in found.items():
        main = {key: item for key, item in each.items.items() if item.kind != "object"}
        if name.startswith(("custom_checkpoint", "scaler")):
            add_other(contents, name, TorchFile(members[name]).tree)
        elif len(main) == 1:
            contents.items[name] = next(iter(main.values()))
        else:
            contents.items |= {f"{name}/{key}": item for key, item in each.items.items()}
        contents.metadata |= each.metadata if main else {}
    if "trainer_state.json" in names:
        contents.metadata |= {k: v for k, v in read_object(path / "trainer_state.json").items() if k != "log_history"}
    if METADATA in names:
        contents.metadata |= parse_metadata(fs.read_bytes(path / METADATA, 1 << 28), path / METADATA)
    return contents


def _members(folder: Location, names: list[str]) -> dict[str, Location]:
    """A folder's files and subfolders, keyed by the name of the object that each may hold."""
    members = {}
    for name in names:
        path, stem = folder / name, name.partition(".")[0]
        if match := _MEMBER.fullmatch(name):
            members[match[1] + match[2].replace("_fsdp", "")] = path
        elif path.is_dir() and any(FileNames.of_entry(kind, each) for kind in _KINDS for each in fs.listdir(path)):
            # Not a Trainer's output folder with its `checkpoint-500`, which is another state of the same objects.
            members |= {} if re.search(r"\d", name) or name.startswith(".") else {name: path}
        elif (name.endswith(".safetensors") and not re.search(r"-\d{5}|^\.", name)) or name == "adapter_model.bin":
            members[stem] = path
    for kind in _KINDS:
        file_sets = {file_names for name in names if (file_names := FileNames.of_entry(kind, name))} | {FileNames(kind)}
        members = {name: file for name, file in members.items() if not FileNames.of_entry(kind, file.name)}
        for file_names in file_sets:
            entries = (current_version(folder / name, names) for name in file_names.entries())
            if (
                entry := next((entry for entry in entries if entry.name in names and entry.exists()), None)
            ) is not None:
                members[f"{kind}_{file_names.prefix}" if file_names.prefix else kind] = entry
    return members


def _is_whole_run(path: Location) -> bool:
    """A whole-run checkpoint stands alone, and is never a member of the folder around it."""
    return Manifest.exists(path) or (path / RNG).exists()


def _has_shards(folder: Location) -> bool:
    return any(FileNames(kind).is_shard(name) for kind in _KINDS for name in fs.listdir(folder))


def _read_member(path: Location, rank_info: RankInfo) -> CheckpointContents | None:
    return None if _is_whole_run(path) else dcp.read(path, rank_info) or read(path, rank_info)


def read_file(path: Location, rank_info: RankInfo) -> CheckpointContents:
    """A single file, or an index with its shards."""
    form = "json" if path.suffix == ".json" else detect_format(path)
    if form == "torch":
        file = TorchFile(path, on_progress=rank_info.on_progress)
        return from_tree(file.tree, path, file.identity, "Booster" if TorchFile.is_ours(path) else "torch.save")
    kind = kind_of(path, form)
    if kind == "lr_scheduler":
        identity, _, state = read_scheduler(path)
        return CheckpointContents(path, "Booster", identity, {kind: SavedItem(kind, value=state)})
    if kind is None and (contents := read_colossalai_optimizer(path)) is not None:
        return contents
    stored = open_tensors(path, kind or "model", rank_info)
    if kind is None:
        stored = replace(stored, content={"aliases": {}, "extra": {}})
    form = "Booster" if kind else "safetensors" if form != "json" else "Hugging Face"
    return CheckpointContents(path, form, stored.identity, {kind or "model": SavedItem(kind or "model", stored)})


def read_colossalai_optimizer(path: Location) -> CheckpointContents | None:
    """Read from an index, or from the single safetensors file that ColossalAI's background save writes."""
    with parsing(path):
        tree = _colossalai_optimizer(path)
        return tree and from_tree(tree, path, str(fs.file_size(path)), "ColossalAI")


def _colossalai_optimizer(path: Location) -> Any:
    if path.suffix != ".json" and detect_format(path) == "safetensors":
        tree = (
            _nested(path)
            if all(re.match(r"state\.\d+\.|param_groups", k) for k in SafetensorsFile(path).tensors())
            else {}
        )
        return tree if "param_groups" in tree else None
    index = read_object(path)
    if not isinstance(metadata := index.get("metadata"), dict) or "param_groups" not in metadata:
        return None
    state: dict[Any, Any] = {}
    for file in listed_files(index, path).values():
        shard = _nested(file)["state"] if file.suffix == ".safetensors" else TorchFile(file).tree
        state |= {int(number): values for number, values in shard.items()}
    return {"state": state, "param_groups": TorchFile(parse_member(path.parent, metadata["param_groups"])).tree}


def _nested(path: Location) -> dict[str, Any]:
    """ColossalAI's background save has flat keys, and stores other values than tensors as pickled bytes."""
    file = SafetensorsFile(path)
    tensors, pickled = file.tensors(), json.loads(file.header.metadata.get("non_tensor_keys", "[]"))
    tree: dict[str, Any] = {"state": {}}
    for key, tensor in tensors.items():
        value = load_pickle(read_box(tensor).numpy().tobytes(), path) if key in pickled else tensor
        if key.startswith("state."):
            _, number, name = key.split(".", 2)
            tree["state"].setdefault(int(number), {})[name] = value
        else:
            tree[key] = value
    return tree
