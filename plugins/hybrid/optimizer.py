"""An optimizer of parameters that are split in several ways at once."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from booster.checkpoint_io import OptimizerLayout, Piece
from booster.checkpoint_io.core.geometry import Box, Shape
from booster.checkpoint_io.core.torch_internals import is_dtensor, tensor_version
from booster.checkpoint_io.layouts.layout import ShardKey, box_key
from booster.plugins import gradients
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.engine import HybridEngine
from booster.plugins.hybrid.mesh import ParallelDims
from booster.plugins.hybrid.shard_spec import ShardSpec
from booster.plugins.optimizer_wrapper import OptimizerWrapper
from booster.plugins.sliced_step import is_elementwise
from booster.plugins.torch_internals import after_engines, has_step_pre_hooks, step_hooks_once
from booster.plugins.whole_tensors import Positions, WholeTensorLayout
from booster.plugins.zero import PartitionedOptimizer


class HybridOptimizer(PartitionedOptimizer):
    """Its groups list every parameter on every rank. Those of other stages and experts are empty."""

    def __init__(
        self,
        optim: Optimizer,
        setting: ComputeConfig,
        max_norm: float,
        norm_type: float,
        elementwise: Positions | None,
        *,
        grid: ParallelDims,
        partition: bool,
    ) -> None:
        super().__init__(optim, setting, max_norm, norm_type, elementwise)
        self._grid, self._partition = grid, partition
        self._hooks: list[RemovableHandle] = []
        self._seen: dict[torch.Tensor, int] = {}

    def _engine_of(self, parameter: torch.Tensor) -> HybridEngine | None:
        engines = (engine for engine in self._all_engines() if isinstance(engine, HybridEngine))
        return next((engine for engine in engines if parameter in engine.parameters), None)

    def _shard_spec(self, parameter: torch.Tensor) -> ShardSpec | None:
        engine = self._engine_of(parameter)
        return None if engine is None else engine.specs[parameter]

    def _peers(self, parameter: torch.Tensor) -> ParallelGroup | None:
        spec = self._shard_spec(parameter)
        if not self._partition or spec is None or spec.data is None or not spec.held:
            return None
        return self._grid.shard_groups[spec.data].shards

    def _holders(self, parameter: torch.Tensor) -> ParallelGroup | None:
        spec, grid = self._shard_spec(parameter), self._grid
        if spec is None or spec.data is None or spec.cut is None or not spec.held:
            return super()._holders(parameter)
        cut_by = grid.experts if spec.tensor_replicas else grid.tensor
        return grid.span(spec.data, cut_by) if is_dtensor(parameter) else cut_by

    def _whole_shape(self, parameter: torch.Tensor) -> Shape:
        spec = self._shard_spec(parameter)
        return super()._whole_shape(parameter) if spec is None else spec.shape

    def _pieces(self, parameter: torch.Tensor, values: torch.Tensor) -> list[Piece]:
        spec, pieces = self._shard_spec(parameter), super()._pieces(parameter, values)
        return pieces if spec is None else [piece for own in pieces for piece in spec.place(own)]

    def _adopt_shards(self, all_engines: Callable[[], list[Engine]]) -> None:
        for old in [parameter for parameter in self.parameters if parameter in self.state]:
            new = old
            for engine in all_engines():
                new = engine.current(new)
            self._cut_state(old, self._shard_spec(new))
        super()._adopt_shards(all_engines)
        while self._hooks:
            self._hooks.pop().remove()
        # A parameter outside the model, such as a loss's, is averaged over all ranks, but only one stage uses it.
        if (stages := self._grid.pipeline.size) > 1:
            loose = [p for p in self.parameters if p.requires_grad and self._shard_spec(p) is None]
            self._hooks = [parameter.register_hook(partial(torch.mul, other=stages)) for parameter in loose]

    def _cut_state(self, parameter: torch.Tensor, spec: ShardSpec | None) -> None:
        """Keep only this rank's part of any state that the optimizer had before `boost`."""
        if spec is not None and not spec.held:
            del self.state[parameter]
        elif spec is not None and spec.cut is not None and spec.data is not None:
            whole, state = torch.empty(spec.shape, device="meta"), self.state[parameter]
            state.update({key: spec.cut.take(v) for key, v in state.items() if is_elementwise(key, v, whole)})

    def backward(self, loss: torch.Tensor, inputs: Any = None, retain_graph: bool = False) -> None:
        for engine in self._engines:
            if isinstance(engine, HybridEngine):
                engine.check_loss(loss)
        super().backward(loss, inputs, retain_graph)
        self._seen = self._edit_counts()

    @contextmanager
    def _last_microbatch(self) -> Iterator[None]:
        """Surrounds this rank's last backward pass of a batch."""
        self._begin_reduction()
        yield
        self._launch_buckets()

    def _after_backward(self) -> None:
        """Leave the true gradients in `.grad`, unless `no_sync` says to wait."""
        for engine in self._engines_to_finish():
            engine.after_backward(self.parameters)
        if self._setting.scaler is not None:
            self._setting.scaler.unscale()
        self._seen = self._edit_counts()

    def _follow_backward(self) -> None:
        super()._follow_backward()
        if not self._in_own_backward:
            after_engines(lambda: self._seen.update(self._edit_counts()))

    def _edit_counts(self) -> dict[torch.Tensor, int]:
        return {
            parameter: tensor_version(parameter.grad) for parameter in self.parameters if parameter.grad is not None
        }

    def _update(self) -> None:
        self._seen = self._edit_counts() if has_step_pre_hooks(self.optim) else {}
        with step_hooks_once(self.optim):
            if self._seen:
                self._warn_of_edits()
            super()._update()

    def unscale_grad(self) -> None:
        self._warn_of_edits()
        super().unscale_grad()

    def _warn_of_edits(self) -> None:
        seen, self._seen, grid = self._seen, {}, self._grid
        if grid.tensor.size * grid.pipeline.size * grid.experts.size > 1:
            pending = {p for e in self._engines if isinstance(e, HybridEngine) for p in e.averaging.pending}
            if any(seen.get(p, count) != count and p not in pending for p, count in self._edit_counts().items()):
                warnings.warn(
                    "The script has changed gradients in place. If that was torch's clip_grad_norm_, it measured only "
                    "this rank's part of the model: use the plugin's max_norm or optimizer.clip_grad_by_norm().",
                    stacklevel=1,
                )

    def _gradient_norm(self, norm_type: float) -> torch.Tensor:
        own, loose = [], []
        for parameter in self.parameters:
            if (engine := self._engine_of(parameter)) is None:
                loose.append(parameter)
            elif all(peers.rank == 0 for peers in engine.averaging.replicas(parameter)):
                own.append(parameter)
        values = gradients.local_values(filter(gradients.is_first_replica, own)), gradients.local_values(loose)
        return gradients.norm_over_ranks(*values, norm_type, self._setting.device)

    @contextmanager
    def _layout(self) -> Iterator[OptimizerLayout]:
        yield _HybridLayout(self)


