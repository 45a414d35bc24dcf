"""CheckpointIO: the one engine behind every plugin's saves and loads."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io.api import arguments
from booster.checkpoint_io.api.arguments import DEFAULT_SHARD_MIB, Async
from booster.checkpoint_io.api.load_checkpoint import load_checkpoint
from booster.checkpoint_io.api.process import PROCESS
from booster.checkpoint_io.api.save_checkpoint import save_checkpoint
from booster.checkpoint_io.api.save_pretrained import save_pretrained
from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.callbacks import Callback, ReportCallback
from booster.checkpoint_io.core.monitor import CheckpointReport
from booster.checkpoint_io.distributed.job import ranks_of
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.handlers.load_options import KeyMapping, LoadOptions, OnShapeMismatch
from booster.checkpoint_io.handlers.lora import add_adapter
from booster.checkpoint_io.handlers.model import add_model
from booster.checkpoint_io.handlers.model_load import IncompatibleKeys, prepare_model_load
from booster.checkpoint_io.handlers.optimizer import add_optimizer
from booster.checkpoint_io.handlers.optimizer_load import prepare_optimizer_load
from booster.checkpoint_io.handlers.scheduler import prepare_scheduler_load, serialise_scheduler
from booster.checkpoint_io.handlers.source_archive import SourceArchive, SourceFiles
from booster.checkpoint_io.layouts.layout import Layouts, PlainLayouts
from booster.checkpoint_io.load.discovery import find_scheduler, find_tensors
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions

DEFAULT_TIMEOUT = 600.0


class CheckpointIO:
    """Saves and loads through a plugin's layouts. Every rank must make each call.

    Without a plugin, it works on models and optimizers as the script has wrapped and sharded them. With a
    `process_group`, only that group's ranks take part. `Booster` has the same methods, and documents them.
    """

    def __init__(
        self,
        layouts: Layouts | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.session = Session(layouts or PlainLayouts(), timeout, ranks=ranks_of(process_group))

    @property
    def timeout(self) -> float:
        return self.session.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self.session.timeout = seconds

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
        if not gather_dtensor:
            arguments.no_effect("gather_dtensor=False", "save_model stores weights whole")
        with self.session.saving("save_model", checkpoint, use_async, storage_options) as (context, request):
            target = arguments.choose_target(
                "model", checkpoint, context.path, shard, prefix, size_per_shard, use_safetensors
            )
            stored_dtype = arguments.choose_dtype(dtype)
            add_model(request, context.open_model(model), target, stored_dtype, coordinator=context.comm.is_coordinator)

    def save_lora_as_pretrained(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        use_safetensors: bool | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        with self.session.saving("save_lora_as_pretrained", checkpoint, options=storage_options) as (context, request):
            add_adapter(request, context.open_model(model), context.path, torch_format=use_safetensors is False)

    def save_pretrained(
        self,
        model: nn.Module,
        folder: PathLike,
        *,
        dtype: torch.dtype | str | None = None,
        processor: Any = None,
        merge_lora: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        save_pretrained(self.session, model, folder, dtype, processor, merge_lora, storage_options)

    def load_model(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        strict: bool = True,
        low_cpu_mem_mode: bool = True,
        num_threads: int | None = None,
        *,
        prefix: str | None = None,
        key_mapping: KeyMapping = None,
        on_shape_mismatch: OnShapeMismatch = "raise",
        trust_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> IncompatibleKeys:
        def prepare(context: Context) -> tuple[list[LoadRequest], IncompatibleKeys]:
            layout, options = context.open_model(model), LoadOptions(key_mapping, on_shape_mismatch)
            stored = find_tensors(context.path, "model", prefix, context.rank_info)
            request, skipped = prepare_model_load(layout, stored, context.comm, options, strict=strict)
            options.warn_of_unused_patterns()
            return [request], skipped

        return self.session.load(
            "load_model",
            checkpoint,
            prepare,
            num_threads,
            low_cpu_mem_mode,
            trust_pickle=trust_pickle,
            options=storage_options,
        )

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
        if not gather_dtensor:
            arguments.no_effect("gather_dtensor=False", "optimizer state always loads in any layout")
        with self.session.saving("save_optimizer", checkpoint, use_async, storage_options) as (context, request):
            target = arguments.choose_target(
                "optimizer", checkpoint, context.path, shard, prefix, size_per_shard, use_safetensors
            )
            add_optimizer(request, context.open_optimizer(optimizer), target)

    def load_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: PathLike,
        low_cpu_mem_mode: bool = True,
        num_threads: int | None = None,
        *,
        prefix: str | None = None,
        key_mapping: KeyMapping = None,
        on_shape_mismatch: OnShapeMismatch = "raise",
        keep_lr: bool = False,
        trust_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        def prepare(context: Context) -> tuple[list[LoadRequest], None]:
            layout, options = context.open_optimizer(optimizer), LoadOptions(key_mapping, on_shape_mismatch, keep_lr)
            stored = find_tensors(context.path, "optimizer", prefix, context.rank_info)
            request = prepare_optimizer_load(layout, stored, options)
            options.warn_of_unused_patterns()
            return [request], None

        self.session.load(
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
        with self.session.saving("save_lr_scheduler", checkpoint, options=storage_options) as (context, request):
            torch_format = arguments.wants_torch_format(context.path)
            request.documents[context.path] = serialise_scheduler(
                lr_scheduler, "lr_scheduler", torch_format=torch_format
            )

    def load_lr_scheduler(
        self,
        lr_scheduler: Any,
        checkpoint: PathLike,
        *,
        keep_lr: bool = False,
        trust_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        def prepare(context: Context) -> tuple[list[LoadRequest], None]:
            return [
                prepare_scheduler_load(lr_scheduler, *find_scheduler(context.path, context.rank_info), keep_lr)
            ], None

        self.session.load("load_lr_scheduler", checkpoint, prepare, trust_pickle=trust_pickle, options=storage_options)

    def save_checkpoint(
        self,
        path: PathLike,
        state: Mapping[str, Any],
        *,
        metadata: Mapping[str, Any] | None = None,
        use_async: Async = False,
        source: SourceFiles = None,
        gather_weights: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        save_checkpoint(
            self.session,
            path,
            state,
            metadata,
            use_async,
            SourceArchive(source),
            options=storage_options,
            gather_weights=gather_weights,
        )

    def load_checkpoint(
        self,
        path: PathLike,
        state: Mapping[str, Any],
        *,
        strict: bool = True,
        restore_rng: bool = True,
        key_mapping: KeyMapping = None,
        on_shape_mismatch: OnShapeMismatch = "raise",
        keep_lr: bool = False,
        trust_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> dict[str, Any]:
        return load_checkpoint(
            self.session,
            path,
            state,
            strict=strict,
            restore_rng=restore_rng,
            trust_pickle=trust_pickle,
            options=storage_options,
            load_options=partial(LoadOptions, key_mapping, on_shape_mismatch, keep_lr),
        )

    def add_checkpoint_callbacks(
        self,
        *,
        before_save: Callback | None = None,
        after_commit: Callback | None = None,
        after_load: Callback | None = None,
        on_report: ReportCallback | None = None,
    ) -> Callable[[], None]:
        return self.session.callbacks.add(
            before_save=before_save, after_commit=after_commit, after_load=after_load, on_report=on_report
        )

    def wait(self) -> CheckpointReport | None:
        PROCESS.wait_for_save()
        PROCESS.step_guard.remove_hook()
        return self.session.last_report
