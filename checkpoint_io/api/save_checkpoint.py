"""Saving a whole run as one transaction: named objects, random generators, the loss scale and metadata."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from booster.checkpoint_io.api import arguments
from booster.checkpoint_io.api.arguments import Async
from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.errors import join_truncated
from booster.checkpoint_io.formats.checksummed_json import Content, needs_typed_format
from booster.checkpoint_io.formats.filenames import METADATA, SOURCES
from booster.checkpoint_io.formats.user_metadata import serialise_metadata, simplify_metadata
from booster.checkpoint_io.formats.whole_run import describe_run
from booster.checkpoint_io.handlers.context import Context, is_model, is_optimizer
from booster.checkpoint_io.handlers.flatten import FlatState
from booster.checkpoint_io.handlers.model import ModelHandler
from booster.checkpoint_io.handlers.plain_tensors import describe_tensor, pack_for_saving
from booster.checkpoint_io.handlers.rng import add_rng
from booster.checkpoint_io.handlers.source_archive import SourceArchive
from booster.checkpoint_io.layouts.layout import PlainLayouts
from booster.checkpoint_io.layouts.unboosted import UnboostedObjects
from booster.checkpoint_io.memory.saving import MemorySave
from booster.checkpoint_io.run.managed_step import DedupState, ManagedStep
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.storage.remote import relative
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions
from booster.checkpoint_io.version import PIECES_FORMAT, TYPED_FORMAT


def save_checkpoint(
    session: Session,
    path: PathLike,
    state: Mapping[str, Any],
    metadata: object,
    use_async: Async,
    sources: SourceArchive,
    *,
    options: StorageOptions = None,
    gather_weights: bool = True,
    managed: ManagedStep | None = None,
    memory: MemorySave | None = None,
) -> None:
    to_disk = memory is None or memory.to_disk
    call = "save_checkpoint" if to_disk else "saving to memory"
    with saving_run(session, call, path, metadata, use_async, options, memory) as (context, request, items):
        request.managed, request.gather_weights = managed, arguments.check_flag("gather_weights", gather_weights)
        items |= add_items(context, request, FlatState(state))
        if to_disk and context.comm.is_coordinator and (archive := sources.read(context.path)) is not None:
            request.documents[context.path / SOURCES] = archive
        if managed is not None:
            managed.check_metrics()
            if managed.dedup.enabled:
                _mark_frozen(request, managed.dedup)


@contextmanager
def saving_run(
    session: Session,
    call: str,
    path: PathLike,
    metadata: object,
    use_async: Async,
    options: StorageOptions = None,
    memory: MemorySave | None = None,
) -> Iterator[tuple[Context, SaveRequest, dict[str, Content]]]:
    """Like `Session.saving`, for a whole run. The block adds objects to the request, and their entries to the dict."""
    with session.saving(call, path, use_async, options, memory) as (context, request):
        comm, root, runtime = context.comm, context.path, context.layouts.runtime_info()
        request.root = root
        request.metadata = simplify_metadata(metadata)
        if memory is None or not memory.is_trial:
            session.callbacks.run("before_save", comm, root, request.metadata)
        request.documents[root / METADATA] = serialise_metadata(request.metadata)
        items: dict[str, Content] = {}
        yield context, request, items
        loss_scale = None if runtime.loss_scaler is None else runtime.loss_scaler.state_dict()
        request.manifest |= describe_run(runtime.plugin, comm.size, loss_scale, items)
        add_rng(context, request)
        if needs_typed_format(request.documents[root / METADATA]):
            request.manifest["format"] = TYPED_FORMAT
        if any(entry.get("in_pieces") for entry in items.values()):
            request.manifest["format"] = PIECES_FORMAT


def check_state(state: Mapping[str, Any], session: Session) -> None:
    """Refuse a state that cannot be saved now, and not at the first save, which may be hours away."""
    objects = FlatState(state).objects().values()
    if isinstance(session.layouts, PlainLayouts):  # Under a plugin, the objects may still be boosted before that save.
        others = [each for each in objects if not session.layouts.owns(each)]
        unboosted = UnboostedObjects(others, earlier_models=session.earlier_models)
        for model in filter(is_model, others):
            unboosted.model_layout(model)
        for optimizer in filter(is_optimizer, others):
            unboosted.optimizer_layout(optimizer)


def add_items(context: Context, request: SaveRequest, state: FlatState) -> dict[str, Content]:
    """Returns the manifest's entry for each."""
    if state.unsaved and context.comm.is_coordinator:
        warnings.warn(
            f"{join_truncated(state.unsaved)} is callable and has attributes, which are not saved. If they change in "
            "training, give it state_dict() and load_state_dict(). Otherwise leave it out of state.",
            stacklevel=1,
        )
    context.open(state.objects())
    stored, packs = pack_for_saving(state.items)
    entries = {item.name: item.handler.save(context, request, item) for item in stored}
    for item in state.items:
        if item.name in packs:
            entries[item.name] = item.handler.manifest_entry(type(item.value), pack=packs[item.name])
            request.manifest["format"] = TYPED_FORMAT
        entries[item.name] |= describe_tensor(item)
    return entries


def _mark_frozen(request: SaveRequest, dedup: DedupState) -> None:
    """Mark the weights that no saved optimizer trains, so that they get files of their own.

    This is only a guess about which files will stay the same. Whether a file is shared depends on its hash.
    """
    trained = {name.rpartition(":")[2] for names in request.trained for name in names}
    for tensors in request.sets:
        if tensors.target.kind == ModelHandler.kind:
            folder = relative(tensors.target.folder, request.base)
            tensors.frozen = {
                name
                for name, weight in tensors.optimizer_updated.items()
                if not weight.requires_grad or (request.trained and name not in trained)
                if (folder, name) not in dedup.modified
            }