class _HybridLayout(WholeTensorLayout):
    def __init__(self, wrapper: HybridOptimizer) -> None:
        super().__init__(wrapper)
        specs = {name: spec for name, p in self._keys.items() if (spec := wrapper._shard_spec(p))}
        for name, spec in specs.items():
            self.parameters[name] = torch.empty(spec.shape, dtype=self.key(name).dtype, device="meta")
        self._specs = {name: spec for name, spec in specs.items() if name not in self._owned}

    def holds_state(self, name: str) -> bool:
        return (name not in self._specs or self._specs[name].held) and super().holds_state(name)

    def shard_key(self, name: str) -> ShardKey | None:
        key, spec = super().shard_key(name), self._specs.get(name)
        if spec is None or spec.cut is None:
            return key
        # Where this rank's slice of the whole tensor starts, and then its FSDP shard of that slice.
        start = spec.cut.ranges[0][0]
        return ((start, start + 1), *(key or box_key(Box.whole(tuple(self.key(name).shape)))))

    def elementwise_pieces(self, name: str, key: str, value: Any, stored_name: str) -> list[Piece] | None:
        pieces = super().elementwise_pieces(name, key, value, stored_name)
        if pieces is None or name not in self._specs:
            return pieces
        return [piece for own in pieces for piece in self._specs[name].place(own)]


def as_hybrid(optimizer: OptimizerWrapper) -> HybridOptimizer:
    if not isinstance(optimizer, HybridOptimizer):
        raise TypeError("This optimizer was boosted under another plugin than the model.")
    return optimizer
