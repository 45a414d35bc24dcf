"""transformers' `Trainer` with Booster's checkpoints. This file has all the private names of it that Booster uses."""

import io
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import broadcast_object_list
from transformers.integrations.peft import PeftAdapterMixin
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_callback import ExportableState, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, _is_peft_model

from booster.checkpoint_io import CheckpointIO
from booster.checkpoint_io.api.load_checkpoint import load_checkpoint
from booster.checkpoint_io.api.save_checkpoint import check_state
from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.formats.contents import RankInfo
from booster.checkpoint_io.formats.filenames import METADATA, item_name
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.safetensors_reader import SafetensorsFile
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.huggingface import processor_files
from booster.checkpoint_io.layouts.layout import canonical_fqn
from booster.integrations import folders
from booster.integrations.engine import after_save, is_ours, require, save_objects

__all__ = ["CheckpointMixin", "Trainer"]

require("transformers", "5.27", "6")

_PREFIX = f"{PREFIX_CHECKPOINT_DIR}-"
_INDEX = "model.safetensors.index.json"
_BYPASSED = ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler", "_save_rng_state", "_save_scaler")


class Trainer(transformers.Trainer):
    """It takes the same arguments as transformers' own."""

    use_async: bool | None = None
    """Whether to write in the background. By default it does, unless some code may read a checkpoint at once."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.checkpoint_io = CheckpointIO()
        """For `wait()`, `timeout` and `add_checkpoint_callbacks`."""
        self._unusable: list[Path] = []
        self._processor_files: dict[str, bytes] | None = None
        self._is_scheduled_save = False
        with _allowing_sharded_models([*args, *kwargs.values()]):
            super().__init__(*args, **kwargs)
        if bypassed := [name for name in _BYPASSED if self._overriders(name)]:
            warnings.warn(
                f"{type(self).__name__}.{bypassed[0]} has no effect on Booster's checkpoints. To save more, override "
                "_save_checkpoint, or keep the state in the model or in a callback.",
                stacklevel=2,
            )

    def _overriders(self, method: str) -> list[type]:
        return [kind for kind in type(self).__mro__ if method in vars(kind) and kind not in Trainer.__mro__]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._processor_files = None
        if resume_from_checkpoint:
            resume_from_checkpoint = str(self._choose_checkpoint(resume_from_checkpoint))
        elif (
            self.args.save_total_limit
            and self.args.should_save
            and (earlier := folders.numbered(Path(self.args.output_dir), _PREFIX))
        ):
            warnings.warn(
                f"{self.args.output_dir} holds an earlier run, up to step {max(earlier)}, which save_total_limit will "
                "prune. Pass resume_from_checkpoint=True, or choose another output_dir.",
                stacklevel=2,
            )
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.checkpoint_io.wait()

    def _choose_checkpoint(self, wanted: Any) -> Path:
        """Verify it before anything is loaded. For True, that is the newest intact one."""
        where = Path(self.args.output_dir if wanted is True else wanted)

        def candidates() -> list[Path]:
            if wanted is True:
                return list(folders.numbered(where, _PREFIX).values())[::-1]
            # `get_last_checkpoint` gives the folder of a save that was killed, too. Those before it stand in.
            beside = list(folders.numbered(where.parent, _PREFIX).values())[::-1]
            return beside if beside[:1] == [where] and not _is_finished(where) else [where]

        def is_editable(name: str) -> bool:
            """People edit configs, and `save_pretrained` writes them again. Resuming reads only the state."""
            return name not in (_INDEX, METADATA, "lr_scheduler", "scaler") and (
                name != TRAINER_STATE_NAME or wanted is not True
            )

        check = partial(_problem_of_stock, needs_optimizer=wanted is True and not self.args.save_only_model)
        path, self._unusable = folders.choose(
            self.checkpoint_io.session, candidates, check, where, stock_file=OPTIMIZER_NAME, is_editable=is_editable
        )
        if path is None:
            raise ValueError(f"No valid checkpoint found in output directory ({where})")
        if self.is_world_process_zero() and not _has_optimizer(path):
            warnings.warn(f"{path} has no optimizer or scheduler, so those start anew.", stacklevel=3)
        return path

    def _training_state(self) -> dict[str, Any]:
        state = {"model": self.model_wrapped, "optimizer": self.optimizer, "lr_scheduler": self.lr_scheduler}
        return state | {"scaler": getattr(self.accelerator, "scaler", None)}

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        path = resume_from_checkpoint if resume_from_checkpoint and _is_ours(resume_from_checkpoint) else None
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None if path else resume_from_checkpoint)
        state = self._training_state()
        if self.args.save_strategy != "no":
            check_state(state, self.checkpoint_io.session)
        if path is not None:
            saved = RunReader(Path(path), RankInfo()).items
            if "optimizer" in saved:
                state = {name: value for name, value in state.items() if item_name(name) in saved}
                load_checkpoint(self.checkpoint_io.session, path, state, restore_rng=False, verify_side_files=False)
            else:
                self._load_weights(path, self.model_wrapped)
        return prepared

    def _load_weights(self, checkpoint: str, model: torch.nn.Module) -> None:
        at_top = RunReader(Path(checkpoint), RankInfo()).items[item_name("model")].at_top
        self.checkpoint_io.load_model(model, Path(checkpoint, _INDEX if at_top else item_name("model")))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        if not _is_ours(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif not self.is_in_train:  # Training loads the weights together with the optimizer.
            self._load_weights(resume_from_checkpoint, self.model_wrapped if model is None else model)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None and _is_ours(checkpoint):
            self.checkpoint_io.load_checkpoint(checkpoint, {})
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if _is_ours(self.state.best_model_checkpoint):
            self._load_weights(self.state.best_model_checkpoint, self.model_wrapped)
        else:
            super()._load_best_model()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.checkpoint_io.wait()
        return super()._finalize_training(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._is_scheduled_save = True
        try:
            return super()._maybe_log_save_evaluate(*args, **kwargs)
        finally:
            self._is_scheduled_save = False

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        self.checkpoint_io.wait()
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        run_dir = self._get_output_dir(trial=trial)
        folder = Path(run_dir, f"{_PREFIX}{self.state.global_step}")
        self._update_state(run_dir)
        if self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)

        # peft and some subclasses have their own files for the weights. Booster's exact copy then gets a subfolder.
        base = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        has_adapter = _is_peft_model(base) or (isinstance(base, PeftAdapterMixin) and base._hf_peft_config_loaded)
        writes_own = has_adapter or bool(self._overriders("_save") or self._overriders("save_model"))
        if writes_own:
            self.save_model(str(folder), _internal_call=True)
        state = self._training_state()
        if self.args.save_only_model:
            state = {"model": self.model}
        save_objects(
            self.checkpoint_io.session,
            folder,
            state,
            self.use_async is not False and self._is_scheduled_save,
            metadata={"step": self.state.global_step},
            files=partial(self._side_files, with_processor=not writes_own),
            at_top=[] if writes_own else ["model"],
            kept_frozen={"model": self._adapter_weights(base, folder)} if has_adapter else None,
            stock_file=OPTIMIZER_NAME,
        )

        if self.args.should_save:
            after_save(partial(self._prune, folder, self.state.best_model_checkpoint))
        if reader := self._reader_of_checkpoints():
            logger.info("Waiting for %s, because %s may read it", folder, reader)
            self.checkpoint_io.wait()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))

    def _adapter_weights(self, model: Any, folder: Path) -> set[str]:
        """The weights that are not the base model's, even if frozen: all adapters', and embeddings that peft saves."""
        files = folder.glob("adapter_model.safetensors") if self.is_world_process_zero() else ()
        (saved,) = broadcast_object_list([{name for file in files for name in SafetensorsFile(file).tensors()}])
        names = (canonical_fqn(name) for name in model.state_dict())
        return {name for name in names if name in saved or not model.peft_config.keys().isdisjoint(name.split("."))}

    def _update_state(self, run_dir: str) -> None:
        """Note the best checkpoint and the callbacks' states in `self.state`."""
        best = os.path.join(run_dir, f"{_PREFIX}{self.state.best_global_step}")
        if self.state.best_global_step == self.state.global_step or os.path.isdir(best):
            self.state.best_model_checkpoint = best
        states: dict[str, list[Any]] = {}
        for callback in [*self.callback_handler.callbacks, self.control]:
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        self.state.stateful_callbacks |= {name: each if len(each) > 1 else each[0] for name, each in states.items()}

    def _side_files(self, *, with_processor: bool) -> dict[str, bytes]:
        if with_processor and self._processor_files is None:  # A large tokenizer is slow to save.
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            own = {} if processor is None else processor_files(processor)
            self._processor_files = own | {TRAINING_ARGS_NAME: _torch_file(self.args)}
        files = dict(self._processor_files or {})
        with tempfile.TemporaryDirectory() as scratch:
            self.state.save_to_json(path := Path(scratch, TRAINER_STATE_NAME))
            files[TRAINER_STATE_NAME] = path.read_bytes()
        if not self.args.save_only_model:
            # With this file, a stock Trainer fails for want of optimizer.pt. Without it, it would go on in silence.
            files[SCHEDULER_NAME] = _torch_file({})
        return files

    def _reader_of_checkpoints(self) -> str | None:
        """Names the code that may open a checkpoint as soon as `_save_checkpoint` returns."""
        if self.args.push_to_hub:
            return "push_to_hub"
        if self.use_async is not None:
            return None
        # TRL's trainers only write a model card, before the save.
        subclasses = [kind for kind in self._overriders("_save_checkpoint") if not kind.__module__.startswith("trl.")]
        callbacks = [type(callback) for callback in self.callback_handler.callbacks if _may_read(callback)]
        return next((kind.__name__ for kind in (*subclasses, *callbacks)), None)

    def _prune(self, newest: Path, best: str | None) -> None:
        """As in transformers, a checkpoint's age is that of its files, so those of an earlier run go first."""
        self._unusable = [path for path in self._unusable if path != newest]
        others = [path for path in folders.numbered(newest.parent, _PREFIX).values() if path != newest]
        finished = [path for path in others if _is_finished(path) and path not in self._unusable]
        finished.sort(key=lambda path: (path / TRAINER_STATE_NAME).stat().st_mtime)
        folders.prune([*finished, newest], self.args.save_total_limit, [Path(best)] if best else [])
        for path in others:
            if _is_ours(path) and not Manifest.exists(path) and not (path / TRAINER_STATE_NAME).exists():
                folders.remove(path)  # A save was killed there.


