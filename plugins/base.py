"""The base of all plugins: their common options, and the steps of `boost` that they share."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from numbers import Real
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from booster.checkpoint_io import CheckpointIO, ModelLayout, OptimizerLayout
from booster.checkpoint_io.core.torch_internals import is_dtensor
from booster.checkpoint_io.layouts.layout import RuntimeInfo
from booster.checkpoint_io.layouts.unboosted import UnboostedObjects
from booster.plugins import block_wrappers, data, devices, distributed, weighting
from booster.plugins.batches import call_on_batch, replica_factor
from booster.plugins.blocks import find_blocks
from booster.plugins.constant_loss import through_models
from booster.plugins.data.history import LatestLoop, LoopHistory
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.groups import ParallelGroup
from booster.plugins.master_weights import needs_master
from booster.plugins.model_wrapper import ModelWrapper, engine_of
from booster.plugins.optimizer_trial import adopt_inner_state
from booster.plugins.optimizer_wrapper import OptimizerWrapper
from booster.plugins.precision import LossScaler, parse_precision
from booster.plugins.sync_batchnorm import synchronise_batchnorm

_SCALER_OPTIONS = (
    "initial_scale",
    "growth_factor",
    "backoff_factor",
    "growth_interval",
    "hysteresis",
    "min_scale",
    "max_scale",
)


@dataclass(kw_only=True, eq=False)
class Plugin:
    """A way to spread training over ranks. A subclass supplies `make_engine`, and perhaps `wrap_optimizer`."""

    max_norm: float | None = 0.0
    """Clip each optimizer's gradients to this global norm in `step`. 0 or None clips nothing."""
    norm_type: float = 2.0
    precision: str | None = None
    """"fp32", "bf16" or "fp16": the same as `Booster(mixed_precision=...)`."""
    master_weights: bool = True
    """Under mixed precision, keep trainable half-precision weights and their optimizer state in fp32."""
    initial_scale: float = 2.0**16
    """fp16's first loss scale. It is multiplied by `backoff_factor` after an overflow, and by `growth_factor` after
    `growth_interval` steps without one."""
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    hysteresis: int = 1
    """The scale backs off only from this many overflows on, counted since it last grew."""
    min_scale: float | None = None
    max_scale: float | None = None
    sync_batchnorm: bool = False
    """Compute BatchNorm's statistics over the batches of all ranks."""
    loss_weighting: str = "tokens"
    """In `execute_pipeline`, the loss of a replica or microbatch counts by its "samples", or by its "tokens": any
    `labels` that are not -100."""
    activation_checkpointing: bool = False
    """Compute each block again in the backward pass, instead of keeping its activations."""
    compile: bool | Mapping[str, Any] = False
    """Compile each block with `torch.compile`. A dict gives its arguments, such as `{"mode": "max-autotune"}`."""
    block_classes: Sequence[str | type[nn.Module]] | None = None
    """The blocks, by class or class name: the modules that are recomputed, compiled, or gathered by FSDP one at a time.
    By default, those that a transformers model declares, and the members of other models' lists."""

    setting: ComputeConfig = field(init=False, repr=False)
    """Set when a Booster takes the plugin."""

    def __post_init__(self) -> None:
        parse_precision(self.precision)
        self._require("max_norm", self.max_norm is None or is_number(self.max_norm, lambda x: x >= 0), "0 or more")
        self._require("norm_type", is_number(self.norm_type, lambda x: x > 0), "positive")
        self._require("initial_scale", is_number(self.initial_scale, lambda x: 0 < x < 2**127), "positive")
        self._require("growth_factor", is_number(self.growth_factor, lambda x: x >= 1), "1 or more")
        self._require("backoff_factor", is_number(self.backoff_factor, lambda x: 0 < x < 1), "between 0 and 1")
        self._require("growth_interval", is_number(self.growth_interval, lambda x: x >= 1), "1 or more")
        self._require("hysteresis", is_number(self.hysteresis, lambda x: x >= 1), "1 or more")
        self._require("loss_weighting", self.loss_weighting in ("tokens", "samples"), "'tokens' or 'samples'")
        for name in ("min_scale", "max_scale"):
            self._require(
                name, getattr(self, name) is None or is_number(getattr(self, name), lambda x: x > 0), "positive"
            )
        for option in fields(self):
            if option.type is bool:
                self._require(option.name, getattr(self, option.name) in (True, False), "True or False")
        valid = isinstance(self.compile, Mapping) or self.compile in (True, False)
        self._require("compile", valid, "True, False or a dict of torch.compile's arguments")
        if self.block_classes is not None and not (self._wraps_blocks() or self._uses_block_classes()):
            warnings.warn(
                "block_classes has no effect without activation_checkpointing, compile or ZeRO stage 2 or 3 on FSDP.",
                stacklevel=3,
            )

    def _require(self, option: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}'s {option} must be {expected}, not {getattr(self, option)!r}.")

    @property
    def dp_rank(self) -> int:
        """This rank's place among those that see different data."""
        return distributed.rank()

    @property
    def dp_size(self) -> int:
        return distributed.size()

    @property
    def dp_group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD

    @property
    def stage_manager(self) -> Any:
        """None unless there is a pipeline."""
        return None

    def prepare_dataloader(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        shuffle: bool = False,
        seed: int = 1024,
        drop_last: bool = False,
        pin_memory: bool = False,
        num_workers: int = 0,
        distributed_sampler_cls: Callable[..., Any] | None = None,
        *,
        split: bool = True,
        **kwargs: Any,
    ) -> data.Loader:
        """A loader of this rank's share, `batch_size` samples a step, in an order that only seed and epoch decide.

        Pass `split=False` for a dataset that already holds only this rank's share. Other keywords go to DataLoader.
        """
        if distributed_sampler_cls is not None:
            sampler = distributed_sampler_cls(dataset, num_replicas=self.dp_size, rank=self.dp_rank, shuffle=shuffle)
            if hasattr(sampler, "seed"):
                sampler.seed = seed
            kwargs["sampler"], shuffle = sampler, False
        plain = DataLoader(
            dataset, batch_size, shuffle, drop_last=drop_last, pin_memory=pin_memory, num_workers=num_workers, **kwargs
        )
        loader = data.distribute(plain, data.DataShard(self.dp_rank, self.dp_size, seed, split))
        loader._latest_loop = self._latest_loop
        if "setting" in vars(self):
            loader.device = self.setting.device
        return loader

    def get_checkpoint_io(self) -> CheckpointIO:
        return CheckpointIO(self)

    # What a subclass may override.

    def connect(self, device: torch.device) -> None:
        """Set up the process groups."""
        distributed.init_process_group(device=device)

    def data_peers(self) -> ParallelGroup:
        return ParallelGroup.everyone()

    def takes_rank_local_tensors(self) -> bool:
        return False

    def make_engine(self, module: nn.Module) -> Engine:
        raise NotImplementedError(f"{type(self).__name__} must implement make_engine, or extend a plugin that does.")

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Raise if this optimizer would train differently here than in one process."""

    def wrap_optimizer(self, optimizer: Optimizer) -> OptimizerWrapper:
        return OptimizerWrapper(optimizer, self.setting, self.max_norm or 0.0, self.norm_type)

    def execute_pipeline(
        self,
        data_iter: Iterator[Any],
        model: ModelWrapper,
        criterion: Callable[[Any, Any], torch.Tensor],
        optimizer: OptimizerWrapper | None,
        return_outputs: bool = True,
        weight: Any = None,
    ) -> tuple[torch.Tensor, Any]:
        """The loss and outputs of one batch. Without stages, that is a plain forward and backward pass."""
        batch = devices.move_to(next(data_iter), self.setting.device)
        with torch.set_grad_enabled(optimizer is not None and torch.is_grad_enabled()):
            outputs = call_on_batch(model, batch)
            loss = criterion(outputs, batch)
            if optimizer is not None and torch.is_grad_enabled():
                with self._weighted_pass(batch, model, optimizer, weight) as factor:
                    scaled = weighting.scaled(through_models(loss, optimizer._engines), factor)
                    outputs = outputs if return_outputs else None  # The logits may be the largest tensor of all.
                    optimizer.backward(scaled)
        return loss, outputs

    @contextmanager
    def _weighted_pass(
        self, batch: Any, model: ModelWrapper, optimizer: OptimizerWrapper, weight: Any
    ) -> Iterator[float]:
        """Wrap a batch's backward pass. It yields what to multiply the batch's loss by."""
        with weighting.backward_pass(optimizer, weight) as factor:
            if weight is None and self.dp_size > 1:
                by_tokens = self.loss_weighting == "tokens"
                factor = replica_factor(batch, model.module, self.setting.device, by_tokens=by_tokens)
            yield factor

    # What Booster calls.

    def bind(self, device: torch.device, mixed_precision: str | torch.dtype | None) -> None:
        ours, theirs = parse_precision(self.precision), parse_precision(mixed_precision)
        if ours and theirs and ours != theirs:
            raise ValueError(
                f"mixed_precision={mixed_precision!r} conflicts with the plugin's {self.precision!r}. Set only one."
            )
        dtype = ours or theirs or torch.float32
        if "setting" in vars(self):
            if (self.setting.device, self.setting.dtype) != (device, dtype):
                raise ValueError("This plugin serves a Booster with another device or precision. Create another.")
            return
        scaler = None
        if dtype == torch.float16:
            scaler = LossScaler(*(getattr(self, name) for name in _SCALER_OPTIONS))
        elif changed := [name for name in _SCALER_OPTIONS if getattr(self, name) != getattr(Plugin, name)]:
            warnings.warn(f"{', '.join(changed)} has no effect: only fp16 scales the loss.", stacklevel=3)
        self.connect(device)
        self.setting = ComputeConfig(device, dtype, scaler, widens=dtype != torch.float32 and self._widens_weights())

    def _check_pairing(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Raise if this plugin cannot train this model with this optimizer."""

    def _widens_weights(self) -> bool:
        return self.master_weights

    def _precision_warning(self, optimizer: Optimizer) -> str | None:
        groups = optimizer.param_groups
        half = next((p for group in groups for p in group["params"] if needs_master(p)), None)
        if half is None and not self.master_weights:
            return (
                "master_weights=False has no effect, as no trained weight is in half precision. To train without fp32 "
                "weights, call model.bfloat16() before boost()."
            )
        if half is not None and self.master_weights and self.setting.dtype == torch.float32:
            name, cure = ("float16", "fp16") if half.dtype == torch.float16 else ("bfloat16", "bf16")
            risk = "lose small updates" + (", and often turn into NaN" if half.dtype == torch.float16 else "")
            return (
                f"This optimizer trains {name} weights, which {risk}. Pass mixed_precision='{cure}' to Booster, which "
                "keeps fp32 master weights. If you want none, pass the plugin option master_weights=False."
            )
        return None

    @cached_property
    def _models(self) -> list[weakref.ref[Engine]]:
        return []

    @cached_property
    def _optimizers(self) -> list[weakref.ref[OptimizerWrapper]]:
        return []

    def _engine_for(self, model: nn.Module) -> Engine | None:
        return engine_of(model) or next((engine for engine in alive(self._models) if engine.module is model), None)

    def _wrapper_for(self, optimizer: Optimizer) -> OptimizerWrapper | None:
        if isinstance(optimizer, OptimizerWrapper):
            return optimizer
        return next((wrapper for wrapper in alive(self._optimizers) if wrapper.optim is optimizer), None)

    def boost(self, model: nn.Module, optimizer: Optimizer | None) -> tuple[ModelWrapper, OptimizerWrapper | None]:
        wrapper = None if optimizer is None else self._wrapper_for(optimizer)
        if optimizer is not None and wrapper is None:
            if self.setting.scaler is not None and isinstance(optimizer, torch.optim.LBFGS):
                raise ValueError("LBFGS cannot skip the steps on which fp16 overflows. Use bf16 or fp32.")
            self._check_pairing(model, optimizer)
            self.check_optimizer(optimizer)
            adopt_inner_state(optimizer, self.setting.device)
            if warning := self._precision_warning(optimizer):
                warnings.warn(warning, stacklevel=3)
        engine = self._engine_for(model)
        if engine is None:
            self._check_model(model)
            if self.sync_batchnorm and self.dp_size > 1:
                synchronise_batchnorm(model, self.setting.device, self.data_peers())
            blocks = self._blocks_to_wrap(model) if self._wraps_blocks() else []
            engine = self.make_engine(model)
            self._wrap_blocks(engine, blocks)
            if distributed.size() > 1:
                engine.on_backward = partial(_follow_backward, weakref.ref(engine), self._optimizers)
            self._models.append(weakref.ref(engine))
        elif engine.setting is not self.setting:
            raise ValueError("This model was boosted by another Booster. Use that one, or build the model anew.")
        else:
            engine.refuse_changes()
        if optimizer is not None and wrapper is None:
            wrapper = self.wrap_optimizer(optimizer)
            wrapper._all_optimizers = partial(alive, self._optimizers)
            wrapper._latest_loop = self._latest_loop
            self._optimizers.append(weakref.ref(wrapper))
        for each in alive(self._optimizers):  # an earlier optimizer may also train this model
            each._adopt(partial(alive, self._models))
        engine.after_boost()
        return model if isinstance(model, ModelWrapper) else ModelWrapper(engine), wrapper

    def _uses_block_classes(self) -> bool:
        """Whether the engine itself goes by the blocks."""
        return False

    def _compile_options(self) -> Mapping[str, Any] | None:
        """None if nothing is to be compiled."""
        return self.compile if isinstance(self.compile, Mapping) else {} if self.compile else None

    def _wraps_blocks(self) -> bool:
        return self.activation_checkpointing or self._compile_options() is not None

    def _find_blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        return find_blocks(model, self.block_classes, to_shard=False)

    def _blocks_to_wrap(self, model: nn.Module) -> list[nn.Module]:
        if (options := self._compile_options()) is not None:
            torch.compile(nn.Identity(), **options)  # A wrong argument is reported before the model is changed.
        blocks = list(dict.fromkeys(self._find_blocks(model).values()))
        if not blocks:
            warnings.warn(
                f"activation_checkpointing and compile have no effect on this {type(model).__name__}, which has no "
                "list of blocks. Name their classes in block_classes.",
                stacklevel=4,
            )
        return blocks

    def _wrap_blocks(self, engine: Engine, blocks: list[nn.Module]) -> None:
        if (options := self._compile_options()) is not None:
            block_wrappers.compile_blocks(blocks, options, engine.before_compiled_block())
        if self.activation_checkpointing:
            block_wrappers.recompute_blocks(blocks)
        if blocks:  # With a cache, each block would also be compiled by itself.
            block_wrappers.leave_caches_out(engine.module)

    def _whole_outputs(self, value: Any) -> Any:
        """A nested value, with any outputs of a model that are divided among ranks gathered. All ranks must call it."""
        return value

    def _backward(self, loss: torch.Tensor, optimizer: OptimizerWrapper, weight: Any) -> None:
        loss = through_models(loss, optimizer._engines)
        with weighting.backward_pass(optimizer, weight) as factor:
            optimizer.backward(weighting.scaled(loss, factor))

    def boosted(self, model: nn.Module) -> ModelWrapper:
        engine = engine_of(model)
        if engine is None:
            raise TypeError(f"Pass the model that boost() returned, not a plain {type(model).__name__}.")
        return cast(ModelWrapper, model)  # or its compiled form, which forwards attributes

    def boost_dataloader(self, loader: DataLoader[Any]) -> data.Loader:
        if not isinstance(loader, data.Loader):
            loader = data.adopt(loader, self.dp_rank, self.dp_size, next(self._loader_numbers))
        data.check_on_all_ranks(loader)
        loader.device, loader._latest_loop = self.setting.device, self._latest_loop
        return loader

    def _loop_history(self, loader: DataLoader[Any] | None) -> LoopHistory | None:
        """The latest loop over a loader, or for None over any of this plugin's."""
        if loader is None:
            return self._latest_loop.history
        if not isinstance(loader, data.Loader):
            raise TypeError(
                f"Pass a loader that boost() or plugin.prepare_dataloader() returned, not a {type(loader).__name__}."
            )
        return loader._history

    @cached_property
    def _latest_loop(self) -> LatestLoop:
        return LatestLoop()

    @cached_property
    def _loader_numbers(self) -> Iterator[int]:
        return itertools.count()

    def _check_model(self, model: nn.Module) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel) or any(
            is_dtensor(parameter) for parameter in model.parameters()
        ):
            raise ValueError("This model, or a part of it, is already distributed. Pass the plain model to boost().")
        if getattr(model, "_ddp_params_and_buffers_to_ignore", None) and not self.takes_rank_local_tensors():
            raise ValueError(
                "This model keeps different parameters on each rank (_ddp_params_and_buffers_to_ignore). "
                f"{type(self).__name__} would train and save them as replicas. Use the plugin 'moe'."
            )
        if self.setting.scaler is not None and not self.setting.widens:
            for name, parameter in model.named_parameters():
                if parameter.requires_grad and parameter.dtype == torch.float16:
                    raise ValueError(
                        f"'{name}' is float16, but fp16 training updates fp32 weights. Leave master_weights "
                        "on, or call model.float()."
                    )

    @contextmanager
    def no_sync(self, model: nn.Module | None, optimizer: Optimizer | None) -> Iterator[None]:
        wrapper = None if optimizer is None else self._wrapper_for(optimizer)
        engine = None if model is None else self._engine_for(model)
        if (model is not None and engine is None) or (optimizer is not None and wrapper is None):
            raise TypeError("no_sync takes the model or optimizer that boost() returned.")
        with ExitStack() as stack:
            for each in [engine] if engine else wrapper._engines if wrapper else alive(self._models):
                stack.enter_context(each.no_sync())
            yield

    def label(self) -> str:
        """What a checkpoint's manifest calls this plugin."""
        return type(self).__name__

    def runtime_info(self) -> RuntimeInfo:
        setting, steps = vars(self).get("setting"), self._latest_loop.steps
        return RuntimeInfo(self.label(), *((setting.device, setting.scaler) if setting else ()))._replace(steps=steps)

    def owns(self, value: object) -> bool:
        if isinstance(value, nn.Module):
            return self._engine_for(value) is not None
        return isinstance(value, Optimizer) and self._wrapper_for(value) is not None

    def model_layout(self, model: nn.Module) -> AbstractContextManager[ModelLayout]:
        engine = self._engine_for(model)
        return nullcontext(UnboostedObjects([model]).model_layout(model)) if engine is None else engine.layout()

    def optimizer_layout(self, optimizer: Optimizer) -> AbstractContextManager[OptimizerLayout]:
        wrapper = self._wrapper_for(optimizer)
        return nullcontext(UnboostedObjects([]).optimizer_layout(optimizer)) if wrapper is None else wrapper._layout()


def alive(references: list[weakref.ref[Any]]) -> list[Any]:
    """In the order of boosting, which is the same on all ranks."""
    return [target for reference in references if (target := reference()) is not None]


def _follow_backward(engine: weakref.ref[Engine], optimizers: list[weakref.ref[OptimizerWrapper]]) -> None:
    for optimizer in alive(optimizers):
        if engine() in optimizer._engines:
            optimizer._follow_backward()


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def is_number(value: object, test: Callable[[Any], bool]) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and test(value)
