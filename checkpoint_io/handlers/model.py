"""Models as tensor sets: what to store of one."""

from dataclasses import replace
from typing import Any

import torch

from booster.checkpoint_io.core.torch_internals import module_versions
from booster.checkpoint_io.errors import CheckpointError, join_truncated
from booster.checkpoint_io.formats.checksummed_json import Content, parse_object, read_object
from booster.checkpoint_io.formats.contents import CheckpointContents, SavedItem
from booster.checkpoint_io.formats.filenames import FileNames, SaveTarget, item_target
from booster.checkpoint_io.formats.json_codec import decode, encode
from booster.checkpoint_io.formats.stored import StoredTensor, StoredTensorSet
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers import huggingface
from booster.checkpoint_io.handlers.base import ConvertibleHandler, Export, StateItem
from booster.checkpoint_io.handlers.context import Context, is_model
from booster.checkpoint_io.handlers.loading_code import prefixes_with_code
from booster.checkpoint_io.handlers.model_load import prepare_model_load
from booster.checkpoint_io.layouts.layout import ModelLayout, without_wrappers
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.save.request import ContentMerger, SaveRequest, TensorSet
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.version import TYPED_FORMAT


class ModelHandler(ConvertibleHandler):
    kind = "model"

    def accepts(self, value: object) -> bool:
        return is_model(value)

    def save(self, context: Context, request: SaveRequest, item: StateItem) -> Content:
        layout, folder = context.model_layout(item.value), context.path if item.at_top else context.path / item.name
        if item.kept_frozen is not None:
            layout.omit_frozen(item.kept_frozen)
        in_pieces = not request.gather_weights
        target = item_target(folder, self.kind, in_pieces=in_pieces)._replace(first_generation=2 if item.at_top else 1)
        add_model(request, layout, target, None, coordinator=context.comm.is_coordinator)
        if item.at_top or layout.omits_frozen:
            request.manifest["format"] = TYPED_FORMAT
        flags = {name: True for name, is_set in (("at_top", item.at_top), ("in_pieces", in_pieces)) if is_set}
        return self.manifest_entry(huggingface.user_class(layout.module)) | flags

    def open(self, reader: RunReader, name: str) -> SavedItem:
        entry = reader.items[name]
        target = item_target(reader.root if entry.at_top else reader.root / name, self.kind, in_pieces=entry.in_pieces)
        return SavedItem(self.kind, reader.open_tensors(target))

    def load(self, context: Context, reader: RunReader, item: StateItem, *, strict: bool) -> LoadRequest:
        layout = context.model_layout(item.value)
        stored = self.open(reader, item.name).tensor_set
        return prepare_model_load(layout, stored, context.comm, context.load_options, strict=strict)[0]

    def load_foreign(
        self, context: Context, contents: CheckpointContents, saved: SavedItem, item: StateItem, *, strict: bool
    ) -> LoadRequest:
        layout = context.model_layout(item.value)
        return prepare_model_load(layout, saved.tensor_set, context.comm, context.load_options, strict=strict)[0]

    def export(self, saved: SavedItem) -> Export:
        return Export(*export_weights(saved.tensor_set, alias_tied=True))

    def export_documents(self, saved: SavedItem, path: Location) -> dict[Location, bytes]:
        return {path / name: data for name, data in huggingface.read_companions(saved.tensor_set.path.parent).items()}

    def to_state_dict(self, content: Content, tensors: dict[str, torch.Tensor]) -> Any:
        return _to_state_dict(content, tensors)