class CheckpointMixin:
    """Gives a subclass of transformers' Trainer these checkpoints: `class Mine(CheckpointMixin, SFTTrainer): ...`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not issubclass(cls, transformers.Trainer):
            raise TypeError(f"{cls.__name__} needs a Trainer among its bases, beside CheckpointMixin.")
        # Booster's Trainer goes last, so that all the overrides of the other bases still run, and call it.
        if not issubclass(cls, Trainer):
            cls.__bases__ = (*(base for base in cls.__bases__ if base is not transformers.Trainer), Trainer)


@contextmanager
def _allowing_sharded_models(arguments: list[Any]) -> Iterator[None]:
    """transformers cannot save the optimizer of a model with a `DistributedConfig`, and so refuses it. Booster can."""
    is_sharded = any(getattr(each, "is_distributed_loading_by_transformers", False) for each in arguments)
    args = next((each for each in arguments if isinstance(each, transformers.TrainingArguments)), None)
    if not is_sharded or args is None or args.save_only_model:
        yield
        return
    args.save_only_model = True
    try:
        yield
    finally:
        args.save_only_model = False


def _is_ours(checkpoint: str | Path) -> bool:
    return is_ours(Path(checkpoint), OPTIMIZER_NAME)


def _may_read(callback: Any) -> bool:
    on_save = type(callback).on_save
    if on_save is TrainerCallback.on_save:
        return False
    # transformers' own loggers, such as those for W&B and MLflow, upload checkpoints only when they are told to.
    switch = getattr(callback, "_log_model", getattr(callback, "_log_artifacts", True))
    return not on_save.__module__.startswith("transformers.") or switch not in (None, False, "false", "end")


def _torch_file(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _is_finished(path: Path) -> bool:
    return (path / TRAINER_STATE_NAME).is_file() and (Manifest.exists(path) or not _is_ours(path))


def _has_optimizer(path: Path) -> bool:
    """DeepSpeed keeps it in a folder that is named after the step."""
    return any(path.glob("*optimizer*")) or any(path.glob("global_step*"))


def _problem_of_stock(path: Path, *, needs_optimizer: bool) -> str | None:
    state = path / TRAINER_STATE_NAME
    try:
        transformers.TrainerState.load_from_json(state)
    except (OSError, ValueError) as error:
        return f"{state} cannot be read: {error}"
    if needs_optimizer and not _has_optimizer(path):
        return f"{path} has no optimizer. To resume from it all the same, pass its path"
    return folders.truncated_file(path)
