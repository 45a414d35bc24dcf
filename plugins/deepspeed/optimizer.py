"""The user's optimizer under DeepSpeed.

Given the optimizer itself, DeepSpeed would replace its parameters by one flat partition for each group. All parameters
would then share a step count, unused ones would decay, and empty groups would vanish. So DeepSpeed gets a relay, which
steps the user's optimizer on each parameter's range of the partition. The state still lies in flat tensors.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from booster.checkpoint_io import OptimizerLayout, Piece
from booster.checkpoint_io.layouts.layout import ShardKey
from booster.checkpoint_io.layouts.pieces import flat_pieces, tensor_pieces
from booster.plugins import gradients, weighting
from booster.plugins.deepspeed import internals
from booster.plugins.deepspeed.engine import DeepSpeedEngine
from booster.plugins.engine import ComputeConfig, Engine
from booster.plugins.optimizer_wrapper import OptimizerWrapper, placed_state
from booster.plugins.sliced_step import Slice, is_elementwise, one_step
from booster.plugins.torch_internals import has_step_pre_hooks


class _Relay(Optimizer):
    def __init__(self, groups: list[list[torch.Tensor]]) -> None:
        super().__init__([{"params": parameters, "lr": 0.0} for parameters in groups if parameters], {})
        self.update: Callable[[torch.Tensor], None] = lambda flat: None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for flat in group["params"]:
                self.update(flat)


class DeepSpeedOptimizer(OptimizerWrapper):
    """`state` has this rank's range of each flattened parameter."""

    _engine: DeepSpeedEngine
    # DeepSpeed accumulates in other buffers for each stage and offload setting, so weights are divided out at the end.
    _rescales_between_passes = False

    def __init__(
        self,
        optim: Optimizer,
        setting: ComputeConfig,
        max_norm: float,
        norm_type: float,
        check_passes: Callable[[int], None],
    ) -> None:
        """`check_passes` may object to the number of backward passes before the first step."""
        super().__init__(optim, setting, max_norm, norm_type)
        self._check_passes: Callable[[int], None] | None = check_passes
        self._passes = 0
        self._columns: dict[tuple[torch.Tensor, str, torch.dtype], torch.Tensor] = {}
        """For a flat partition, a state value for each of its elements."""

    def _adopt(self, all_engines: Callable[[], list[Engine]]) -> None:
        if self._engines:
            return
        (self._engine,) = (
            e for e in all_engines() if isinstance(e, DeepSpeedEngine) and e.parameters.issuperset(self.parameters)
        )
        self._engines = [self._engine]
        groups = [
            [p for p in group["params"] if p.requires_grad and all(internals.shape_of(p))]
            for group in self.param_groups
        ]
        self._group_numbers = {parameter: number for number, group in enumerate(groups) for parameter in group}
        self._relay = _Relay(groups)
        self._zero = self._engine.start(self._relay)
        self._members: dict[torch.Tensor, list[torch.Tensor]] = defaultdict(list)
        for parameter, span in self._zero.ranges.items():
            state = self.state.pop(parameter, None)
            if span.count:
                self._members[span.flat].append(parameter)
                if state:
                    group = self.param_groups[self._group_numbers[parameter]]
                    own = _cut(state, internals.shape_of(parameter), span)
                    self.state[parameter] = placed_state(own, span.flat, group)
        self._gather_state()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise RuntimeError(
            "DeepSpeed fixes its partitions at boost(). Add the group before boost(), or use the plugin 'zero3'."
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise RuntimeError("Under DeepSpeed, load an optimizer's state with booster.load_optimizer(), from its file.")

    def backward(self, loss: torch.Tensor, inputs: Any = None, retain_graph: bool = False) -> None:
        if inputs is not None:
            raise ValueError("DeepSpeed's backward pass takes no `inputs`. Detach what must not get a gradient.")
        with self._own_backward():
            self._engine.backward(loss, retain_graph)
        self._passes += 1

    def _average_gradients(self, engines: list[Engine]) -> None:
        if self._engine.stage == 1:  # The other stages average in every backward pass.
            self._engine.hide_gradients()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._passes = 0

    def unscale_grad(self) -> None:
        self._engine.finish_gradients()
        weighting.finish(self)

    def _has_gradients(self) -> bool:
        return self._engine.has_gradients()

    def _gradient_arrivals(self) -> int:
        return self._engine.arrivals

    def _gradient_values(self) -> list[torch.Tensor]:
        return self._engine.gradients()

    def _gradient_norm(self, norm_type: float) -> torch.Tensor:
        return gradients.norm_over_ranks(self._gradient_values(), [], norm_type, self._setting.device)

    def _update(self) -> None:
        for parameter in self.parameters:
            if parameter.requires_grad and parameter not in self._zero.ranges and all(internals.shape_of(parameter)):
                raise RuntimeError(
                    f"'{self._names()[parameter]}' was frozen at boost(), when DeepSpeed fixed its partitions, and "
                    "cannot be trained now. Freeze it only after boost(), or use the plugin 'zero3'."
                )
        if self._check_passes is not None and self._passes:
            self._check_passes(self._passes)
            self._check_passes = None
        self._passes = 0
        if has_step_pre_hooks(self.optim):
            self._engine.place_stand_ins()  # A hook that clips must not find that there are no gradients.
        with one_step(self.optim) as update:
            self._engine.lift_stand_ins()
            stepping = self._engine.used | self._engine.zeroed

            def update_partition(flat: torch.Tensor) -> None:
                members = [parameter for parameter in self._members[flat] if parameter in stepping]
                if members and flat.grad is not None:
                    for unused in self._engine.zeroed.intersection(members) - self._engine.used:
                        self._zero.ranges[unused].of(flat.grad).zero_()
                    spans = {parameter: self._zero.ranges[parameter] for parameter in members}
                    update(
                        self._group_numbers[members[0]],
                        [Slice(s.of(flat), s.of(flat.grad), self.state[p], p) for p, s in spans.items()],
                    )

            self._relay.update = update_partition
            self.step_was_skipped = not self._engine.step()
            self._relay.update = lambda flat: None
            self._gather_state()
        if self.step_was_skipped:
            warnings.warn("DeepSpeed skipped a step whose gradients were not finite.", stacklevel=3)

    def _home(self, parameter: torch.Tensor, key: str, dtype: torch.dtype) -> torch.Tensor:
        span = self._zero.ranges[parameter]
        if (span.flat, key, dtype) not in self._columns:
            self._columns[span.flat, key, dtype] = torch.zeros_like(span.flat, dtype=dtype)
        return span.of(self._columns[span.flat, key, dtype])

    def _gather_state(self) -> None:
        """Move state that the optimizer has created into the flat tensors, and free those that nothing uses."""
        columns = {}
        for flat, members in self._members.items():
            for parameter in members:
                state, like = self.state.get(parameter, {}), self._zero.ranges[parameter].of(flat)
                for key, value in state.items():
                    if is_elementwise(key, value, like):
                        home = self._home(parameter, key, value.dtype)
                        state[key] = home if home.data_ptr() == value.data_ptr() else home.copy_(value)
                        columns[flat, key, value.dtype] = self._columns[flat, key, value.dtype]
        self._columns = columns
        self._relay.state.clear()
        for (flat, key, _), column in columns.items():
            self._relay.state[flat][key] = column
        self._zero.state_was_replaced()

    @contextmanager
    def _layout(self) -> Iterator[OptimizerLayout]:
        yield _FlatLayout(self)


def _cut(state: dict[str, Any], shape: tuple[int, ...], span: internals.Range) -> dict[str, Any]:
    """This rank's range of state that the optimizer had before `boost`."""
    like = torch.empty(shape, device="meta")
    return {
        key: value.reshape(-1)[span.start : span.start + span.count] if is_elementwise(key, value, like) else value
        for key, value in state.items()
    }


class _FlatLayout(OptimizerLayout):
    """State of a parameter that DeepSpeed does not train, if it has any, is whole on every rank."""

    def __init__(self, wrapper: DeepSpeedOptimizer) -> None:
        super().__init__(wrapper.optim, wrapper._names())
        self._wrapper, self._real = wrapper, self.parameters
        ranges = wrapper._zero.ranges
        self._spans = {name: ranges[parameter] for name, parameter in self._real.items() if parameter in ranges}
        self.parameters = {
            name: torch.empty(internals.shape_of(p), dtype=wrapper._engine.stored_dtype(p), device="meta")
            for name, p in self._real.items()
        }

    def holds_state(self, name: str) -> bool:
        return name not in self._spans or self._spans[name].count > 0

    def shard_key(self, name: str) -> ShardKey | None:
        span = self._spans.get(name)
        return None if span is None else ((span.start, span.start + span.count),)

    def key(self, name: str) -> torch.Tensor:
        return self._real[name]

    def elementwise_pieces(self, name: str, key: str, value: Any, stored_name: str) -> list[Piece] | None:
        span = self._spans.get(name)
        if span is None:
            return tensor_pieces(stored_name, value) if is_elementwise(key, value, self.parameters[name]) else None
        if not is_elementwise(key, value, span.of(span.flat)):
            return None
        return flat_pieces(stored_name, tuple(self.parameters[name].shape), span.start, value)

    def allocate(self, name: str, key: str, dtype: torch.dtype) -> Any:
        if name in self._spans:
            return self._wrapper._home(self._real[name], key, dtype)
        return torch.empty_like(self.parameters[name], dtype=dtype, device="cpu")

    def device(self, name: str) -> torch.device:
        return self._spans[name].flat.device if name in self._spans else torch.device("cpu")

    def install(self, states: dict[str, dict[Any, Any]]) -> None:
        super().install(states)
        self._wrapper._gather_state()
        self._wrapper._check_passes = None  # a resumed run may begin with an epoch's last, shorter step
