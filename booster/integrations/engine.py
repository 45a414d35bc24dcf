"""What the adapters need of the checkpoint engine, beyond `CheckpointIO`."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from booster.checkpoint_io.api.arguments import Async
from booster.checkpoint_io.api.checkpoint_io import DEFAULT_TIMEOUT
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.api.save_checkpoint import add_items, saving_run
from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.distributed.job import Ranks
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError
from booster.checkpoint_io.formats.filenames import MANIFEST, RNG, item_name
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.open import missing_error
from booster.checkpoint_io.formats.safetensors_reader import SafetensorsFile
from booster.checkpoint_io.formats.stored import ReadMode
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.handlers.flatten import FlatState
from booster.checkpoint_io.handlers.rng import prepare_rng_load
from booster.checkpoint_io.handlers.tree import add_tree
from booster.checkpoint_io.handlers.tree_load import TreeLoad, saved_tree
from booster.checkpoint_io.layouts.layout import PlainLayouts
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.storage.io_workers import run_jobs
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.resolve import PathLike


def require(library: str, oldest: str, too_new: str) -> None:
    """Refuse a version whose private names are unknown. pyproject.toml has the same bounds."""
    installed = metadata.version(library)
    low, actual, high = (tuple(map(int, re.findall(r"\d+", each)[:2])) for each in (oldest, installed, too_new))
    if not low <= actual < high:
        raise ImportError(
            f"Booster's adapter works with {library} {oldest} to before {too_new}, and {installed} is installed. Run: "
            f'pip install "booster-train[{library}]"'
        )


@cache
def shared_session(ranks: Ranks = None) -> Session:
    """It lasts as long as the process, so that a repeated save reuses its plan."""
    return Session(PlainLayouts(), DEFAULT_TIMEOUT, ranks=ranks)


def single_process_session() -> Session:
    """For a call that involves no other rank."""
    return shared_session((dist.get_rank(),) if dist.is_initialized() else None)


def is_ours(path: Location, stock_file: str | None = None) -> bool:
    """Whether Booster has begun to save there. Its random state marks a folder that has no manifest.

    `stock_file` names a file that only the host writes. If that is the newer, the host has saved over Booster.
    """
    if stock_file is not None and isinstance(path, Path) and (path / stock_file).is_file():
        return (path / MANIFEST).is_file() and (path / MANIFEST).stat().st_mtime >= (path / stock_file).stat().st_mtime
    return Manifest.exists(path) or (path / RNG).exists()


def after_save(action: Callable[[], None]) -> None:
    """Run it once the background save, if there is one, has committed. If that save fails, it never runs."""
    if PROCESS.saves.outcome is None:
        action()
    else:
        PROCESS.saves.outcome.on_success(action)


def save_objects(
    session: Session,
    path: PathLike,
    state: Mapping[str, Any],
    use_async: Async,
    *,
    metadata: Mapping[str, Any] | None = None,
    files: Callable[[], Mapping[str, bytes]] = dict,
    at_top: Iterable[str] = (),
    kept_frozen: Mapping[str, Collection[str]] | None = None,
    stock_file: str | None = None,
) -> None:
    """`save_checkpoint`, with further `files` from rank 0 in the same commit.

    `at_top` and `kept_frozen` name models, and are as in `StateItem`. A `stock_file` of a checkpoint that this one
    replaces is removed, so that the host's own loader fails rather than mix the two.
    """
    with saving_run(session, "save_checkpoint", path, metadata, use_async) as (context, request, items):
        flat = FlatState(state)
        top, kept = set(map(item_name, at_top)), {item_name(key): names for key, names in (kept_frozen or {}).items()}
        request.obsolete += [context.path / stock_file] if stock_file else []
        flat.items = [item._replace(at_top=item.name in top, kept_frozen=kept.get(item.name)) for item in flat.items]
        items |= add_items(context, request, flat)
        if context.comm.is_coordinator:
            request.documents = {context.path / name: data for name, data in files().items()} | request.documents


def check_strategy(strategy: Any, unsupported: tuple[type, ...]) -> None:
    """Raise if the mixin cannot serve this strategy of Lightning's or Fabric's."""
    if isinstance(strategy, unsupported):
        raise CheckpointError(
            "Lightning's FSDPStrategy (FSDP1), DeepSpeedStrategy and XLA strategies keep their state in ways that "
            "this adapter cannot describe. Use ModelParallelStrategy with fully_shard (FSDP2)."
        )
    if type(strategy).save_checkpoint.__module__.startswith("lightning."):
        raise TypeError(f"Put CheckpointMixin first among the bases of {type(strategy).__name__}.")


def save_tree(path: Location, tree: Mapping[str, Any], modules: Iterable[nn.Module], use_async: bool) -> None:
    """Save rank 0's tree, with the shards of its tensors from all ranks. The `modules` tell which tensors are trained.

    A single file that the host has saved at this path is removed after the commit.
    """
    session = shared_session()
    replaced = _set_file_aside(path) if session.group().rank == 0 else None
    trained = [each for module in modules for each in module.parameters() if each.requires_grad]
    with saving_run(session, "save_checkpoint", path, None, use_async) as (context, request, items):
        items |= add_tree(context, request, tree, trained=trained, union=False)
    if replaced is not None:
        after_save(replaced.unlink)


def _set_file_aside(path: Location) -> Path | None:
    """Make way for a folder where the host has saved a single file. Returns the file's new path.

    The folder exists afterwards, as the host looks for it before a background save has begun.
    """
    if not isinstance(path, Path):
        return None
    aside = None
    if path.is_file() or path.is_symlink():
        aside = path.replace(path.with_stem(f"{path.stem}-previous"))
    path.mkdir(parents=True, exist_ok=True)
    return aside


def parameters_by_position(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """As `like` for an optimizer's state dict, it has each parameter in the place of its state."""
    return {"state": dict(enumerate(parameter for group in optimizer.param_groups for parameter in group["params"]))}


