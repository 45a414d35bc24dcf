"""DeepSpeed's own ZeRO checkpoints. Weights come from the fp32 partitions, and nothing is gathered."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io.core.geometry import Shape, covers_exactly
from booster.checkpoint_io.errors import CheckpointError, damaged
from booster.checkpoint_io.foreign.nested_dict import from_tree
from booster.checkpoint_io.formats.checksummed_json import parse_member
from booster.checkpoint_io.formats.contents import CheckpointContents, RankInfo
from booster.checkpoint_io.formats.stored import StoredPiece, StoredTensor
from booster.checkpoint_io.formats.torch_file import TorchFile
from booster.checkpoint_io.layouts.pieces import flat_pieces
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location

_MODEL_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
_OWN_KEYS = """module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments
    data_sampler random_ltd sparse_tensor_module_names ds_config ds_version dp_world_size mp_world_size
    universal_checkpoint_info checkpoint_parallel_dimensions""".split()


class _Span(NamedTuple):
    """Elements `start` onward of a flattened parameter are `count` elements from `at` of a rank's flat tensor."""

    rank: int
    at: int
    start: int
    count: int  # type: ignore[assignment]


def read(path: Location, rank_info: RankInfo) -> CheckpointContents | None:
    if (path / "latest").is_file():
        path = parse_member(path, fs.read_bytes(path / "latest", 4096).decode().strip())
    names = fs.listdir(path) if path.is_dir() else []
    if not (first := next((name for name in _MODEL_FILES if name in names), None)):
        return None
    if odd := next((name for name in names if re.search(r"mp_rank_(?!00)|^layer_|expert", name)), None):
        raise CheckpointError(
            f"{path} has {odd}, from tensor, pipeline or expert parallelism. Only ZeRO alone is read."
        )
    file = TorchFile(path / first, on_progress=rank_info.on_progress)
    saved = file.value
    tree = {"model": dict(file.tree["module"]), "optimizer": file.tree.get("optimizer")}
    tree |= {key: value for key, value in file.tree.items() if key not in _OWN_KEYS and value is not None}
    if saved.get("param_shapes"):
        prefix = "bf16_" if any(name.startswith("bf16_") for name in names) else ""
        ranks = range(saved["dp_world_size"])
        files = [TorchFile(path / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt") for rank in ranks]
        tree["optimizer"] = _read_partitions(files, saved["param_shapes"], tree["model"])
        if first == _MODEL_FILES[1] and saved.get("frozen_param_shapes"):
            files = [TorchFile(path / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt") for rank in ranks]
            for name, shape in saved["frozen_param_shapes"].items():
                fragments = [each.value["frozen_param_fragments"][name] for each in files]
                tree["model"][name] = _join(
                    files, fragments, tuple(shape), list(_even_spans(prod(shape), len(files), 0))
                )
        for alias, original in saved.get("shared_params", {}).items():
            if original in tree["model"]:
                tree["model"][alias] = tree["model"][original]
    contents = from_tree({key: value for key, value in tree.items() if value}, path, file.identity, "DeepSpeed")
    contents.provenance = {"world_size": saved.get("dp_world_size"), "versions": {"deepspeed": saved.get("ds_version")}}
    return contents


def _read_partitions(files: list[TorchFile], shapes: list[dict[str, Any]], weights: dict[str, Any]) -> dict[str, Any]:
    """Puts the fp32 weights into `weights`, and returns the optimizer's `state_dict`, keyed by name."""
    ranks = [file.value["optimizer_state_dict"] for file in files]
    stage3 = "fp32_flat_groups" in ranks[0]
    masters = [rank["fp32_flat_groups" if stage3 else "single_partition_of_fp32_groups"] for rank in ranks]
    inner = [rank["optimizer_state_dict" if stage3 else "base_optimizer_state"] for rank in ranks]
    if not isinstance(inner[0], dict):
        raise CheckpointError(f"{files[0].path} was saved with elastic_checkpoint, without the optimizer's settings.")
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    for number, group in enumerate(shapes):
        flats = [each[number] for each in masters]
        moments = [each["state"].get(number, {}) for each in inner]
        paddings = (ranks[0].get("param_alignment_paddings") or {number: [0] * len(group)})[number]
        position = 0
        for (name, size), padding in zip(group.items(), paddings, strict=True):
            shape = tuple(size)
            if stage3:
                spans = list(_even_spans(prod(shape), len(files), position))
                position += -(-prod(shape) // len(files))
            else:
                spans = list(_consecutive_spans(prod(shape), list(map(len, flats)), position))
                position += prod(shape) + padding
            weights[name] = _join(files, flats, shape, spans)
            for key, value in moments[0].items():
                flat = isinstance(value, torch.Tensor) and value.ndim == 1 and key != "step"
                state[name][key] = _join(files, [each[key] for each in moments], shape, spans) if flat else value
    order = {name: place for place, name in enumerate(weights)}
    groups = [
        {**group, "params": sorted((name for flat in group["params"] for name in shapes[flat]), key=order.__getitem__)}
        for group in inner[0]["param_groups"]
    ]
    return {"state": dict(state), "param_groups": [group for group in groups if group["params"]]}


def _even_spans(numel: int, ranks: int, at: int) -> Iterator[_Span]:
    share = -(-numel // ranks)
    return (_Span(rank, at, rank * share, min(share, numel - rank * share)) for rank in range(ranks))


def _consecutive_spans(numel: int, lengths: list[int], position: int) -> Iterator[_Span]:
    first = 0
    for rank, length in enumerate(lengths):
        low, high = max(position, first), min(position + numel, first + length)
        yield _Span(rank, low - first, low - position, high - low)
        first += length


def _join(files: list[TorchFile], flats: list[torch.Tensor], shape: Shape, spans: list[_Span]) -> StoredTensor:
    pieces = [
        StoredPiece(piece.box, files[rank], files[rank].register(piece.view))
        for rank, at, start, count in spans
        if count > 0
        for piece in flat_pieces("", shape, start, flats[rank].detach().view(-1)[at : at + count])
    ]
    if not covers_exactly(shape, tuple(piece.box for piece in pieces)):
        raise damaged(files[0].path.parent, "its partitions are shorter than the parameters that they should hold")
    return StoredTensor(flats[0].dtype, shape, pieces)
