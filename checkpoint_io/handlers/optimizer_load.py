"""Loading a saved optimizer: matching its groups to the live ones, and rebuilding its state."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from booster.checkpoint_io.core.dtypes import parse_dtype
from booster.checkpoint_io.core.geometry import Box, Shape
from booster.checkpoint_io.core.torch_internals import is_dtensor, run_load_hooks
from booster.checkpoint_io.errors import CheckpointMismatchError, join_truncated, mismatched
from booster.checkpoint_io.formats.checksummed_json import Content, compact_json, parsing
from booster.checkpoint_io.formats.json_codec import decode
from booster.checkpoint_io.formats.optimizer_state_dict import IMPLEMENTATION_FLAGS, format_shard_key
from booster.checkpoint_io.formats.stored import Fill, StoredTensorSet
from booster.checkpoint_io.handlers.load_options import LoadOptions, common_fills, zero_outside
from booster.checkpoint_io.handlers.optimizer_import import match_imported_state
from booster.checkpoint_io.handlers.optimizer_match import match_groups, under_present_names, with_key_mapping
from booster.checkpoint_io.layouts.layout import OptimizerLayout, box_key
from booster.checkpoint_io.layouts.pieces import Piece, tensor_pieces
from booster.checkpoint_io.load.pipeline import LoadRequest


def prepare_optimizer_load(
    layout: OptimizerLayout, stored: StoredTensorSet, options: LoadOptions, *, strict: bool = True
) -> LoadRequest:
    if "groups" not in stored.content:
        raise CheckpointMismatchError(f"{stored.path} holds no optimizer that Booster or torch saved. Check the path.")
    with parsing(stored.path):
        stored = with_key_mapping(stored, options)
        stored = match_imported_state(layout, stored) if stored.content.get("imported") else stored
        stored = under_present_names(layout, stored)
        optimizer, content = layout.optimizer, stored.content
        settings = [
            dict(decode(group.get("settings")) or {}) for group in match_groups(layout, stored, options, strict)
        ]
        _check_class(optimizer, stored, list(filter(None, settings)))
        shared, extra = dict(decode(content["shared"])), dict(decode(content["extra"]))
        wrapper_state = decode(content.get("wrapper"))
        builder = _StateBuilder(layout, stored, options)
        states = {
            name: builder.build(name, group)
            for names, group in zip(layout.groups, layout.param_groups, strict=True)
            for name in names
            if layout.holds_state(name) and name in content["parameters"]
        }
    if builder.not_reshardable:
        problem = f"this state depends on how its parameter was sharded: {join_truncated(builder.not_reshardable)}"
        raise mismatched(stored.path, "optimizer", [problem], "Resume with the plugin and world size that saved it.")

    if builder.reset:
        warnings.warn(
            f"These have other shapes in {stored.path}, and their optimizer state starts anew: "
            f"{join_truncated(builder.reset)}.",
            stacklevel=1,
        )
    if options.keep_lr:
        settings = [{key: each for key, each in saved.items() if key.split("_")[-1] != "lr"} for saved in settings]

    def apply() -> None:
        for shape, pieces in builder.grown:
            zero_outside(shape, pieces)
        if extra:
            optimizer.load_state_dict({**optimizer.state_dict(), **extra})
        for group, saved in zip(layout.param_groups, settings, strict=True):
            update_settings(group, saved)
        layout.install(states)
        optimizer.state.update(shared)
        if layout.wrapper_state is not None and wrapper_state is not None:
            layout.wrapper_state.write(wrapper_state)
        run_load_hooks(optimizer)

    return LoadRequest(stored.identity, builder.fills, apply, stored.nbytes, new_fills=builder.new_fills)


def _check_class(optimizer: torch.optim.Optimizer, stored: StoredTensorSet, settings: list[dict[str, Any]]) -> None:
    ours, theirs = type(optimizer).__name__, stored.content["class"]
    if ours == theirs:
        return
    # Only numeric settings must be present. torch adds boolean options over time, and fills them in for old files.
    needed = {key for key, value in optimizer.defaults.items() if not isinstance(value, bool | None)}
    if lacking := sorted({key for saved in settings for key in needed - saved.keys()}):
        problem = (
            f"it was saved by {theirs or 'another optimizer'}, which has no {join_truncated(lacking)}, as {ours} needs"
        )
        raise mismatched(stored.path, "optimizer", [problem], "Use the class that saved it, or load only the model.")
    if theirs is not None:
        warnings.warn(f"{stored.path} was saved by {theirs}; its state and settings now go into {ours}.", stacklevel=2)


def update_settings(group: dict[str, Any], saved: dict[str, Any]) -> None:
    for key, value in saved.items():
        present = group.get(key)
        if key in IMPLEMENTATION_FLAGS:
            continue
        if isinstance(present, torch.Tensor) and present.numel() == 1:
            present.fill_(float(value))  # A captured graph refers to this tensor, so it is updated in place.
        elif isinstance(present, float) and isinstance(value, torch.Tensor):
            group[key] = float(value)
        else:
            group[key] = value


def _keeps_step_in_a_tensor(optimizer: torch.optim.Optimizer) -> bool:
    counts_in_ints = isinstance(optimizer, torch.optim.SparseAdam)
    return type(optimizer).step.__module__.startswith("torch.optim.") and not counts_in_ints


def _is_number(spec: Content) -> bool:
    """Whether a state value, such as a step count, is embedded in the index, and so has no shape to change."""
    return "value" in spec and '"$stored"' not in compact_json(spec)


class _StateBuilder:
    """Allocates state as the index describes it, and notes what must be read into it."""

    def __init__(self, layout: OptimizerLayout, stored: StoredTensorSet, options: LoadOptions) -> None:
        self._layout, self._stored, self._options = layout, stored, options
        self.grown: list[tuple[Shape, list[Piece]]] = []
        """State that is filled only in part, with its saved shape."""
        self.reset: list[str] = []
        """The parameters whose saved state does not fit their new shape."""
        self.fills: list[Fill] = []
        self.new_fills: list[Fill] = []
        """Those of state that the optimizer does not have yet."""
        self.not_reshardable: list[str] = []

    def build(self, name: str, group: dict[str, Any]) -> dict[str, Any]:
        fields = self._stored.content["parameters"][name]
        parameter = self._layout.parameters[name]

        if fields["shape"] != list(parameter.shape) and fields["state"]:
            is_elementwise = all("elementwise" in spec or _is_number(spec) for spec in fields["state"].values())
            if not (is_elementwise and self._options.fills_partly(fields["shape"], parameter.shape)):
                self.reset.append(name)
                return {}

        def dtype_for(saved: torch.dtype) -> torch.dtype:
            """State keeps its type, unless it had the parameter's and the parameter's has changed."""
            return parameter.dtype if saved == parse_dtype(fields["dtype"]) else saved

        state = {}
        for key, spec in fields["state"].items():
            if "elementwise" in spec:
                state[key] = self._elementwise(name, key, spec["elementwise"], dtype_for)
            elif "global" in spec:
                state[key] = self._global(name, spec)
            else:
                value = self._other(name, key, spec)
                if key == "step" and isinstance(value, int | float) and _keeps_step_in_a_tensor(self._layout.optimizer):
                    value = torch.tensor(float(value), device="cpu")  # Other libraries, and older torch, store an int.
                # As in torch: the step count stays on the host unless the kernel reads it.
                on_device = key != "step" or group.get("fused") or group.get("capturable")
                movable = on_device and isinstance(value, torch.Tensor)
                state[key] = value.to(self._layout.device(name)) if movable else value
        return state

    def _elementwise(
        self, name: str, key: str, stored_name: str, dtype_for: Callable[[torch.dtype], torch.dtype]
    ) -> Any:
        tensor = self._stored.tensors[stored_name]
        if list(tensor.shape) != self._stored.content["parameters"][name]["shape"]:
            raise ValueError(f"'{stored_name}' does not have its parameter's shape")
        fills = self.fills if key in self._layout.state(name) else self.new_fills
        value = self._layout.allocate(name, key, dtype_for(tensor.dtype))
        pieces = self._layout.elementwise_pieces(name, key, value, stored_name) or []
        if tensor.shape == self._layout.parameters[name].shape:
            fills += [(tensor, piece) for piece in pieces]
        else:
            fills += common_fills(tensor, pieces)
            self.grown.append((tensor.shape, pieces))
        return value

    def _global(self, name: str, spec: Content) -> torch.Tensor:
        tensor, parameter = self._stored.tensors[spec["global"]], self._layout.parameters[name]
        if is_dtensor(parameter):
            import torch.distributed.tensor as dtensor

            dims = (
                spec["dims"] if len(spec["dims"]) == parameter.device_mesh.ndim else [None] * parameter.device_mesh.ndim
            )
            placements = [dtensor.Replicate() if dim is None else dtensor.Shard(dim) for dim in dims]
            value: torch.Tensor = dtensor.empty(
                tensor.shape, dtype=tensor.dtype, device_mesh=parameter.device_mesh, placements=placements
            )
        else:
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._layout.device(name))
        self.new_fills += [(tensor, piece) for piece in tensor_pieces(spec["global"], value)]
        return value

    def _other(self, name: str, key: str, spec: Content) -> Any:
        whole = box_key(Box.whole(tuple(self._layout.parameters[name].shape)))
        shard = self._layout.shard_key(name) or whole
        if "by_shard" in spec and format_shard_key(shard) not in spec["by_shard"]:
            if all(start < stop for start, stop in shard):
                self.not_reshardable.append(f"{name}/{key}")
            return None
        data = spec["by_shard"][format_shard_key(shard)] if "by_shard" in spec else spec["value"]

        def source(stored_name: str) -> torch.Tensor:
            tensor = self._stored.tensors[stored_name]
            if "value" in spec and shard != whole and tensor.shape:
                self.not_reshardable.append(f"{name}/{key}")
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._layout.device(name))
            self.new_fills += [(tensor, piece) for piece in tensor_pieces(stored_name, value)]
            return value

        return decode(data, source)