def load_tree(
    session: Session, path: PathLike, like: Mapping[str, Any], *, skip: Iterable[str] = (), restore_rng: bool = False
) -> dict[str, Any]:
    """A new tree in host memory, apart from the tensors that are sharded in `like`, and without the keys in `skip`."""

    def prepare(context: Context) -> tuple[list[LoadRequest], dict[str, Any]]:
        reader = open_run(context)
        load = TreeLoad({}, context.path)
        tree = load.allocate({key: each for key, each in saved_tree(reader).items() if key not in skip}, like)
        rng = [prepare_rng_load(context, reader)] if restore_rng else []
        return [load.request(reader.manifest.save_id), *rng], tree

    return session.load("load_checkpoint", path, prepare)


def verify(session: Session, path: PathLike, is_editable: Callable[[str], bool]) -> None:
    """Raise on all ranks if any file is missing or damaged. Each rank checks a share, into the page cache.

    A change to a file whose name `is_editable` only warns.
    """

    def prepare(context: Context) -> tuple[list[LoadRequest], None]:
        comm, manifest = context.comm, open_run(context).manifest
        for document in list(manifest.documents)[comm.rank :: comm.size]:
            try:
                manifest.read_document(document)
            except CheckpointDamagedError:
                if document.parent != manifest.root or not document.is_file() or not is_editable(document.name):
                    raise
                warnings.warn(f"{document} has changed since it was saved.", stacklevel=1)
        for file, info in list(manifest.shards.items())[comm.rank :: comm.size]:
            run_jobs([SafetensorsFile(file, info).checks(ReadMode.VERIFY)], (), comm.on_progress)
        return [LoadRequest(manifest.save_id)], None

    session.load("verify", path, prepare)


def open_run(context: Context) -> RunReader:
    if not Manifest.exists(context.path):
        raise missing_error(context.path, f"finished checkpoint ({MANIFEST})")
    return RunReader(context.path, context.rank_info)