def add_model(
    request: SaveRequest, layout: ModelLayout, target: SaveTarget, dtype: torch.dtype | None, *, coordinator: bool
) -> None:
    layout.before_save()
    pieces, aliases = layout.pieces(), dict(layout.aliases)
    if huggingface.is_pretrained(layout.module) and not layout.omits_frozen:
        # A tie that the model's config does not declare would come back from `from_pretrained` as a random tensor.
        for alias in sorted(aliases.keys() - huggingface.restored_ties(layout.module)):
            original = aliases.pop(alias)
            pieces += [replace(piece, name=alias) for piece in pieces if piece.name == original]
        if coordinator and target.file_names is not None:
            files = huggingface.side_files(layout.module, dtype or layout.float_dtype)
            if request.root is None or not fs.is_remote(request.root):  # Requests would hold up training.
                _check_shared_config(target, files["config.json"])
            request.documents.update({target.folder / name: data for name, data in files.items()})
    if dtype is not None:
        check_range(pieces, dtype)
    content = {"aliases": aliases, "extra": encode(layout.extra, "the model's state_dict()")}
    if layout.omits_frozen:
        content["omits_frozen"] = True
    if layout.allows_loading_code and prefixes_with_code(layout.module, ()):
        content["versions"] = encode(module_versions(layout.entries), "the metadata of the model's state_dict()")
    optimizer_updated: dict[str, torch.Tensor] = {
        name: t for name, t in layout.tensors.items() if isinstance(t, torch.nn.Parameter)
    }
    request.sets.append(
        TensorSet(
            target,
            pieces,
            content,
            _StageMerger(),
            whole=request.gather_weights,
            float_dtype=dtype,
            to_state_dict=_to_state_dict,
            optimizer_updated=optimizer_updated,
            trainable={name for name, parameter in optimizer_updated.items() if parameter.requires_grad},
        )
    )


class _StageMerger(ContentMerger):
    """Each stage of a pipeline has its own ties, extra state and module versions."""

    def dedup_key(self, content: Content) -> object:
        return content["aliases"], list(decode(content["extra"])), content.get("versions")

    def merge(self, contents: list[Content]) -> Content:
        if len(contents) == 1:
            return contents[0]
        merged: dict[str, dict[str, Any]] = {}
        for content in contents:
            for field in content.keys() - {"omits_frozen"}:
                merged[field] = decode(content[field]) | merged.get(field, {})
        return contents[0] | {field: encode(entries, field) for field, entries in merged.items()}


def _check_shared_config(target: SaveTarget, config: bytes) -> None:
    """Models under different prefixes in one folder share its config, so only their dtypes may differ."""
    path = target.folder / "config.json"
    others = {FileNames.of_entry("model", name) for name in fs.listdir(target.folder)} - {None, target.file_names}
    if others and path.exists():
        old, new = read_object(path), parse_object(config, path)
        if changed := [
            key for key in old.keys() & new.keys() - huggingface.INCIDENTAL_SETTINGS if old[key] != new[key]
        ]:
            raise CheckpointError(
                f"{path} also serves a model under another prefix, and this one differs in "
                f"{join_truncated(sorted(changed))}. Save it to a folder of its own."
            )


def check_range(pieces: list[Piece], dtype: torch.dtype) -> None:
    limit = torch.finfo(dtype).max
    for piece in pieces:
        view = piece.view
        if view.is_floating_point() and view.numel() and torch.finfo(view.dtype).max > 2 * limit:
            low, high = (float(bound) for bound in torch.aminmax(view))
            if limit < max(-low, high) < float("inf"):
                raise CheckpointError(
                    f"'{piece.name}' holds {max(low, high, key=abs):g}, beyond the range of {dtype}. Save it as "
                    "bfloat16 or float32."
                )


def _to_state_dict(content: Content, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    aliases = {alias: tensors[original] for alias, original in content["aliases"].items()}
    return {**tensors, **aliases, **decode(content["extra"])}


def export_weights(stored: StoredTensorSet, *, alias_tied: bool) -> tuple[dict[str, StoredTensor], Content]:
    """The weights and content of a model of any format. With `alias_tied`, a tied tensor is kept only once."""
    tensors, aliases, first = {}, dict(stored.content.get("aliases", {})), dict[StoredTensor, str]()
    names = without_wrappers(list(stored.tensors)) if stored.kind is None else stored.tensors
    for name, tensor in zip(names, stored.tensors.values(), strict=True):
        if alias_tied and (original := first.setdefault(tensor, name)) != name:
            aliases[name] = original
        else:
            tensors[name] = tensor
    flags = {"omits_frozen": True} if stored.content.get("omits_frozen") else {}
    return tensors, {"aliases": aliases, "extra": stored.content.get("extra", {}), **flags}
