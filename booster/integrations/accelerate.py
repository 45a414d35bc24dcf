"""Accelerate's `Accelerator` with Booster's checkpoints."""

import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import accelerate
from accelerate.utils import DistributedType, broadcast_object_list
from torch import nn

from booster.checkpoint_io import CheckpointError, CheckpointIO, PerRank
from booster.checkpoint_io.api.arguments import Async, no_effect, overlaps
from booster.checkpoint_io.api.load_checkpoint import load_checkpoint
from booster.checkpoint_io.formats.contents import RankInfo
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.storage.resolve import PathLike, resolve
from booster.integrations import accelerate_loaders, folders
from booster.integrations.engine import after_save, is_ours, require, save_objects

__all__ = ["Accelerator"]

require("accelerate", "1.16", "2")

_PREFIX = "checkpoint_"
_STOCK_FILE = "optimizer.bin"


class Accelerator(accelerate.Accelerator):
    """It takes the same arguments as Accelerate's own. With `use_async`, `save_state` writes in the background."""

    step: int

    def __init__(self, *args: Any, use_async: Async = False, **kwargs: Any) -> None:
        overlaps(use_async)
        super().__init__(*args, **kwargs)
        if self.distributed_type in (DistributedType.MEGATRON_LM, DistributedType.XLA):
            raise CheckpointError(
                f"Booster cannot tell where the state lies under {self.distributed_type.value}. Use Accelerate's own "
                "Accelerator."
            )
        self.use_async = use_async
        self.checkpoint_io = CheckpointIO()
        """For `wait()`, `timeout` and `add_checkpoint_callbacks`."""
        self._unusable: list[Path] = []
        self._wrappers: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        """By the id of each model. With its DDP wrapper, a model is known to be a replica, and all ranks write."""

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._wrappers[id(model)] = prepared = super().prepare_model(model, *args, **kwargs)
        return prepared

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(*args, **kwargs)
        accelerate_loaders.watch(loader)
        return loader

    def end_training(self) -> None:
        self.checkpoint_io.wait()
        super().end_training()

    def _state(self) -> dict[str, Any]:
        models = [self._wrappers.get(id(model), model) for model in self._models]
        state = _named("model", models) | _named("optimizer", self._optimizers)
        state |= _named("lr_scheduler", self._schedulers) | _named("custom", self._custom_objects)
        if not self._shards_models() and (loose := self._loose_parameters()):
            state["parameters"] = loose
        return state | ({} if self.scaler is None else {"scaler": self.scaler})

    def _loose_parameters(self) -> list[nn.Parameter]:
        """Those that an optimizer trains and no prepared or registered model has, such as a learned temperature."""
        modules = [each for each in (*self._models, *self._custom_objects) if isinstance(each, nn.Module)]
        known = {parameter for module in modules for parameter in module.parameters()}
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"] if parameter not in known]

    def _positions(self) -> dict[str, PerRank]:
        loaders = _named("loader_position", self._dataloaders)
        return {name: PerRank(each) for name, each in loaders.items() if each.use_stateful_dataloader}

    def _shards_models(self) -> bool:
        """Accelerate's hooks then get no weights to save, and no models to load."""
        return self.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)

    def _automatic_folder(self) -> Path:
        return Path(self.project_dir, "checkpoints")

    def save_state(self, output_dir: PathLike | None = None, safe_serialization: bool = True, **options: Any) -> Any:
        for name in [*options, *["safe_serialization=False"] * (not safe_serialization)]:
            no_effect(name, "Booster saves all of the state, as safetensors and JSON")
        self.checkpoint_io.wait()
        settings = self.project_configuration
        if settings.automatic_checkpoint_naming:
            output_dir = self._automatic_folder() / f"{_PREFIX}{self.save_iteration}"
            if _is_finished(output_dir):
                raise ValueError(
                    f"{output_dir} already holds a checkpoint. Call load_state() first, which goes on with the "
                    "numbering, or set project_configuration.iteration."
                )
        elif output_dir is None:
            raise ValueError("save_state() needs a folder, or ProjectConfiguration(automatic_checkpoint_naming=True).")
        folder = resolve(output_dir)
        if isinstance(folder, Path):  # Scripts and hooks add files of their own.
            folder.mkdir(parents=True, exist_ok=True)
        positions = {
            name: each for name, each in self._positions().items() if accelerate_loaders.needs_position(each.value)
        }
        save_objects(
            self.checkpoint_io.session,
            folder,
            self._state() | positions,
            self.use_async,
            metadata={
                "accelerate": {"step": self.step, "orders": list(map(accelerate_loaders.order_of, self._dataloaders))}
            },
            kept_frozen=dict.fromkeys(self._run_save_hooks(str(folder)), ()),
            stock_file=_STOCK_FILE,
        )
        if settings.automatic_checkpoint_naming and self.is_main_process:
            after_save(partial(self._prune, self.save_iteration))
        settings.iteration += 1
        return folder

    def _run_save_hooks(self, folder: str) -> list[str]:
        """Returns the models whose weights a hook has taken, as it does to save only their adapters."""
        if not self._save_model_state_pre_hook:
            return []
        models = {} if self._shards_models() else _named("model", self._models)
        by_name = {name: model.state_dict() for name, model in models.items()}
        weights = list(by_name.values())
        for hook in self._save_model_state_pre_hook.values():
            hook(self._models, weights, folder)
        taken = [name for name, own in by_name.items() if not any(each is own for each in weights)]
        return list(broadcast_object_list([taken])[0])  # Many hooks act only in the main process.

    def _prune(self, iteration: int) -> None:
        earlier = [
            path for number, path in folders.numbered(self._automatic_folder(), _PREFIX).items() if number <= iteration
        ]
        self._unusable = [path for path in self._unusable if path != earlier[-1]]
        finished = [path for path in earlier[:-1] if _is_finished(path) and path not in self._unusable]
        folders.prune([*finished, earlier[-1]], self.project_configuration.total_limit, ())

    def load_state(self, input_dir: PathLike | None = None, load_kwargs: Any = None, **options: Any) -> None:
        self.checkpoint_io.wait()
        folder = self._choose_checkpoint() if input_dir is None else resolve(input_dir)
        if is_ours(folder, _STOCK_FILE):
            self._load_ours(folder, options)
        else:
            super().load_state(str(folder), load_kwargs, **options)
        if self.project_configuration.automatic_checkpoint_naming:
            saved = folders.numbered(self._automatic_folder(), _PREFIX)
            following = [number + 1 for number, path in saved.items() if _is_finished(path)]
            self.project_configuration.iteration = broadcast_object_list([max([self.save_iteration, *following])])[0]

    def _choose_checkpoint(self) -> Path:
        if not self.project_configuration.automatic_checkpoint_naming:
            raise ValueError("load_state() needs a folder, or ProjectConfiguration(automatic_checkpoint_naming=True).")
        where = self._automatic_folder()
        path, self._unusable = folders.choose(
            self.checkpoint_io.session,
            lambda: list(folders.numbered(where, _PREFIX).values())[::-1],
            _problem_of_stock,
            where,
            stock_file=_STOCK_FILE,
        )
        if path is None:
            raise FileNotFoundError(f"{where} holds no checkpoint to load.")
        return path

    def _load_ours(self, folder: Any, options: dict[str, Any]) -> None:
        for name in options.keys() - {"strict", "map_location"}:
            no_effect(name, "Booster loads all of the state into the prepared objects")
        for hook in self._load_model_state_pre_hook.values():
            hook([] if self._shards_models() else list(self._models), str(folder))
        state, positions = self._state(), self._positions()
        if positions and Manifest.exists(folder):
            reader = RunReader(folder, RankInfo())
            positions = {name: each for name, each in positions.items() if name in reader.items}
            if positions and reader.world_size != self.num_processes:
                positions = {}
                warnings.warn(
                    f"{folder} is from another number of processes, so loaders begin their epoch again.", stacklevel=3
                )
        strict = options.get("strict", True)
        metadata = load_checkpoint(
            self.checkpoint_io.session, folder, state | positions, strict=strict, verify_first=True
        )
        own = metadata.get("accelerate", {})
        self.step = own.get("step", self.step)
        for loader, order in zip(self._dataloaders, own.get("orders", ()), strict=False):
            accelerate_loaders.restore_order(loader, order)


def _named(kind: str, objects: Iterable[Any]) -> dict[str, Any]:
    return {f"{kind}_{number}" if number else kind: each for number, each in enumerate(objects)}


def _is_finished(path: Path) -> bool:
    """Accelerate itself writes the random state after the models and optimizers."""
    return Manifest.exists(path) or (not is_ours(path) and any(path.glob("random_states_*")))


def _problem_of_stock(path: Path) -> str | None:
    return folders.truncated_file(path) if _is_finished(path) else f"{path} was not saved to its end"
