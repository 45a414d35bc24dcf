"""`torch.distributed.checkpoint`: a pickled list of chunks, each a small `torch.save` file within a large one."""

from collections import Counter
from functools import partial
from typing import Any

from booster.checkpoint_io.core.geometry import Box, covers_exactly
from booster.checkpoint_io.errors import CheckpointError, damaged
from booster.checkpoint_io.foreign.nested_dict import from_tree
from booster.checkpoint_io.formats.checksummed_json import checksum, parse_member
from booster.checkpoint_io.formats.contents import CheckpointContents, RankInfo
from booster.checkpoint_io.formats.safe_pickle import load_pickle, load_torch
from booster.checkpoint_io.formats.stored import FunctionReader, StoredPiece, StoredTensor
from booster.checkpoint_io.formats.torch_file import describe_tree, unreadable
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location


def read(path: Location, rank_info: RankInfo) -> CheckpointContents | None:
    index = path if path.name == ".metadata" else path / ".metadata"
    if not index.is_file():
        return None
    data = fs.read_bytes(index, 1 << 32)
    with unreadable(index):
        metadata = load_pickle(data, index).state
    blobs: dict[str, tuple[Location, int, int]] = {}
    for key, place in metadata["storage_data"].items():
        if place.state.get("transform_descriptors"):
            raise CheckpointError(f"{index.parent} is compressed or encrypted. Save it again without extensions.")
        file = parse_member(index.parent, place.state["relative_path"])
        blobs[_key(key.state["fqn"], key.state.get("offset"))] = file, place.state["offset"], place.state["length"]
    for file, end in {file: start + length for file, start, length in sorted(blobs.values())}.items():
        if fs.file_size(file) < end:
            raise damaged(file, "it is truncated")
    source, tree = FunctionReader(partial(_load, blobs)), dict[Any, Any]()
    for name, entry in metadata["state_dict_metadata"].items():
        if entry.origin.endswith("BytesStorageMetadata"):
            value = describe_tree(_load(blobs, _key(name, None)))
        else:
            shape = tuple(entry.state["size"])
            boxes = [Box(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"])) for chunk in entry.state["chunks"]]
            if not covers_exactly(shape, tuple(boxes)):
                raise damaged(index, f"the chunks of '{name}' overlap or leave gaps")
            pieces = [StoredPiece(box, source, _key(name, box.offset)) for box in boxes]
            value = StoredTensor(entry.state["properties"].state[0], shape, pieces)
        *parents, last = (metadata.get("planner_data") or {}).get(name, (name,))
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return from_tree(_with_lists(tree), index.parent, checksum(data), "torch.distributed.checkpoint")


def _key(name: str, offset: Any) -> str:
    return f"{name}@{tuple(offset or ())}"


def _load(blobs: dict[str, tuple[Location, int, int]], key: str) -> Any:
    file, start, length = blobs[key]
    with unreadable(file):
        return load_torch(fs.read_range(file, start, length), file)


def _with_lists(tree: Any) -> Any:
    """Undo DCP's paths, which spell a list as the keys 0, 1 and so on, and all keys of a dict as strings."""
    if not isinstance(tree, dict):
        return tree
    tree = {key: _with_lists(value) for key, value in tree.items()}
    if isinstance(groups := tree.get("param_groups"), list):
        state = tree.get("state", {})  # The key is absent if the optimizer has no state yet.
        own_keys = {str(key): key for group in groups for key in group["params"]}
        tree["state"] = {own_keys.get(key, key): value for key, value in state.items()}
    if isinstance(milestones := tree.get("milestones"), dict):
        tree["milestones"] = Counter({int(step): count for step, count in milestones.items()})
    return [tree[number] for number in range(len(tree))] if tree and tree.keys() == set(range(len(tree))) else tree
