"""Strategies for Lightning's `Trainer` with Booster's checkpoints. Each `.ckpt` is then a folder."""

import io
import os
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import strategies

from booster.checkpoint_io import CheckpointError
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.core.torch_internals import is_dtensor
from booster.checkpoint_io.formats.contents import RankInfo
from booster.checkpoint_io.formats.filenames import MANIFEST
from booster.checkpoint_io.formats.json_codec import encode
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.tree_load import saved_tree
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions, resolve
from booster.integrations import folders
from booster.integrations.engine import (
    after_save,
    check_strategy,
    is_ours,
    load_tree,
    parameters_by_position,
    require,
    save_tree,
    shared_session,
    single_process_session,
)

__all__ = ["CheckpointMixin", "DDPStrategy", "ModelParallelStrategy", "SingleDeviceStrategy", "load_from_checkpoint"]

require("lightning", "2.6", "2.7")

T = TypeVar("T")

_LEFT_OUT = "omitted_hyperparameters"
_UNSUPPORTED = (strategies.FSDPStrategy, strategies.DeepSpeedStrategy, strategies.XLAStrategy)


class CheckpointMixin(strategies.Strategy):
    """It goes before the strategy among a class's bases. During `fit`, it saves in the background if `use_async`."""

    def __init__(self, *args: Any, use_async: bool = True, **kwargs: Any) -> None:
        check_strategy(self, _UNSUPPORTED)
        super().__init__(*args, **kwargs)
        self.use_async = use_async
        self._loads_ours = False
        self._latest: PathLike | None = None

    def lightning_module_state_dict(self) -> Any:
        """Shards stay where they are, whatever the strategy would gather."""
        return strategies.Strategy.lightning_module_state_dict(self)

    def optimizer_state(self, optimizer: Any) -> Any:
        return strategies.Strategy.optimizer_state(self, optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: StorageOptions = None
    ) -> None:
        PROCESS.wait_for_save()
        path, trainer = resolve(self.broadcast(str(filepath)), storage_options), self.lightning_module.trainer
        # Some loggers upload a checkpoint at once, and under Slurm, Lightning requeues the job after an "hpc" one.
        is_awaited = any(getattr(each, "_log_model", None) for each in trainer.loggers) or path.name.startswith("hpc_")
        is_fitting = trainer.state.fn == "fit" and trainer.state.status == "running"
        save_tree(
            path, _storable(checkpoint), [self.lightning_module], self.use_async and is_fitting and not is_awaited
        )
        self._latest = path

    def remove_checkpoint(self, filepath: PathLike) -> None:
        """Lightning asks for this as soon as it has started the save that takes this one's place."""
        if self.is_global_zero:
            after_save(partial(self._remove, filepath, self._latest))

    def _remove(self, filepath: PathLike, successor: PathLike | None) -> None:
        path = resolve(filepath)
        if path.is_symlink():
            fs.remove(path)
            return
        if successor is not None and folders.has_diverged(resolve(successor)) and not folders.has_diverged(path):
            return  # This may be the last one with finite weights.
        if isinstance(path, Path) and isinstance(successor, Path):
            _redirect_links(path, successor)
        if is_ours(path):
            fs.remove(path / MANIFEST)
        self.checkpoint_io.remove_checkpoint(filepath)

    def on_exception(self, exception: BaseException) -> None:
        PROCESS.saves.join()
        super().on_exception(exception)

    def teardown(self) -> None:
        try:
            PROCESS.wait_for_save()
        finally:
            super().teardown()

    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> Any:
        PROCESS.wait_for_save()
        path = resolve(self.broadcast(str(checkpoint_path)))
        if isinstance(path, Path) and path.name.startswith("last") and path.is_dir():
            path = (
                folders.choose(shared_session(), partial(_last_and_earlier, path), _problem_of_stock, path.parent)[0]
                or path
            )
        self._loads_ours = is_ours(path)
        if not self._loads_ours:
            return super().load_checkpoint(path if isinstance(path, Path) else checkpoint_path, weights_only)
        is_fitting = self.lightning_module.trainer.state.fn == "fit"
        like = {
            "state_dict": {name: each for name, each in self.lightning_module.state_dict().items() if is_dtensor(each)},
            "optimizer_states": dict(enumerate(map(parameters_by_position, self.optimizers))),
        }
        skip = [] if is_fitting else ["optimizer_states"]
        return load_tree(shared_session(), path, like, skip=skip, restore_rng=is_fitting)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return self._loads_ours or bool(super().lightning_restore_optimizer)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """ModelParallelStrategy skips this step and the next, as it loads its own checkpoints in place."""
        if self._loads_ours:
            strategies.Strategy.load_model_state_dict(self, checkpoint, strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._loads_ours:
            strategies.Strategy.load_optimizer_state_dict(self, checkpoint)
        else:
            super().load_optimizer_state_dict(checkpoint)


class SingleDeviceStrategy(CheckpointMixin, strategies.SingleDeviceStrategy):
    pass


class DDPStrategy(CheckpointMixin, strategies.DDPStrategy):
    pass


class ModelParallelStrategy(CheckpointMixin, strategies.ModelParallelStrategy):
    pass


def load_from_checkpoint(cls: type[T], checkpoint_path: PathLike, **kwargs: Any) -> T:
    """`cls.load_from_checkpoint(...)`, which itself opens only single files. It needs no other rank."""
    source: Any = checkpoint_path
    if is_ours(resolve(checkpoint_path)):
        checkpoint = load_tree(single_process_session(), checkpoint_path, {}, skip=["optimizer_states"])
        if lacking := [name for name in checkpoint.get(_LEFT_OUT, ()) if name not in kwargs]:
            warnings.warn(
                f"{checkpoint_path} lacks the hyperparameters {lacking}. Pass them, unless their defaults are right.",
                stacklevel=2,
            )
        torch.save(checkpoint, source := io.BytesIO())
        source.seek(0)
        kwargs["weights_only"] = False  # These bytes were pickled just now, from values that need no trust.
    module: T = cls.load_from_checkpoint(source, **kwargs)  # type: ignore[attr-defined]
    return module


def _storable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """`save_hyperparameters` keeps any argument, even a module. A resumed run gets its arguments from the script."""
    kept = {key: value for key, value in checkpoint.items() if not key.endswith("hparams_type")}
    for key in [key for key in kept if key.endswith("hyper_parameters")]:
        kept[key] = dict(kept[key])
        for name, value in list(kept[key].items()):
            try:
                encode(value, name, lambda *_: "")
            except CheckpointError:
                del kept[key][name]
                kept.setdefault(_LEFT_OUT, []).append(name)
                warnings.warn(
                    f"The hyperparameter {name!r} cannot be stored without pickle, and is left out. Pass it to "
                    f"load_from_checkpoint, and call save_hyperparameters(ignore=[{name!r}]).",
                    stacklevel=1,
                )
    return kept


def _redirect_links(removed: Path, successor: Path) -> None:
    """Lightning makes "last-v1.ckpt" if "last.ckpt" is still valid, as it is until `removed` goes. Both stay usable."""
    for link in removed.parent.glob(f"last*{removed.suffix}"):
        if link.is_symlink() and link.resolve() == removed.resolve():
            new = link.with_name(f".{link.name}.new")
            new.unlink(missing_ok=True)
            new.symlink_to(os.path.relpath(successor, link.parent))
            new.replace(link)


def _has_only_weights(path: Path) -> bool:
    with suppress(CheckpointError):
        return Manifest.exists(path) and "optimizer_states" not in saved_tree(RunReader(path, RankInfo()))
    return False


def _last_and_earlier(last: Path) -> list[Path]:
    """A kill can leave "last.ckpt" unfinished, or a link to an unfinished save. The others are then the fallback."""
    others = [
        path
        for path in last.parent.glob(f"*{last.suffix}")
        if path.resolve() != last.resolve() and not _has_only_weights(path)
    ]
    saved = {
        path: file.stat().st_mtime for path in others if (file := path / MANIFEST if path.is_dir() else path).is_file()
    }
    return [last, *sorted(saved, key=saved.__getitem__, reverse=True)]


def _problem_of_stock(path: Path) -> str | None:
    """A folder is whole if it has the file that Lightning's distributed checkpoints get last."""
    return None if zipfile.is_zipfile(path) or (path / "meta.pt").is_file() else f"{path} was not saved to its end"
