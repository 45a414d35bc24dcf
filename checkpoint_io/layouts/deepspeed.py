"""Layouts of a DeepSpeed engine that the user has built. The plugin 'deepspeed' has its own."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.core.geometry import Shape
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.layouts import deepspeed_internals as internals
from booster.checkpoint_io.layouts.layout import ModelLayout, OptimizerLayout, ShardKey
from booster.checkpoint_io.layouts.pieces import Piece, flat_pieces


def refuse_computed_entries(layout: ModelLayout) -> None:
    """Under stage 3, a `state_dict` hook that computes with a parameter gets an empty tensor."""
    live = set(map(id, (*layout.module.parameters(), *layout.module.buffers())))
    computed = [name for name, tensor in layout.tensors.items() if id(tensor) not in live]
    unlisted = layout.unlisted_parameters().values() if computed else ()
    if any(map(internals.is_partitioned, unlisted)):
        raise CheckpointError(
            f"The model's state_dict() computes '{computed[0]}', and under DeepSpeed's stage 3 parameters are empty "
            "between uses. Let it hand out the parameters themselves, or use stage 2 or FSDP."
        )
    if any(each.dtype != layout.float_dtype for each in unlisted if each.requires_grad and layout.float_dtype):
        warnings.warn(
            f"The model's state_dict() computes '{computed[0]}' from DeepSpeed's half-precision copies, so the "
            "checkpoint lacks the precision of its master weights. Let it hand out the parameters themselves.",
            stacklevel=1,
        )


class DeepSpeedModelLayout(ModelLayout):
    """Trained weights are their fp32 masters. `optimizer` is None if there are none."""

    def __init__(self, module: nn.Module, optimizer: Any) -> None:
        super().__init__(module)
        self._optimizer = optimizer
        self._masters = {} if optimizer is None else internals.master_ranges(optimizer)
        self.float_dtype = next((span.flat.dtype for span in self._masters.values()), None)

    def shape_of(self, tensor: torch.Tensor) -> Shape:
        return internals.shape_of(tensor)

    def before_save(self) -> None:
        refuse_computed_entries(self)

    def pieces_of(self, name: str, tensor: torch.Tensor) -> list[Piece]:
        if (span := self._masters.get(tensor)) is not None:
            return flat_pieces(name, internals.shape_of(tensor), span.start, span.of(span.flat))
        if internals.is_partitioned(tensor):
            return flat_pieces(name, internals.shape_of(tensor), *internals.stage3_values(tensor))
        return super().pieces_of(name, tensor)

    def after_load(self, names: set[str], extra: dict[str, Any] | None) -> None:
        with internals.changing_partitions(self.module, self._optimizer):
            for parameter, span in self._masters.items():
                if internals.is_partitioned(parameter):
                    working = internals.stage3_values(parameter)[1]
                else:
                    working = parameter.detach().view(-1)[span.start : span.start + span.count]
                working.copy_(span.of(span.flat))
        if extra:
            for prefix, child in self.module.named_modules():
                if (name := f"{prefix}._extra_state".removeprefix(".")) in extra:
                    child.set_extra_state(extra[name])


class FlatOptimizerLayout(OptimizerLayout):
    """The inner optimizer trains flat partitions. A parameter's state is its range of its partition's."""

    omits_frozen = True

    def __init__(self, wrapper: Any, names: Mapping[torch.Tensor, str]) -> None:
        groups = internals.master_groups(wrapper)
        self._wrapper, self.optimizer = wrapper, wrapper.optimizer
        self.groups = [[names[parameter] for parameter in group] for group in groups]
        self._real = {names[parameter]: parameter for group in groups for parameter in group}
        self._spans = {names[parameter]: span for group in groups for parameter, span in group.items()}
        self.parameters = {
            name: torch.empty(internals.shape_of(self._real[name]), dtype=span.flat.dtype, device="meta")
            for name, span in self._spans.items()
        }
        self._columns: dict[tuple[torch.Tensor, str], torch.Tensor] = {}
        """For a load: a partition's state under one key, with a value for each of its elements."""

    def key(self, name: str) -> torch.Tensor:
        return self._real[name]

    def holds_state(self, name: str) -> bool:
        return self._spans[name].count > 0

    def shard_key(self, name: str) -> ShardKey | None:
        span = self._spans[name]
        return ((span.start, span.start + span.count),)

    def device(self, name: str) -> torch.device:
        return self._spans[name].flat.device

    def state(self, name: str) -> Mapping[Any, Any]:
        span, state = self._spans[name], {}
        for key, value in self.optimizer.state.get(span.flat, {}).items():
            if key == "step" or not isinstance(value, torch.Tensor) or not value.ndim:
                state[key] = value
            elif value.shape == span.flat.shape:
                state[key] = span.of(value)
            else:
                raise CheckpointError(
                    f"{type(self.optimizer).__name__} keeps '{key}' for a whole partition of DeepSpeed's, so it cannot "
                    "be divided among the parameters. Use the engine's own save_checkpoint(), or another optimizer."
                )
        return state

    def elementwise_pieces(self, name: str, key: str, value: Any, stored_name: str) -> list[Piece] | None:
        if key == "step" or not isinstance(value, torch.Tensor) or not value.ndim:
            return None
        return flat_pieces(stored_name, tuple(self.parameters[name].shape), self._spans[name].start, value)

    def allocate(self, name: str, key: str, dtype: torch.dtype) -> Any:
        span = self._spans[name]
        if (span.flat, key) not in self._columns:
            present = self.optimizer.state.get(span.flat, {}).get(key)
            fits = isinstance(present, torch.Tensor) and present.shape == span.flat.shape
            self._columns[span.flat, key] = present if fits else torch.zeros_like(span.flat, requires_grad=False)
        return span.of(self._columns[span.flat, key])

    def install(self, states: dict[str, dict[Any, Any]]) -> None:
        by_partition: dict[torch.Tensor, dict[str, dict[Any, Any]]] = {}
        for name, span in self._spans.items():
            self.optimizer.state.pop(span.flat, None)
            if span.count:
                by_partition.setdefault(span.flat, {})[name] = states.get(name, {})
        for flat, members in by_partition.items():
            if any(members.values()):
                self.optimizer.state[flat] = self._join(flat, members)
        internals.state_was_replaced(self._wrapper)

    def _join(self, flat: torch.Tensor, members: dict[str, dict[Any, Any]]) -> dict[Any, Any]:
        """A partition's state from those of its parameters. It has one step count for all of them."""
        steps = {name: float(state.get("step", 0)) for name, state in members.items()}
        behind, ahead = min(steps, key=steps.__getitem__), max(steps, key=steps.__getitem__)
        if steps[behind] != steps[ahead]:
            warnings.warn(
                f"'{behind}' has taken {steps[behind]:g} steps and '{ahead}' {steps[ahead]:g}. DeepSpeed keeps one "
                "count for both, and goes on from the higher.",
                stacklevel=1,
            )
        joined = {key: value for state in members.values() for key, value in state.items()} | members[ahead]
        for key in joined:
            if (column := self._columns.get((flat, key))) is not None:
                joined[key] = column
                for name in (name for name, state in members.items() if key not in state):
                    self._spans[name].of(column).zero_()
        if "step" in joined and type(self.optimizer).__module__.startswith("deepspeed."):
            joined["step"] = int(joined["step"])  # Its kernels take a plain number.
        return joined
