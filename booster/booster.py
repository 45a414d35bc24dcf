"""Booster: the object that a training script talks to."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from booster.checkpoint_io.api.arguments import DEFAULT_SHARD_MIB, Async
from booster.checkpoint_io.api.checkpoint_io import DEFAULT_TIMEOUT
from booster.checkpoint_io.callbacks import Callback, ReportCallback
from booster.checkpoint_io.core import heartbeat
from booster.checkpoint_io.core.monitor import CheckpointReport
from booster.checkpoint_io.handlers.load_options import KeyMapping, OnShapeMismatch
from booster.checkpoint_io.handlers.model_load import IncompatibleKeys
from booster.checkpoint_io.handlers.source_archive import SourceFiles
from booster.checkpoint_io.storage.resolve import PathLike, StorageOptions, check_options
from booster.plugins import ModelWrapper, OptimizerWrapper, Plugin, devices, distributed, get_plugin, metrics
from booster.plugins.colossalai_bridge import ColossalAIBridge, is_colossalai_plugin
from booster.plugins.data import epoch_end
from booster.plugins.ema import update_average
from booster.plugins.lora import with_lora
from booster.plugins.model_wrapper import engine_of
from booster.plugins.torch_internals import map_tensors


class Booster:
    """Runs one training loop under any plugin, and saves and loads its state.

    Every rank must make every call, in the same order. A failed save or load raises `CheckpointError` on all of them.

    Args:
        device: where to train. By default this rank's accelerator, or the CPU if there is none.
        mixed_precision: "bf16" or "fp16". Trainable half-precision weights become fp32 master weights.
        plugin: a plugin, its name, or its name with options, such as "zero3:max_norm=1.0". Also one of ColossalAI's.
        checkpoint_timeout: how many seconds a save or load waits for a rank that is absent or makes no progress.
        storage_options: fsspec's options for checkpoints at URLs, such as "s3://bucket/run". Each save and load takes
            them too, in place of these.
    """

    def __init__(
        self,
        device: str | torch.device | None = None,
        mixed_precision: str | torch.dtype | None = None,
        plugin: Plugin | str | None = None,
        *,
        checkpoint_timeout: float = DEFAULT_TIMEOUT,
        storage_options: StorageOptions = None,
    ) -> None:
        if is_colossalai_plugin(plugin):
            plugin = ColossalAIBridge(plugin)
        if not isinstance(plugin, Plugin | str | None):
            raise TypeError(f"plugin must be a name such as 'ddp' or an instance of Plugin, not {plugin!r}.")
        if not isinstance(checkpoint_timeout, int | float) or not 0 < checkpoint_timeout < 1e8:
            raise ValueError(f"checkpoint_timeout must be a positive number of seconds, not {checkpoint_timeout!r}.")
        check_options(storage_options)
        self.plugin = plugin if isinstance(plugin, Plugin) else get_plugin("single" if plugin is None else plugin)
        self.device = devices.find_device(device)
        self.plugin.bind(self.device, mixed_precision)
        check = partial(devices.refuse_shared_device, self.device, distributed.all_gather_object)
        distributed.once_per_job(("own device", self.device), check)
        self.checkpoint_io = self.plugin.get_checkpoint_io()
        self.checkpoint_io.timeout = checkpoint_timeout
        self.checkpoint_io.session.storage_options = storage_options
        self._reporters: metrics.Reporters | None = None

    def boost(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: Any = None,
        dataloader: DataLoader[Any] | None = None,
        lr_scheduler: Any = None,
    ) -> tuple[ModelWrapper, Any, Any, Any, Any]:
        """Distribute the objects and return all five, in this order. Use the returned ones from here on.

        Every rank gets the weights of rank 0. Call it again for further models or optimizers.
        """
        for name, value, kind in (("optimizer", optimizer, Optimizer), ("dataloader", dataloader, DataLoader)):
            if value is not None and not isinstance(value, kind):
                raise TypeError(
                    f"boost() got a {type(value).__name__} as its {name}, which must be a torch {kind.__name__}. The "
                    "order is model, optimizer, criterion, dataloader, lr_scheduler."
                )
        if not isinstance(model, nn.Module):
            raise TypeError(f"boost() takes a torch.nn.Module first, not a {type(model).__name__}.")
        if criterion is not None and not callable(criterion):
            raise TypeError(f"boost() got a {type(criterion).__name__} as its criterion. Pass it by keyword.")
        loader = None if dataloader is None else self.plugin.boost_dataloader(dataloader)
        if isinstance(criterion, nn.Module):
            criterion.to(self.device)
        wrapped_model, wrapped_optimizer = self.plugin.boost(model, optimizer)
        heartbeat.beat()
        return wrapped_model, wrapped_optimizer, criterion, loader, lr_scheduler

    def backward(self, loss: torch.Tensor, optimizer: Optimizer, *, weight: float | torch.Tensor | None = None) -> None:
        """Add the loss's gradients. To accumulate, call it several times before a step.

        Args:
            weight: how many labels or samples the loss is the mean of. The step is then that of the weighted mean over
                all ranks and all its passes, each of which needs a weight. Without it, ranks count equally and passes
                add up, so divide the loss by their number.
        """
        self.plugin._backward(loss, _boosted(optimizer), weight)

    def no_sync(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None
    ) -> AbstractContextManager[None]:
        """Skip the exchange of gradients for the forward passes within. The last pass before a step must be outside.

        It applies to the model, else to the optimizer's models, else to all. Under `zero2` and `zero3`, gradients are
        exchanged regardless, so that they stay sharded.
        """
        return self.plugin.no_sync(model, optimizer)

    def execute_pipeline(
        self,
        data_iter: Iterator[Any],
        model: nn.Module,
        criterion: Callable[[Any, Any], torch.Tensor],
        optimizer: Optimizer | None = None,
        return_loss: bool = True,
        return_outputs: bool = False,
        *,
        weight: float | torch.Tensor | None = None,
    ) -> dict[str, Any]:
        """Run one batch forward and, given an optimizer, backward. It does not step.

        A dict is passed to the model as keywords and a list or tuple as positional arguments, as far as its `forward`
        takes them. `criterion(outputs, batch)` gives the loss. Returns this rank's detached "loss" and "outputs".
        Under a pipeline every stage gets the loss, and only the last the outputs.

        The replicas' gradients count by the plugin's `loss_weighting`, and calls add up. Given a `weight`, as in
        `backward`, the step is that of the weighted mean over all replicas and calls.
        """
        if not isinstance(data_iter, Iterator):
            raise TypeError("execute_pipeline takes an iterator. Call iter(dataloader) once an epoch, and pass that.")
        heartbeat.beat()
        wrapper = None if optimizer is None else _boosted(optimizer)
        options = {} if weight is None else {"weight": weight}  # A user's plugin may not take it.
        loss, outputs = self.plugin.execute_pipeline(
            data_iter, self.plugin.boosted(model), criterion, wrapper, return_outputs, **options
        )
        return {
            "loss": loss.detach() if return_loss and loss is not None else None,
            "outputs": map_tensors(torch.Tensor.detach, outputs) if return_outputs else None,
        }

    def reduce(self, value: Any, reduction: str = "mean", *, weight: float | torch.Tensor | None = None) -> Any:
        """The "mean" or "sum" of a value over the data-parallel replicas, on every rank, without gradients.

        Each replica counts once, however many ranks it has. Under a pipeline, the last stage's arguments count, and
        the other stages may pass None.

        Args:
            value: a number, tensor or NumPy array, or dicts, lists and tuples of them.
            weight: makes it a weighted mean. For a loss, pass the number of labels that it is the mean of.
        """
        return metrics.reduce(self._agree_on_reporters(), self.plugin._whole_outputs(value), reduction, weight)

    def gather_for_metrics(
        self, value: Any, *, dataloader: DataLoader[Any] | None = None, padding_value: float | None = None
    ) -> Any:
        """All replicas' results on every rank: each sample once, in the loader's order, without gradients.

        Call it after each batch, or once after the loop with the results of all batches concatenated. Under a
        pipeline, the last stage's value counts, and the other stages may pass None.

        Args:
            value: a tensor, NumPy array or list with a row for each sample, or dicts and tuples of them. A scalar,
                such as a batch's loss, gives a row for each replica that had new samples.
            dataloader: the loader that the samples came from. By default, the one that gave the most recent batch.
            padding_value: fills rows at their end if their lengths differ between replicas.
        """
        history = self.plugin._loop_history(dataloader)
        return metrics.gather(self._agree_on_reporters(), self.plugin._whole_outputs(value), history, padding_value)

    def _agree_on_reporters(self) -> metrics.Reporters:
        epoch_end.meet(self.device)
        if self._reporters is None:
            self._reporters = metrics.Reporters.agree(self.plugin, self.device)
        return self._reporters

    def update_ema(self, ema: nn.Module, model: nn.Module, decay: float = 0.999) -> None:
        """Set each weight of `ema` to `decay * ema + (1 - decay) * model`, and copy the model's persistent buffers.

        Make `ema` with `copy.deepcopy(model).float().requires_grad_(False)` before `boost`, and boost it too. The
        average is that of the fp32 master weights, and each rank updates the part that it holds.
        """
        update_average(engine_of(ema), engine_of(model), decay)

    def enable_lora(
        self,
        model: nn.Module,
        pretrained_dir: str | os.PathLike[str] | None = None,
        lora_config: Any = None,
        bnb_quantization_config: Any = None,
        quantize: bool = False,
    ) -> nn.Module:
        """Give the model new LoRA adapters, or those in `pretrained_dir`. Call it before building the optimizer."""
        if quantize or bnb_quantization_config is not None:
            raise ValueError("Quantised weights cannot be sharded or saved here. Leave quantize off, and use bf16.")
        if engine_of(model) is not None:
            raise ValueError("Call enable_lora() before boost().")
        return with_lora(model, pretrained_dir, lora_config)

    def save_lora_as_pretrained(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        use_safetensors: bool | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        """Save the adapter, and the modules that train beside it, into a folder that peft loads."""
        self.checkpoint_io.save_lora_as_pretrained(model, checkpoint, use_safetensors, storage_options=storage_options)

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
        """Export a transformers model with the keys, tensors and side files that its own `save_pretrained` writes.

        Args:
            dtype: store floating-point weights as this type.
            processor: a tokenizer or processor, whose files go beside the weights.
            merge_lora: for a peft model, write the base model with the adapter added to it. The live one is unchanged.
        """
        self.checkpoint_io.save_pretrained(
            model, folder, dtype=dtype, processor=processor, merge_lora=merge_lora, storage_options=storage_options
        )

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
        """Save whole weights, atomically and durably. A folder with a transformers model opens in `from_pretrained`.

        Args:
            checkpoint: a folder if `shard` is set or it is one already; otherwise the name of a file.
            shard: let all ranks write, in files of at most `size_per_shard` MiB, under an index.
            gather_dtensor: accepted for ColossalAI scripts; weights are always whole.
            prefix: keeps several models apart in one folder. transformers calls it `variant`.
            use_safetensors: False, or a file named .pt, .pth or .bin, selects the format of `torch.save`.
            use_async: return once the values are copied, and write in the background. See `wait`. With "overlap",
                weights and optimizer state are copied in the background too, and the next step waits for that.
            dtype: store floating-point tensors as this type.
        """
        self.checkpoint_io.save_model(
            model,
            checkpoint,
            shard,
            gather_dtensor,
            prefix,
            size_per_shard,
            use_safetensors,
            use_async,
            dtype=dtype,
            storage_options=storage_options,
        )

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
        """Load a file or folder from `save_model`, from `save_pretrained` or from the hub, verifying what is read.

        Keys and shapes are checked before anything changes. With `strict=False`, missing and unexpected keys are
        returned instead of raised. `num_threads` is the number of reads that a rank keeps in flight.

        `key_mapping` renames the checkpoint's keys: it maps regular expressions to replacements, of which the first
        that matches counts, or is a function. None drops a key. With `on_shape_mismatch`, a tensor of another shape
        keeps its values ("skip"), or is filled where the shapes overlap ("partial").
        """
        return self.checkpoint_io.load_model(
            model,
            checkpoint,
            strict,
            low_cpu_mem_mode,
            num_threads,
            prefix=prefix,
            key_mapping=key_mapping,
            on_shape_mismatch=on_shape_mismatch,
            trust_pickle=trust_pickle,
            storage_options=storage_options,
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
        """Save state and group settings by parameter name. The arguments are those of `save_model`."""
        self.checkpoint_io.save_optimizer(
            optimizer,
            checkpoint,
            shard,
            gather_dtensor,
            prefix,
            size_per_shard,
            use_async,
            use_safetensors=use_safetensors,
            storage_options=storage_options,
        )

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
        """Load state and group settings, whatever plugin and world size saved them. Build any scheduler first.

        `key_mapping` and `on_shape_mismatch` are as for `load_model`; new rows get moments of zero. With `keep_lr`, the
        script's learning rate stays. A scheduler that is loaded with `keep_lr` too goes on from its saved position.
        """
        self.checkpoint_io.load_optimizer(
            optimizer,
            checkpoint,
            low_cpu_mem_mode,
            num_threads,
            prefix=prefix,
            key_mapping=key_mapping,
            on_shape_mismatch=on_shape_mismatch,
            keep_lr=keep_lr,
            trust_pickle=trust_pickle,
            storage_options=storage_options,
        )

    def save_lr_scheduler(
        self, lr_scheduler: Any, checkpoint: PathLike, *, storage_options: StorageOptions = None
    ) -> None:
        """Save to one JSON file, or in the format of `torch.save` if it is named .pt, .pth or .bin."""
        self.checkpoint_io.save_lr_scheduler(lr_scheduler, checkpoint, storage_options=storage_options)

    def load_lr_scheduler(
        self,
        lr_scheduler: Any,
        checkpoint: PathLike,
        *,
        keep_lr: bool = False,
        trust_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        """Load a scheduler's position. The current learning rates come with the optimizer."""
        self.checkpoint_io.load_lr_scheduler(
            lr_scheduler, checkpoint, keep_lr=keep_lr, trust_pickle=trust_pickle, storage_options=storage_options
        )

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
        """Save the whole run into a folder, as one transaction: after a crash it holds all old or all new state.

        The random generators of every rank and the loss scale are included. Call it between optimizer steps, as
        gradients are not.

        Args:
            state: models, optimizers, schedulers, loaders, tensors and anything with `state_dict` and
                `load_state_dict`, in nested dicts and lists. Wrap what differs between ranks in `PerRank`.
            metadata: plain values for `running_states.json`. Rank 0's count.
            use_async: return once the values are copied, and write in the background. See `wait`. With "overlap",
                weights and optimizer state are copied in the background too, and the next step waits for that.
            source: files or folders of source code to store too; True for the script's folder.
            gather_weights: False leaves weights in the pieces that ranks hold, so that none are sent between hosts.
                Booster loads those under any layout, and `from_pretrained` only after `booster convert`.
        """
        self.checkpoint_io.save_checkpoint(
            path,
            state,
            metadata=metadata,
            use_async=use_async,
            source=source,
            gather_weights=gather_weights,
            storage_options=storage_options,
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
        """Restore in place the objects that `state` names, which may be fewer than were saved. Returns the metadata.

        `strict=False` skips objects that the checkpoint lacks, with a warning, and missing or unexpected weights.
        Other libraries' checkpoints load too. `trust_pickle=True`, here and in the other loads, lets their files run
        code if they hold objects that their format does not ordinarily have. `key_mapping`, `on_shape_mismatch` and
        `keep_lr` are as for `load_model` and `load_optimizer`.
        """
        return self.checkpoint_io.load_checkpoint(
            path,
            state,
            strict=strict,
            restore_rng=restore_rng,
            key_mapping=key_mapping,
            on_shape_mismatch=on_shape_mismatch,
            keep_lr=keep_lr,
            trust_pickle=trust_pickle,
            storage_options=storage_options,
        )

    def add_checkpoint_callbacks(
        self,
        *,
        before_save: Callback | None = None,
        after_commit: Callback | None = None,
        after_load: Callback | None = None,
        on_report: ReportCallback | None = None,
    ) -> Callable[[], None]:
        """Register functions to be called on this rank, and return a function that removes them.

        The first three are called as `callback(path, metadata)` for each whole-run checkpoint, the manager's included.
        `before_save` may add to the metadata. `on_report(report)` gets a `CheckpointReport` after every save and load
        that succeeds. For a background save, `after_commit` and `on_report` run on the background thread.
        """
        return self.checkpoint_io.add_checkpoint_callbacks(
            before_save=before_save, after_commit=after_commit, after_load=after_load, on_report=on_report
        )

    def wait(self) -> CheckpointReport | None:
        """Block until the background save, if any, is durable, and raise its error.

        Returns the report of the last save or load, or None if there was none or it failed.
        """
        return self.checkpoint_io.wait()


def _boosted(optimizer: Optimizer) -> OptimizerWrapper:
    if not isinstance(optimizer, OptimizerWrapper):
        raise TypeError(f"Pass the optimizer that boost() returned, not a plain {type(optimizer).__name__}.")
    return optimizer
