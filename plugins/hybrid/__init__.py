"""`hybrid` and `moe`: data, tensor, pipeline, context and expert parallelism on one mesh of ranks."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io.core.torch_internals import uncompiled
from booster.plugins import devices, distributed
from booster.plugins.base import is_count
from booster.plugins.batches import rows_of
from booster.plugins.blocks import find_blocks
from booster.plugins.colossalai_options import HYBRID, MOE, accepting
from booster.plugins.data import epoch_end
from booster.plugins.engine import Engine
from booster.plugins.fsdp import TorchFSDPPlugin
from booster.plugins.fsdp.sharding import ShardingOptions
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid import microbatches
from booster.plugins.hybrid.choose_policy import choose_policy
from booster.plugins.hybrid.engine import HybridEngine, Splitting
from booster.plugins.hybrid.execution import execute
from booster.plugins.hybrid.logits import SplitLogits, gathered
from booster.plugins.hybrid.mesh import ParallelDims, Sizes, StageManager, shared_dims
from booster.plugins.hybrid.optimizer import HybridOptimizer, as_hybrid
from booster.plugins.hybrid.policy import Policy
from booster.plugins.hybrid.stages import layer_list
from booster.plugins.model_wrapper import ModelWrapper, engine_of
from booster.plugins.optimizer_trial import Split
from booster.plugins.optimizer_wrapper import OptimizerWrapper
from booster.plugins.torch_internals import map_tensors, tensors_in

__all__ = ["HybridParallelPlugin", "MoeHybridParallelPlugin", "Policy"]


@accepting(HYBRID)
@dataclass(kw_only=True, eq=False)
class HybridParallelPlugin(TorchFSDPPlugin):
    """`tp_size` times `pp_size` times `cp_size` ranks share one batch. Further ranks make data-parallel replicas."""

    tp_size: int = field(default=1, kw_only=False)
    """The ranks over which each layer's weights are split."""
    pp_size: int = field(default=1, kw_only=False)
    """The ranks over which the layers are divided."""
    cp_size: int = 1
    """The ranks over which each sequence is divided, for a transformers decoder."""
    zero_stage: int = 0
    """What the data-parallel ranks divide, as under `ddp` (0), `zero1`, `zero2` and `zero3`."""
    num_microbatches: int | None = None
    """Into how many `execute_pipeline` divides a batch. By default, `pp_size`."""
    microbatch_size: int | None = None
    """Or the most samples in one."""
    pp_style: str = "1f1b"
    """"1f1b" or "interleaved"."""
    num_model_chunks: int | None = None
    """The stages on each rank of an interleaved pipeline. By default 2."""
    num_layers_per_stage: Sequence[int] | None = None
    """By default, the stages' layers have about equally many parameters."""
    enable_sequence_parallelism: bool = False
    """Between the split layers, tensor peers also divide each sequence."""
    loss_parallel: bool = False
    """Leave the logits split by vocabulary among tensor peers, and compute their cross-entropy so."""
    custom_policy: Policy | None = None
    """How to split a model that is neither from transformers nor an `nn.Sequential`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("tp_size", "pp_size", "cp_size"):
            self._require(option, is_count(getattr(self, option)), "a whole number, 1 or more")
        for option in ("num_microbatches", "microbatch_size", "num_model_chunks"):
            self._require(option, getattr(self, option) is None or is_count(getattr(self, option)), "1 or more")
        self._require(
            "microbatch_size", None in (self.microbatch_size, self.num_microbatches), "None beside num_microbatches"
        )
        self._require("zero_stage", self.zero_stage in (0, 1, 2, 3), "0, 1, 2 or 3")
        self.pp_style = str(self.pp_style).lower()
        self._require("pp_style", self.pp_style in ("1f1b", "interleaved"), "'1f1b' or 'interleaved'")
        interleaved = self.pp_style == "interleaved"
        self._require(
            "num_model_chunks", interleaved or self.num_model_chunks in (None, 1), "1 unless pp_style='interleaved'"
        )
        self._chunks = self.num_model_chunks or (2 if interleaved else 1)
        sizes = self.num_layers_per_stage
        valid = sizes is None or (isinstance(sizes, list | tuple) and all(map(is_count, sizes)))
        self._require("num_layers_per_stage", valid, "a list of numbers, each 1 or more")
        self._require("custom_policy", isinstance(self.custom_policy, Policy | None), "a booster.plugins.Policy")
        for idle, options, reason in (
            (self.pp_size == 1, ("pp_style", "num_layers_per_stage"), "pp_size=1"),
            (self.tp_size == 1, ("enable_sequence_parallelism", "loss_parallel"), "tp_size=1"),
            (self.zero_stage == 0, ("shard_size",), "zero_stage=0"),
            (self.zero_stage < 2, ("check_control_flow", "cpu_offload", "pin_memory"), f"zero_stage={self.zero_stage}"),
        ):
            for option in options:
                if idle and getattr(self, option) != getattr(HybridParallelPlugin, option):
                    warnings.warn(f"{option} has no effect with {reason}.", stacklevel=3)

    def label(self) -> str:
        context = f"cp_size={self.cp_size}," * (self.cp_size > 1)
        return f"hybrid:tp_size={self.tp_size},pp_size={self.pp_size},{context}zero_stage={self.zero_stage}"

    def _uses_block_classes(self) -> bool:
        return self.zero_stage > 1

    @property
    def _sizes(self) -> Sizes:
        return Sizes(self.tp_size, self.pp_size, self._ep_size, self.cp_size, self.shard_size)

    @property
    def _ep_size(self) -> int:
        return 1

    @property
    def dp_size(self) -> int:
        self._sizes.check()
        return distributed.size() // self._sizes.per_batch

    @property
    def dp_rank(self) -> int:
        return distributed.rank() // (self.tp_size * self.cp_size) % self.dp_size

    @property
    def dp_group(self) -> dist.ProcessGroup | None:
        return self._grid.batches.group

    @property
    def tp_group(self) -> dist.ProcessGroup | None:
        return self._grid.tensor.group

    @property
    def pp_group(self) -> dist.ProcessGroup | None:
        return self._grid.pipeline.group

    @property
    def stage_manager(self) -> StageManager | None:
        return StageManager(self._grid.pipeline.rank, self.pp_size) if self.pp_size > 1 else None

    def data_peers(self) -> ParallelGroup:
        return self._grid.batches

    def connect(self, device: torch.device) -> None:
        self._sizes.check()
        super().connect(device)
        self._device = device
        if self._grid.mesh.device_type != device.type:
            del self._grid
            _ = self._grid

    @cached_property
    def _grid(self) -> ParallelDims:
        """A script may ask for the groups before it has made a Booster."""
        device = vars(self).get("_device") or devices.find_device()
        self._sizes.check()
        distributed.init_process_group(device=device)
        return shared_dims(device, self._sizes)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if self.tp_size * self._ep_size > 1:
            self._require_same_training(optimizer, Split.SHARDS)
            return
        if self.zero_stage < 2 or self.pp_size > 1:
            self._require_same_training(optimizer, Split.PARAMETERS)
        if self.zero_stage > 1:
            self._require_same_training(optimizer, Split.DTENSORS)

    def make_engine(self, module: nn.Module) -> Engine:
        if any(uncompiled(each) is not each for each in module.modules()):
            raise ValueError(
                "A compiled model cannot be split. Pass the plain one, with the plugin option compile=True."
            )
        sharding = None
        if self.zero_stage > 1:
            blocks = find_blocks(module, self.block_classes)
            sharding = ShardingOptions(
                blocks, self.zero_stage == 3, self.check_control_flow, float(self.cpu_offload), self.pin_memory
            )
        stages, sequences = self.pp_size * self._chunks, self.enable_sequence_parallelism
        policy = choose_policy(
            module, self.custom_policy, self._grid, self.setting.device, stages=stages, sequences=sequences
        )
        splitting = Splitting(
            policy,
            stages,
            self.num_layers_per_stage,
            sequences,
            self.loss_parallel,
            self._compile_options() is not None,
            sharding,
            self.broadcast_buffers,
        )
        return HybridEngine(module, self.setting, self._grid, splitting)

    def _find_blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        if self.block_classes is None and self.custom_policy is not None and self.custom_policy.layers is not None:
            layers = layer_list(model, self.custom_policy, "activation_checkpointing or compile").named_children()
            return {name: layer for name, layer in layers if next(layer.parameters(), None) is not None}
        return super()._find_blocks(model)

    def wrap_optimizer(self, optimizer: Optimizer) -> OptimizerWrapper:
        clipping = self.max_norm or 0.0, self.norm_type
        if (elementwise := self._elementwise.get(optimizer)) is not None and self.zero_stage > 1:
            self._grid.form_spans()
        return HybridOptimizer(
            optimizer, self.setting, *clipping, elementwise, grid=self._grid, partition=self.zero_stage == 1
        )

    def execute_pipeline(
        self,
        data_iter: Iterator[Any],
        model: ModelWrapper,
        criterion: Callable[[Any, Any], torch.Tensor],
        optimizer: OptimizerWrapper | None,
        return_outputs: bool = True,
        weight: Any = None,
    ) -> tuple[torch.Tensor, Any]:
        engine, device = engine_of(model), self.setting.device
        if not isinstance(engine, HybridEngine) or engine.grid is not self._grid:
            raise ValueError("This model was boosted by another Booster. Use that one.")
        batch = devices.move_to(next(data_iter), device)
        if self._sizes.per_batch * self._ep_size > 1 or self._passes_are_collective():
            epoch_end.meet(device)
        batch = engine.batches.from_first_peer(batch)
        count = self._count_microbatches(rows_of(batch))
        parts = microbatches.divide(batch, count, engine.module, by_tokens=self.loss_weighting == "tokens")
        trainer = as_hybrid(optimizer) if optimizer is not None and torch.is_grad_enabled() else None
        with nullcontext(1.0) if trainer is None else self._weighted_pass(batch, model, trainer, weight) as factor:
            return execute(engine, model, parts, criterion, trainer, factor, return_outputs)

    def _whole_outputs(self, value: Any) -> Any:
        return map_tensors(gathered, value) if any(isinstance(t, SplitLogits) for t in tensors_in(value)) else value

    def _count_microbatches(self, rows: int) -> int:
        """Ranks whose passes have collectives must make equally many, though their batches may differ in size."""
        divides = self.microbatch_size or (self.num_microbatches or self.pp_size) > 1
        peers = self._grid.data if divides and self._passes_are_collective() else ParallelGroup(0, 1)
        most, negated_fewest = peers.highest([rows, -rows])
        wanted = -(-most // self.microbatch_size) if self.microbatch_size else self.num_microbatches or self.pp_size
        return max(1, min(wanted, -negated_fewest))

    def _passes_are_collective(self) -> bool:
        return self.zero_stage > 1 or self.sync_batchnorm


@accepting(MOE)
@dataclass(kw_only=True, eq=False)
class MoeHybridParallelPlugin(HybridParallelPlugin):
    """`hybrid`, with each layer's experts divided among `ep_size` of the data-parallel ranks."""

    ep_size: int = field(default=1, kw_only=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("ep_size", is_count(self.ep_size), "a whole number, 1 or more")

    def label(self) -> str:
        return f"moe:ep_size={self.ep_size},{super().label().partition(':')[2]}"

    @property
    def _ep_size(self) -> int:
        return self.ep_size

    @property
    def ep_group(self) -> dist.ProcessGroup | None:
        """None if `ep_size` is 1."""
        return self._grid.experts.group

    @property
    def moe_dp_group(self) -> dist.ProcessGroup | None:
        return self._grid.expert_data.group

    def _passes_are_collective(self) -> bool:
        return True

    def takes_rank_local_tensors(self) -> bool:
        return True
