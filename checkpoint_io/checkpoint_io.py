"""CheckpointIO: the one engine behind every plugin's saves and loads."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io import arguments
from booster.checkpoint_io.adapters import add_adapter
from booster.checkpoint_io.arguments import DEFAULT_SHARD_MIB, Async
from booster.checkpoint_io.background import BACKGROUND
from booster.checkpoint_io.calls import Call, Calls
from booster.checkpoint_io.draft import Draft
from booster.checkpoint_io.finding import find_scheduler, find_tensors
from booster.checkpoint_io.layout import Layouts, PlainLayouts
from booster.checkpoint_io.load import Restore
from booster.checkpoint_io.model_state import IncompatibleKeys, add_model, restore_model
from booster.checkpoint_io.optimizer_state import add_optimizer, restore_optimizer
from booster.checkpoint_io.scheduler_state import prepare_scheduler, serialise_scheduler
from booster.checkpoint_io.sources import Sources, archive_sources
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.resolving import PathLike, StorageOptions
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.whole_run import WholeRuns

DEFAULT_TIMEOUT = 600.0


class CheckpointIO:
    """Saves and loads through a plugin's layouts. Every rank must make each call.

    `Booster` has the same methods, and documents them.
    """

    def __init__(self, layouts: Layouts | None = None, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._calls = Calls(layouts or PlainLayouts(), timeout)
        self.runs = WholeRuns(self._calls)

    @property
    def timeout(self) -> float:
        return self._calls.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._calls.timeout = seconds

    def save_model(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = DEFAULT_SHARD_MIB,
        use_safetensors: bool | None = None,
        use_async: Async = False,
        *,
        dtype: torch.dtype | str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        def describe(call: Call, path: Location, draft: Draft) -> None:
            target = arguments.choose_target("model", checkpoint, path, shard, prefix, size_per_shard, use_safetensors)
            stored_dtype = arguments.choose_dtype(dtype)
            add_model(draft, call.model(model), target, stored_dtype, coordinator=call.team.is_coordinator)

        if not gather_dtensor:
            arguments.no_effect("gather_dtensor=False", "weights are always stored whole")
        self._calls.save("save_model", checkpoint, describe, use_async, storage_options)

    def save_lora_as_pretrained(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        use_safetensors: bool | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        def describe(call: Call, path: Location, draft: Draft) -> None:
            other = add_adapter(draft, call.model(model), path, torch_format=use_safetensors is False)
            draft.afterwards.append(lambda: call.team.run(lambda: access.remove(other)))

        self._calls.save("save_lora_as_pretrained", checkpoint, describe, False, storage_options)

    def load_model(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        strict: bool = True,
        low_cpu_mem_mode: bool = True,
        num_threads: int | None = None,
        *,
        prefix: str | None = None,
        trust_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> IncompatibleKeys:
        skipped = []

        def prepare(call: Call, path: Location) -> list[Restore]:
            layout = call.model(model)
            stored = find_tensors(path, "model", prefix, call.reader)
            restore, keys = restore_model(layout, stored, strict=strict)
            skipped.append(keys)
            return [restore]

        self._calls.load(
            "load_model",
            checkpoint,
            prepare,
            num_threads,
            low_cpu_mem_mode,
            trust_pickle=trust_pickle,
            options=storage_options,
        )
        return skipped[-1]

    def save_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: PathLike,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = DEFAULT_SHARD_MIB,
        use_async: Async = False,
        *,
        use_safetensors: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        def describe(call: Call, path: Location, draft: Draft) -> None:
            target = arguments.choose_target(
                "optimizer", checkpoint, path, shard, prefix, size_per_shard, use_safetensors
            )
            add_optimizer(draft, call.optimizer(optimizer), target)

        if not gather_dtensor:
            arguments.no_effect("gather_dtensor=False", "optimizer state always loads in any layout")
        self._calls.save("save_optimizer", checkpoint, describe, use_async, storage_options)

    def load_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: PathLike,
        low_cpu_mem_mode: bool = True,
        num_threads: int | None = None,
        *,
        prefix: str | None = None,
        trust_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        def prepare(call: Call, path: Location) -> list[Restore]:
            layout = call.optimizer(optimizer)
            stored = find_tensors(path, "optimizer", prefix, call.reader)
            return [restore_optimizer(layout, stored)]

        self._calls.load(
            "load_optimizer",
            checkpoint,
            prepare,
            num_threads,
            low_cpu_mem_mode,
            trust_pickle=trust_pickle,
            options=storage_options,
        )

    def save_lr_scheduler(
        self, lr_scheduler: Any, checkpoint: PathLike, *, storage_options: StorageOptions = None
    ) -> None:
        def describe(call: Call, path: Location, draft: Draft) -> None:
            torch_format = arguments.wants_torch_format(path)
            draft.documents[path] = serialise_scheduler(lr_scheduler, "lr_scheduler", torch_format=torch_format)

        self._calls.save("save_lr_scheduler", checkpoint, describe, False, storage_options)

    def load_lr_scheduler(
        self,
        lr_scheduler: Any,
        checkpoint: PathLike,
        *,
        trust_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        def prepare(call: Call, path: Location) -> list[Restore]:
            return [prepare_scheduler(lr_scheduler, *find_scheduler(path, call.reader))]

        self._calls.load("load_lr_scheduler", checkpoint, prepare, trust_pickle=trust_pickle, options=storage_options)

    def save_checkpoint(
        self,
        path: PathLike,
        state: Mapping[str, Any],
        *,
        metadata: Mapping[str, Any] | None = None,
        use_async: Async = False,
        source: Sources = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.runs.save(path, state, metadata, use_async, partial(archive_sources, source), options=storage_options)

    def load_checkpoint(
        self,
        path: PathLike,
        state: Mapping[str, Any],
        *,
        strict: bool = True,
        restore_rng: bool = True,
        trust_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> dict[str, Any]:
        return self.runs.load(
            path, state, strict=strict, restore_rng=restore_rng, trust_pickle=trust_pickle, options=storage_options
        )

    def wait(self) -> None:
        BACKGROUND.wait()
