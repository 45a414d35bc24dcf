"""Loading a whole run into the objects of a `state`, from one of Booster's checkpoints or another library's."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.errors import CheckpointMismatchError, join_truncated, mismatched
from booster.checkpoint_io.foreign import open_foreign, state_tree
from booster.checkpoint_io.formats.checksummed_json import parsing
from booster.checkpoint_io.formats.contents import CheckpointContents, SavedItem
from booster.checkpoint_io.formats.filenames import MANIFEST, RANKS_SUFFIX, RNG, TENSORS_SUFFIX, checkpoint_root
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.open import missing_error
from booster.checkpoint_io.formats.state_tree import holds_tree
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.base import StateItem
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.handlers.flatten import FlatState
from booster.checkpoint_io.handlers.load_options import LoadOptions
from booster.checkpoint_io.handlers.model import ModelHandler
from booster.checkpoint_io.handlers.objects import ObjectHandler, PerRankHandler
from booster.checkpoint_io.handlers.plain_tensors import absent_tensors, pack_for_loading
from booster.checkpoint_io.handlers.rng import prepare_rng_load
from booster.checkpoint_io.handlers.scheduler import SchedulerHandler, was_wrapped
from booster.checkpoint_io.layouts.stateful import ValidatedStateful
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions


def load_checkpoint(
    session: Session,
    path: PathLike,
    state: Mapping[str, Any],
    *,
    strict: bool = True,
    restore_rng: bool = True,
    verify_first: bool = False,
    verify_side_files: bool = True,
    trust_pickle: bool = False,
    options: StorageOptions = None,
    load_options: Callable[[], LoadOptions] = LoadOptions,
    reported_path: Location | None = None,
) -> dict[str, Any]:
    """Returns the metadata. The `load_options` are made within the load, so that all ranks hear of a bad one.

    Callbacks get any `reported_path` in place of `path`.
    """

    def prepare(context: Context) -> tuple[list[LoadRequest], dict[str, Any]]:
        root, flat = checkpoint_root(context.path), FlatState(state)
        context.open(flat.objects())
        context.load_options = load_options()
        _warn_of_other_schedulers(context, flat)
        reader = RunReader(root, context.rank_info) if Manifest.exists(root) else None
        if reader is not None and not holds_tree(reader):
            identity, metadata = reader.manifest.save_id, reader.read_metadata()
            requests = _prepare_own(context, reader, flat, strict, restore_rng, verify_side_files)
        elif (contents := _open_by_structure(context, root, reader)) is not None:
            identity, metadata = contents.identity, dict(contents.metadata)
            requests = _prepare_foreign(context, contents, flat.items, strict)
        else:
            raise missing_error(root, f"whole-run checkpoint ({MANIFEST})")

        context.load_options.warn_of_unused_patterns()

        def after_load() -> None:
            session.last_loaded = reported_path or checkpoint_root(context.given_path)
            session.callbacks.run("after_load", context.comm, session.last_loaded, metadata)

        return [*requests, LoadRequest(identity, apply=after_load)], metadata

    return session.load(
        "load_checkpoint", path, prepare, verify_first=verify_first, trust_pickle=trust_pickle, options=options
    )


def _open_by_structure(context: Context, root: Location, reader: RunReader | None) -> CheckpointContents | None:
    """A state tree of Booster's, or another library's checkpoint. Neither says which of its parts are models."""
    if reader is not None:
        return state_tree.read(reader)
    return open_foreign(root, context.rank_info) if root == context.path else None


def _warn_of_other_schedulers(context: Context, state: FlatState) -> None:
    for item in state.items if context.load_options.keep_lr else ():
        if isinstance(item.handler, ObjectHandler) and hasattr(item.value, "optimizer"):
            warnings.warn(
                f"keep_lr has no effect on {item.label}, which is no scheduler of torch's. If it sets the learning "
                "rate, give it the new one after the load.",
                stacklevel=1,
            )


def _prepare_own(
    context: Context, reader: RunReader, state: FlatState, strict: bool, restore_rng: bool, verify_side_files: bool
) -> list[LoadRequest]:
    items = [
        *state.items,
        *absent_tensors(state.containers, state.items, reader, context.layouts.runtime_info().device),
    ]
    loads_everything = {item.name for item in items} >= reader.items.keys() - reader.packs
    problems = {item.name: problem for item in items if (problem := _why_not_loadable(item, reader, context.comm.size))}
    if problems and strict:
        fix = f"It holds: {join_truncated(reader.items)}. Leave these out of state, or pass strict=False to skip them."
        raise mismatched(reader.root, "state", problems.values(), fix)
    _report_skipped(context, reader.root, list(problems.values()))
    items = pack_for_loading([item for item in items if item.name not in problems], reader)
    folders = [item.name + suffix for item in items for suffix in ("", TENSORS_SUFFIX, RANKS_SUFFIX)]
    reader.manifest.check_hosts(reader.root / name for name in ([*folders, RNG] if restore_rng else folders))
    requests, mismatches = [], []
    for item in items:
        try:
            requests.append(item.handler.load(context, reader, item, strict=strict))
        except CheckpointMismatchError as error:
            mismatches.append(str(error))
    if mismatches:
        raise CheckpointMismatchError("\n".join(mismatches))
    if context.comm.is_coordinator and loads_everything and verify_side_files:
        reader.verify_side_files()
    scaler = context.layouts.runtime_info().loss_scaler
    if scaler is not None and reader.loss_scale is not None:
        with parsing(reader.manifest.path):
            if problem := scaler.check_state(reader.loss_scale):
                raise ValueError(problem)
        requests.append(LoadRequest("loss scale", apply=partial(scaler.load_state_dict, reader.loss_scale)))
    if restore_rng:
        requests.append(prepare_rng_load(context, reader))
    return requests


def _why_not_loadable(item: StateItem, reader: RunReader, world_size: int) -> str | None:
    if item.name not in reader.items:
        return f"{item.label} is not in the checkpoint"
    if (saved := reader.items[item.name].kind) != item.handler.kind and not was_wrapped(item, reader):
        return f"{item.label} was saved as '{saved}' and is now '{item.handler.kind}'"
    if isinstance(item.handler, PerRankHandler) and reader.world_size != world_size:
        return f"{item.label} is per rank, for {reader.world_size} ranks, and there are {world_size} now"
    return None


def _prepare_foreign(
    context: Context, contents: CheckpointContents, items: list[StateItem], strict: bool
) -> list[LoadRequest]:
    found = {item.name: _match_foreign(contents, item, items) for item in items}
    problems = [f"{item.label} matches nothing in it by name" for item in items if found[item.name] is None]
    if problems and strict:
        held = join_truncated(f"{name} ({saved.kind})" for name, saved in contents.items.items())
        fix = f"It holds: {held}. Use those names in state, leave these out, or pass strict=False to skip them."
        raise mismatched(contents.path, "state", problems, fix)
    _report_skipped(context, contents.path, problems)
    requests = [
        item.handler.load_foreign(context, contents, saved, item, strict=strict)
        for item in items
        if (saved := found[item.name]) is not None
    ]
    scaler, loss_scale = context.layouts.runtime_info().loss_scaler, contents.loss_scale
    if scaler is not None and loss_scale is not None and scaler.check_state(loss_scale) is None:
        requests.append(LoadRequest("loss scale", apply=partial(scaler.load_state_dict, loss_scale)))
    return requests


def _match_foreign(contents: CheckpointContents, item: StateItem, items: list[StateItem]) -> SavedItem | None:
    handler = item.handler
    if isinstance(handler, PerRankHandler) or isinstance(item.value, ValidatedStateful):
        return None  # No other format has such state, of which a loader's position is an example.
    alone = not isinstance(handler, ObjectHandler) and sum(other.handler is handler for other in items) == 1
    if (name := contents.match(handler.kind, item.name, alone=alone)) is not None:
        return contents.items[name]
    if not isinstance(handler, ObjectHandler | SchedulerHandler):
        return None
    # The kinds in other formats are guessed from structure. An object may look like a model or a scheduler.
    names = (
        contents.match(other.kind, item.name, alone=False) for other in (ObjectHandler, ModelHandler, SchedulerHandler)
    )
    candidates = (contents.items[name] for name in names if name is not None)
    return next((saved for saved in candidates if saved.value is not None), None)


def _report_skipped(context: Context, path: Location, problems: list[str]) -> None:
    if problems:
        warnings.warn(f"Not loaded from {path}: {'; '.join(problems)}.", stacklevel=2)
        if context.comm.is_coordinator:
            logger.info("Skipped part of the state while loading %s: %s", path, "; ".join(problems))
