"""Optimizers as tensor sets, keyed by parameter name. docs/format.md lists the forms that a state value takes."""

from collections import Counter
from typing import Any

import torch

from booster.checkpoint_io.core.dtypes import dtype_name
from booster.checkpoint_io.core.torch_internals import is_dtensor
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import Content, compact_json
from booster.checkpoint_io.formats.contents import CheckpointContents, SavedItem
from booster.checkpoint_io.formats.filenames import SaveTarget, item_target
from booster.checkpoint_io.formats.json_codec import encode
from booster.checkpoint_io.formats.optimizer_state_dict import format_shard_key, settings_of, to_state_dict
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.base import ConvertibleHandler, Export, StateItem
from booster.checkpoint_io.handlers.context import Context, is_optimizer
from booster.checkpoint_io.handlers.optimizer_load import prepare_optimizer_load
from booster.checkpoint_io.layouts.layout import OptimizerLayout
from booster.checkpoint_io.layouts.pieces import Piece, tensor_pieces
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.save.plan_exchange import digest
from booster.checkpoint_io.save.request import ContentMerger, SaveRequest, TensorSet


class OptimizerHandler(ConvertibleHandler):
    kind = "optimizer"

    def accepts(self, value: object) -> bool:
        return is_optimizer(value)

    def save(self, context: Context, request: SaveRequest, item: StateItem) -> Content:
        layout = context.optimizer_layout(item.value)
        add_optimizer(request, layout, item_target(context.path / item.name, self.kind))
        request.trained.append(list(layout.parameters))
        return self.manifest_entry(type(layout.optimizer))

    def open(self, reader: RunReader, name: str) -> SavedItem:
        return SavedItem(self.kind, reader.open_tensors(item_target(reader.root / name, self.kind)))

    def load(self, context: Context, reader: RunReader, item: StateItem, *, strict: bool) -> LoadRequest:
        stored = self.open(reader, item.name).tensor_set
        return prepare_optimizer_load(context.optimizer_layout(item.value), stored, context.load_options, strict=strict)

    def load_foreign(
        self, context: Context, contents: CheckpointContents, saved: SavedItem, item: StateItem, *, strict: bool
    ) -> LoadRequest:
        return prepare_optimizer_load(
            context.optimizer_layout(item.value), saved.tensor_set, context.load_options, strict=strict
        )

    def export(self, saved: SavedItem) -> Export:
        return Export(saved.tensor_set.tensors, saved.tensor_set.content)

    def to_state_dict(self, content: Content, tensors: dict[str, torch.Tensor]) -> Any:
        return to_state_dict(content, tensors)


def add_optimizer(request: SaveRequest, layout: OptimizerLayout, target: SaveTarget) -> None:
    layout.before_save()
    optimizer = layout.optimizer
    pieces: list[Piece] = []
    parameters, optimizer_updated = {}, dict[str, torch.Tensor]()
    for name, parameter in layout.parameters.items():
        state = layout.state(name) if layout.holds_state(name) else {}
        # Under ZeRO-1, most parameters have no state on this rank.
        if not state and not layout.ownership.is_first(name):
            continue
        optimizer_updated |= {f"{name}/{key}": value for key, value in state.items() if isinstance(value, torch.Tensor)}
        parameters[name] = {
            "shape": list(parameter.shape),
            "dtype": dtype_name(parameter.dtype),
            "state": {_key(name, key): _describe(layout, name, key, value, pieces) for key, value in state.items()},
        }
    shared = {key: value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)}
    extra = {}
    if type(optimizer).state_dict is not torch.optim.Optimizer.state_dict:
        extra = {key: value for key, value in optimizer.state_dict().items() if key not in ("state", "param_groups")}
    content: Content = {
        "class": type(optimizer).__name__,
        "groups": [
            {"params": names, "settings": encode(settings_of(group), f"optimizer.param_groups[{number}]")}
            for number, (names, group) in enumerate(zip(layout.groups, layout.param_groups, strict=True))
        ],
        "parameters": parameters,
        "shared": encode(shared, "optimizer.state"),
        "extra": encode(extra, "optimizer.state_dict()"),
    }
    if layout.omits_frozen:
        content["omits_frozen"] = True
    if layout.wrapper_state is not None:
        content["wrapper"] = encode(layout.wrapper_state.read(), "the engine's counters")
    if not layout.ownership.is_first_of_any:
        content = {"parameters": parameters}
    if not layout.ownership.first_holders:
        content["members"] = digest(layout.groups)
    request.sets.append(
        TensorSet(
            target,
            pieces,
            content,
            _OptimizerMerger(),
            to_state_dict=to_state_dict,
            optimizer_updated=optimizer_updated,
        )
    )


