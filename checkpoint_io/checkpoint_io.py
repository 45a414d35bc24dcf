"""CheckpointIO: the one engine behind every plugin's saves and loads."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io import arguments
from booster.checkpoint_io.arguments import DEFAULT_SHARD_MIB
from booster.checkpoint_io.background import BACKGROUND
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layout import Layouts, ModelLayout, OptimizerLayout, PlainLayouts
from booster.checkpoint_io.load import Restore, run_load
from booster.checkpoint_io.manifest import current_version
from booster.checkpoint_io.model_state import IncompatibleKeys, add_model, model_from_plain, restore_model
from booster.checkpoint_io.opening import find_entry, missing, open_tensors
from booster.checkpoint_io.optimizer_plain import optimizer_from_plain
from booster.checkpoint_io.optimizer_state import add_optimizer, restore_optimizer
from booster.checkpoint_io.save import Draft, Save
from booster.checkpoint_io.scheduler_state import open_scheduler, serialise_scheduler
from booster.checkpoint_io.storage import local
from booster.checkpoint_io.storage.local import PathLike
from booster.checkpoint_io.team import Team

DEFAULT_TIMEOUT = 600.0


class _Call(ExitStack):
    """One save or load, with the layouts that it has opened."""

    def __init__(self, layouts: Layouts, team: Team) -> None:
        super().__init__()
        self._layouts, self.team = layouts, team

    def model(self, model: nn.Module) -> ModelLayout:
        arguments.check_type(model, nn.Module, "model")
        return self.enter_context(self._layouts.model_layout(model))

    def optimizer(self, optimizer: Optimizer) -> OptimizerLayout:
        arguments.check_type(optimizer, Optimizer, "optimizer")
        return self.enter_context(self._layouts.optimizer_layout(optimizer))


class CheckpointIO:
    """Saves and loads through a plugin's layouts. Every rank must make each call.

    `Booster` has the same methods, and documents them.
    """

    def __init__(self, layouts: Layouts | None = None, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._layouts = layouts or PlainLayouts()
        self.timeout = timeout

    def save_model(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = DEFAULT_SHARD_MIB,
        use_safetensors: bool | None = None,
        use_async: bool = False,
        *,
        dtype: torch.dtype | str | None = None,
    ) -> None:
        def describe(call: _Call, draft: Draft) -> None:
            target = arguments.choose_target("model", checkpoint, shard, prefix, size_per_shard, use_safetensors)
            stored_dtype = arguments.choose_dtype(dtype)
            add_model(draft, call.model(model), target, stored_dtype, coordinator=call.team.is_coordinator)

        if not gather_dtensor:
            arguments.no_effect("gather_dtensor=False", "weights are always stored whole")
        self._save("save_model", checkpoint, describe, use_async)

    def load_model(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        strict: bool = True,
        low_cpu_mem_mode: bool = True,
        num_threads: int | None = None,
        *,
        prefix: str | None = None,
    ) -> IncompatibleKeys:
        skipped = []

        def prepare(call: _Call) -> list[Restore]:
            layout = call.model(model)
            entry = find_entry(local.resolve(checkpoint), "model", prefix)
            restore, keys = restore_model(
                layout, open_tensors(entry, "model", model_from_plain, call.team), strict=strict
            )
            skipped.append(keys)
            return [restore]

        self._load("load_model", checkpoint, prepare, num_threads, low_cpu_mem_mode)
        return skipped[0]

    def save_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: PathLike,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = DEFAULT_SHARD_MIB,
        use_async: bool = False,
        *,
        use_safetensors: bool | None = None,
    ) -> None:
        def describe(call: _Call, draft: Draft) -> None:
            target = arguments.choose_target("optimizer", checkpoint, shard, prefix, size_per_shard, use_safetensors)
            add_optimizer(draft, call.optimizer(optimizer), target)

        if not gather_dtensor:
            arguments.no_effect("gather_dtensor=False", "optimizer state always loads in any layout")
        self._save("save_optimizer", checkpoint, describe, use_async)

    def load_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: PathLike,
        low_cpu_mem_mode: bool = True,
        num_threads: int | None = None,
        *,
        prefix: str | None = None,
    ) -> None:
        def prepare(call: _Call) -> list[Restore]:
            layout = call.optimizer(optimizer)
            entry = find_entry(local.resolve(checkpoint), "optimizer", prefix)
            stored = open_tensors(entry, "optimizer", partial(optimizer_from_plain, layout), call.team)
            return [restore_optimizer(layout, stored)]

        self._load("load_optimizer", checkpoint, prepare, num_threads, low_cpu_mem_mode)

    def save_lr_scheduler(self, lr_scheduler: Any, checkpoint: PathLike) -> None:
        def describe(call: _Call, draft: Draft) -> None:
            path = local.resolve(checkpoint)
            torch_format = arguments.wants_torch_format(path)
            draft.documents[path] = serialise_scheduler(lr_scheduler, "lr_scheduler", torch_format=torch_format)

        self._save("save_lr_scheduler", checkpoint, describe, use_async=False)

    def load_lr_scheduler(self, lr_scheduler: Any, checkpoint: PathLike) -> None:
        def prepare(call: _Call) -> list[Restore]:
            path = local.resolve(checkpoint)
            file = current_version(path / "lr_scheduler" if path.is_dir() else path)
            if not file.exists():
                raise missing(path, "lr_scheduler")
            return [open_scheduler(lr_scheduler, file)]

        self._load("load_lr_scheduler", checkpoint, prepare)

    def wait(self) -> None:
        BACKGROUND.wait()

    def _begin(self, purpose: str, subject: str = "") -> _Call:
        BACKGROUND.wait()
        return _Call(self._layouts, Team(purpose, self.timeout, subject=subject))

    def _save(self, name: str, path: PathLike, describe: Callable[[_Call, Draft], None], use_async: bool) -> None:
        with suppress(CheckpointError):  # a bad path is reported by `describe`, on every rank
            path = local.resolve(path)

        def drafted() -> Draft:
            describe(call, draft := Draft())
            return draft

        with self._begin(f"{name}({path}{', use_async=True' if use_async else ''})") as call:
            save = Save(call.team, drafted)
            if not use_async:
                return save.finish()
            try:
                save.pieces = call.team.run(lambda: BACKGROUND.arena.snapshot(save.pieces, call.team.tick))
            except BaseException:
                save.close()
                raise
        BACKGROUND.start(save.finish)

    def _load(
        self,
        name: str,
        path: PathLike,
        prepare: Callable[[_Call], Sequence[Restore]],
        num_threads: int | None = None,
        low_cpu_mem_mode: bool = True,
    ) -> None:
        # Ranks may read copies at different paths, as from each host's hub cache; the contents are compared instead.
        with self._begin(name, f"({path})") as call:
            threads = call.team.run(lambda: arguments.choose_threads(num_threads, low_cpu_mem_mode))
            run_load(call.team, lambda: prepare(call), threads=threads)
