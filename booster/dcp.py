"""The `save`, `async_save` and `load` of `torch.distributed.checkpoint`, on Booster's checkpoints.

Any other name, such as `FileSystemWriter`, is torch's own.
"""

import io
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
from torch import nn
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse
from torch.distributed.checkpoint.stateful import Stateful

from booster.checkpoint_io.api.arguments import no_effect
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.api.save_checkpoint import saving_run
from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.core.monitor import CheckpointReport
from booster.checkpoint_io.distributed.job import ranks_of
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.handlers.tree import add_tree
from booster.checkpoint_io.handlers.tree_load import TreeLoad, saved_tree
from booster.checkpoint_io.layouts import deepspeed_internals as deepspeed
from booster.checkpoint_io.layouts.layout import PlainLayouts
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.resolve import PathLike, resolve
from booster.integrations.engine import open_run, shared_session, single_process_session

__all__ = ["async_save", "load", "save"]

_FILE_SYSTEMS = (torch_dcp.FileSystemReader, torch_dcp.FileSystemWriter, FsspecReader, FsspecWriter)
_TORCH_INDEX = ".metadata"


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch_dcp, name)


def save(
    state_dict: Mapping[str, Any],
    storage_writer: torch_dcp.StorageWriter | None = None,
    *,
    checkpoint_id: PathLike | None = None,
    planner: torch_dcp.SavePlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> CheckpointReport | None:
    """Save the union of the ranks' state dicts. A `Stateful` at the top level stands for its `state_dict()`."""
    session = _session(process_group, no_dist)
    _save(session, state_dict, checkpoint_id, storage_writer, planner, use_collectives, use_async=False)
    return session.last_report


def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: PathLike | None = None,
    storage_writer: torch_dcp.StorageWriter | None = None,
    planner: torch_dcp.SavePlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    async_checkpointer_type: AsyncCheckpointerType = AsyncCheckpointerType.THREAD,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Future[None] | AsyncSaveResponse:
    """Like `save`, but returns once this rank's share is copied. The future is done when the checkpoint is durable."""
    if async_checkpointer_type != AsyncCheckpointerType.THREAD:
        no_effect("async_checkpointer_type", "Booster writes on threads that release the GIL")
    if async_stager is not None:
        no_effect("async_stager", "Booster copies into pinned memory of its own before async_save returns")
    session = _session(process_group, no_dist)
    _save(session, state_dict, checkpoint_id, storage_writer, planner, use_collectives, use_async=True)
    written = cast(Future[None], PROCESS.saves.outcome)
    if not getattr(getattr(async_stager, "_config", None), "use_async_staging", False):
        return written
    staged: Future[None] = Future()  # With such a stager, torch returns two futures.
    staged.set_result(None)
    return AsyncSaveResponse(staged, written)


def _save(
    session: Session,
    state_dict: Mapping[str, Any],
    checkpoint_id: PathLike | None,
    writer: Any,
    planner: object,
    use_collectives: bool,
    *,
    use_async: bool,
) -> None:
    if not use_collectives:
        no_effect("use_collectives=False", "the ranks always agree before a checkpoint is committed")
    _refuse_custom(writer, planner, torch_dcp.DefaultSavePlanner)
    if getattr(getattr(writer, "transforms", None), "extensions", None):
        raise CheckpointError("Booster neither compresses nor encrypts. Leave out the writer's _extensions.")
    path = _location(checkpoint_id, writer)
    with saving_run(session, "dcp.save", path, None, use_async) as (context, request, items):
        may_overwrite = getattr(writer, "overwrite", True) or not context.comm.is_coordinator
        if not may_overwrite and (Manifest.exists(path) or (path / _TORCH_INDEX).is_file()):
            raise CheckpointError(f"{path} already holds a checkpoint, and the writer has overwrite=False.")
        if context.comm.is_coordinator and (path / _TORCH_INDEX).is_file():
            replaced = (path / name for name in fs.listdir(path) if name.endswith(".distcp"))
            request.obsolete += [path / _TORCH_INDEX, *replaced]
        items |= add_tree(
            context, request, _with_bytes({key: _state_of(key, each) for key, each in state_dict.items()})
        )


def load(
    state_dict: dict[str, Any],
    storage_reader: torch_dcp.StorageReader | None = None,
    *,
    checkpoint_id: PathLike | None = None,
    planner: torch_dcp.LoadPlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
) -> None:
    """Load in place, however the tensors are sharded now. A folder that torch has saved is loaded by torch."""
    is_file_system = storage_reader is None or type(storage_reader) in _FILE_SYSTEMS
    path = _location(checkpoint_id, storage_reader) if is_file_system else None
    PROCESS.wait_for_save()
    if path is None or _is_torchs(path):
        torch_dcp.load(
            state_dict,
            checkpoint_id=cast(Any, checkpoint_id),
            storage_reader=storage_reader,
            planner=planner,
            process_group=process_group,
            no_dist=no_dist,
        )
        return
    _refuse_custom(storage_reader, planner, torch_dcp.DefaultLoadPlanner)
    prepare = partial(_prepare_load, state_dict, strict=not getattr(planner, "allow_partial_load", False))
    _session(process_group, no_dist).load("dcp.load", path, prepare)


def _is_torchs(path: Location) -> bool:
    """Booster's saves remove torch's index, so where there is one, it is the newer checkpoint."""
    return (path / _TORCH_INDEX).is_file()


def _prepare_load(state_dict: dict[str, Any], context: Context, *, strict: bool) -> tuple[list[LoadRequest], None]:
    reader = open_run(context)
    # The keys are sorted, as in torch, because a Stateful's methods may need all ranks.
    states = {key: _state_of(key, state_dict[key]) for key in sorted(state_dict, key=str)}
    tree = TreeLoad(saved_tree(reader), context.path)
    for key in states:
        groups = getattr(state_dict[key], "param_groups", ())
        tree.add(states, key, str(key), [parameter for group in groups for parameter in group["params"]])

    def hand_over() -> None:
        for key, state in states.items():
            if isinstance(state_dict[key], Stateful):
                state_dict[key].load_state_dict(state)
            else:
                state_dict[key] = state

    return [tree.request(reader.manifest.save_id, strict=strict), LoadRequest("stateful", apply=hand_over)], None


def _state_of(key: str, value: Any) -> Any:
    is_partitioned = isinstance(value, nn.Module) and any(map(deepspeed.is_partitioned, value.parameters()))
    if is_partitioned or deepspeed.is_optimizer(value) or PlainLayouts().owns(value):
        raise CheckpointError(
            f"The state_dict() of {key!r} may hold only this rank's part, without saying which. Pass the object to "
            "CheckpointIO().save_checkpoint() and load_checkpoint() instead."
        )
    return value.state_dict() if isinstance(value, Stateful) else value


def _with_bytes(value: Any) -> Any:
    """DCP's users keep pickles of their own in `BytesIO`s. A load makes those again where it finds one."""
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    return {key: _with_bytes(each) for key, each in value.items()} if type(value) is dict else value


def _refuse_custom(storage: object, planner: object, default_planner: type) -> None:
    for given, known in ((storage, _FILE_SYSTEMS), (planner, (default_planner,))):
        if given is not None and type(given) not in known:
            raise CheckpointError(
                f"Booster plans and writes its own files, so it cannot use a {type(given).__name__}. Pass a path or a "
                "URL as checkpoint_id and leave the planner out, or call torch.distributed.checkpoint itself."
            )


def _location(checkpoint_id: PathLike | None, storage: Any) -> Location:
    if checkpoint_id is None and storage is None:
        raise CheckpointError("Pass checkpoint_id, the checkpoint's folder or URL.")
    file_system = getattr(getattr(storage, "fs", None), "fs", None)
    return resolve(checkpoint_id or storage.path, None, getattr(file_system, "storage_options", None))


def _session(process_group: dist.ProcessGroup | None, no_dist: bool) -> Session:
    return single_process_session() if no_dist else shared_session(ranks_of(process_group))