def _key(name: str, key: object) -> str:
    if not isinstance(key, str):
        raise CheckpointError(f"The optimizer's state for '{name}' has the key {key!r}. Only strings can be stored.")
    return key


def _describe(layout: OptimizerLayout, name: str, key: str, value: Any, pieces: list[Piece]) -> Content:
    stored_name = f"{name}/{key}"
    own = layout.elementwise_pieces(name, key, value, stored_name)
    if own is not None:
        pieces += own
        return {"elementwise": stored_name}
    if is_dtensor(value):
        pieces += tensor_pieces(stored_name, value)
        return {"global": stored_name, "dims": [getattr(placement, "dim", None) for placement in value.placements]}
    scalar = not isinstance(value, torch.Tensor | list | tuple | dict) or getattr(value, "ndim", None) == 0
    shard = layout.shard_key(name)
    box = None if shard is None else format_shard_key(shard)
    base = stored_name if box is None else f"{stored_name}[{box}]"

    def sink(tensor: torch.Tensor, where: str) -> str | None:
        if scalar:
            return None
        pieces.extend(tensor_pieces(base + where.removeprefix(stored_name), tensor))
        return base + where.removeprefix(stored_name)

    data = encode(value, stored_name, sink)
    return {"value": data} if box is None else {"by_shard": {box: data}}


class _OptimizerMerger(ContentMerger):
    def dedup_key(self, content: Content) -> object:
        """It leaves out which shard a value belongs to, so ranks with equal step counts get the same key."""
        return (
            content.get("members"),
            [group["params"] for group in content.get("groups", ())],
            [
                (name, key, list(spec["by_shard"].values()) if "by_shard" in spec else spec)
                for name, fields in content["parameters"].items()
                for key, spec in fields["state"].items()
            ],
        )

    def needs_all_ranks(self, merged: Content) -> bool:
        """A value that differs between shards is stored for each shard."""
        return any("by_shard" in spec for fields in merged["parameters"].values() for spec in fields["state"].values())

    def merge(self, contents: list[Content]) -> Content:
        parameters: dict[str, Content] = {}
        for content in contents:
            if content.get("members") != contents[0].get("members"):
                raise CheckpointError("Ranks disagree about the optimizer's parameters. Build it alike on every rank.")
            for name, fields in content["parameters"].items():
                state = parameters.setdefault(name, {**fields, "state": {}})["state"]
                for key, spec in fields["state"].items():
                    merged = state.setdefault(key, {"by_shard": {}} if "by_shard" in spec else spec)
                    for box, data in spec.get("by_shard", {}).items():
                        merged["by_shard"].setdefault(box, data)
        for fields in parameters.values():
            for key, spec in fields["state"].items():
                if "by_shard" in spec:
                    value, *others = spec["by_shard"].values()
                    if all(other == value for other in others):
                        fields["state"][key] = {"value": value}
        first = {key: value for key, value in contents[0].items() if key != "members"}
        return first | {"groups": _join_groups(contents), "parameters": parameters}


def _join_groups(contents: list[Content]) -> list[Content]:
    """The groups of a pipeline's stages are parts of one group if they have the same settings."""
    joined: dict[tuple[str, int], Content] = {}
    placed: set[str] = set()
    for content in contents:
        seen = Counter[str]()
        for group in content.get("groups", ()):
            seen[settings := compact_json(group["settings"])] += 1
            whole = joined.setdefault((settings, seen[settings]), {**group, "params": []})
            whole["params"] += [name for name in group["params"] if name not in placed]
        placed.update(name for group in content.get("groups", ()) for name in group["params"])
    return list(joined.values())
