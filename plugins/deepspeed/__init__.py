"""`deepspeed`: DeepSpeed's ZeRO engine behind Booster's training loop. DeepSpeed is imported only once it is used."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from booster.checkpoint_io.core.dtypes import dtype_name
from booster.plugins import data, distributed
from booster.plugins.base import Plugin
from booster.plugins.deepspeed import internals
from booster.plugins.deepspeed.config import Config, Source
from booster.plugins.deepspeed.engine import DeepSpeedEngine
from booster.plugins.deepspeed.optimizer import DeepSpeedOptimizer
from booster.plugins.engine import Engine
from booster.plugins.master_weights import HALF, needs_master
from booster.plugins.optimizer_trial import Split, require_same_training
from booster.plugins.optimizer_wrapper import OptimizerWrapper
from booster.plugins.precision import parse_precision


@dataclass(kw_only=True, eq=False)
class DeepSpeedPlugin(Plugin):
    """ZeRO stage 1, 2 or 3 by DeepSpeed. An option that is left at None is taken from `config`."""

    stage: int | None = field(default=None, kw_only=False)
    """2, unless the config names another."""
    config: Source = None
    """A DeepSpeed config: a dict, or the path of a JSON file."""
    offload_optimizer: bool | None = None
    """Keep fp32 weights, gradients and optimizer state in host memory, and step there."""
    offload_param: bool | None = None
    """Stage 3: keep the parameters' partitions in host memory too."""
    check_control_flow: bool = True
    """Stages 2 and 3: check that all ranks are about to exchange the same tensors. While they do what they did before,
    it sends nothing."""
    broadcast_buffers: bool = True
    """Give all ranks the buffers of rank 0, such as BatchNorm's statistics, after each step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("stage", self.stage in (None, 1, 2, 3), "1, 2 or 3")
        internals.require_installed()
        self._config = config = Config(self.config)
        stage = "zero_optimization.stage"
        self._stage = self.stage = config.agreed(f"stage={self.stage}", self.stage, stage, config.get(stage)) or 2
        clipping = config.get("gradient_clipping", int | float)
        self.max_norm = config.agreed(f"max_norm={self.max_norm}", self.max_norm or None, "gradient_clipping", clipping)
        self._require("max_norm", (self.max_norm or 0) >= 0, "0 or more")
        for what in ("optimizer", "param"):
            option = f"offload_{what}"
            ours = getattr(self, option)
            self._require(option, ours in (None, True, False), "True or False")
            setattr(self, option, bool(config.agreed(f"{option}={ours}", ours, *config.offload(what))))
        self._require("offload_param", self.stage == 3 or not self.offload_param, "False below stage 3")
        self._batch_size: int | None = None
        if self.stage == 3 and self._compile_options() is not None:
            warnings.warn(
                "compile has no effect under DeepSpeed's stage 3, which gathers parameters in hooks on every module. "
                "To compile, use the plugin 'zero3'.",
                stacklevel=3,
            )
            self.compile = False

    def label(self) -> str:
        return f"deepspeed:stage={self.stage}"

    def bind(self, device: torch.device, mixed_precision: str | torch.dtype | None) -> None:
        option, value = (
            ("precision", self.precision) if mixed_precision is None else ("mixed_precision", mixed_precision)
        )
        dtype = self._config.precision(f"{option}={value!r}", parse_precision(value))
        if dtype == torch.float16:
            raise ValueError(
                "The plugin 'deepspeed' does not train in fp16, as Booster could not save DeepSpeed's loss scale. Use "
                "bf16, or fp16 with the plugin 'zero1', 'zero2' or 'zero3'."
            )
        super().bind(device, dtype)
        self._config.accumulation(distributed.size(), None)

    def boost_dataloader(self, loader: DataLoader[Any]) -> data.Loader:
        if self._batch_size is None:  # the first loader is the one to train on
            self._config.accumulation(distributed.size(), loader.batch_size)
            self._batch_size = loader.batch_size
        return super().boost_dataloader(loader)

    def _check_pairing(self, model: nn.Module, optimizer: Optimizer) -> None:
        engine, names = self._engine_for(model), {parameter: name for name, parameter in model.named_parameters()}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        rule = "DeepSpeed trains one model with one optimizer"
        if any(parameter not in names for parameter in parameters):
            raise ValueError(
                f"{rule}, and this optimizer has parameters from outside the model. Put them all in one module, or use "
                "the plugin 'zero3'."
            )
        if isinstance(engine, DeepSpeedEngine) and engine.zero is not None:
            raise ValueError(
                f"{rule}, and has already started on this model. Boost the model with its only optimizer before its "
                "first forward pass, or use the plugin 'zero3'."
            )
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        if not trained:
            raise ValueError("All of this optimizer's parameters are frozen. Boost the model without it.")
        if engine.in_plain_bf16 if isinstance(engine, DeepSpeedEngine) else self._trains_in_plain_bf16(model):
            return
        for parameter in trained:
            if parameter.dtype != torch.float32 and not (needs_master(parameter) and self.setting.dtype in HALF):
                raise ValueError(
                    f"'{names[parameter]}' is {dtype_name(parameter.dtype)}, but DeepSpeed updates fp32 weights, or "
                    "else those of a wholly bf16 model without offload_optimizer. Call model.float(), or for a "
                    "half-precision model pass mixed_precision='bf16'."
                )

    def _trains_in_plain_bf16(self, model: nn.Module) -> bool:
        """Whether to update the bf16 weights themselves, as PyTorch does. DeepSpeed can do that for a whole model."""
        dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
        return self.setting.dtype == torch.float32 and dtypes == {torch.bfloat16} and not self.offload_optimizer

    def _widens_weights(self) -> bool:
        return False  # DeepSpeed keeps masters of its own, beside the parameters.

    def _precision_warning(self, optimizer: Optimizer) -> str | None:
        if self.setting.dtype in HALF and not self.master_weights:
            return "master_weights=False has no effect: under mixed precision, DeepSpeed always updates fp32 weights."
        return super()._precision_warning(optimizer)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        require_same_training(optimizer, Split.SLICES, "deepspeed", self.setting.device)
        self._config.check_optimizer(optimizer)

    def make_engine(self, module: nn.Module) -> Engine:
        if any(map(internals.is_partitioned, module.parameters())):
            raise ValueError(
                "This model is already partitioned, as by deepspeed.zero.Init. Build it on the meta device instead, "
                "and fill it with load_model() after boost()."
            )
        offload = {"optimizer": bool(self.offload_optimizer), "param": bool(self.offload_param)}
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        elements = sum(parameter.numel() for parameter in trained or module.parameters())
        plain_bf16 = self._trains_in_plain_bf16(module)
        config = self._config.for_engine(self._stage, offload, plain_bf16 or self.setting.dtype in HALF, elements)
        if plain_bf16:
            config["bf16"] |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
        internals.check_config(config, self.setting.device)
        return DeepSpeedEngine(
            module, self.setting, config, check_order=self.check_control_flow, share_buffers=self.broadcast_buffers
        )

    def wrap_optimizer(self, optimizer: Optimizer) -> OptimizerWrapper:
        return DeepSpeedOptimizer(optimizer, self.setting, self.max_norm or 0.0, self.norm_type, self._check_passes)

    def _check_passes(self, passes: int) -> None:
        if (fixed := self._config.accumulation(distributed.size(), self._batch_size)) is not None:
            ours = f"A step after {passes} backward passes (the loop decides when to step; the config needs {fixed[1]})"
            self._config.agreed(ours, passes, *fixed)
