"""Optimizers as tensor sets, keyed by parameter name. docs/format.md lists the forms that a state value takes."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed.tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from booster.checkpoint_io.documents import parsing
from booster.checkpoint_io.draft import Content, Draft, Merging, TensorSet
from booster.checkpoint_io.dtypes import dtype_name, parse_dtype
from booster.checkpoint_io.encoding import decode, encode
from booster.checkpoint_io.errors import CheckpointError, CheckpointMismatchError, listing, mismatched
from booster.checkpoint_io.geometry import Box
from booster.checkpoint_io.layout import OptimizerLayout, is_first_rank
from booster.checkpoint_io.load import Fill, Restore
from booster.checkpoint_io.naming import Target
from booster.checkpoint_io.optimizer_matching import fit
from booster.checkpoint_io.optimizer_plain import IMPLEMENTATION_FLAGS, as_plain, settings_of
from booster.checkpoint_io.pieces import Piece, tensor_pieces
from booster.checkpoint_io.planning import digest
from booster.checkpoint_io.stored import Stored
from booster.checkpoint_io.torch_internals import run_load_hooks


def add_optimizer(draft: Draft, layout: OptimizerLayout, target: Target) -> None:
    layout.before_save()
    optimizer = layout.optimizer
    pieces: list[Piece] = []
    parameters, stepped = {}, dict[str, torch.Tensor]()
    for name, parameter in layout.parameters.items():
        state = layout.state(name) if layout.holds_state(name) else {}
        if not state and not is_first_rank():  # under ZeRO-1, that is most of them
            continue
        stepped |= {f"{name}/{key}": value for key, value in state.items() if isinstance(value, torch.Tensor)}
        parameters[name] = {
            "shape": list(parameter.shape),
            "dtype": dtype_name(parameter.dtype),
            "state": {_key(name, key): _describe(layout, name, key, value, pieces) for key, value in state.items()},
        }
    shared = {key: value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)}
    extra = {}
    if type(optimizer).state_dict is not torch.optim.Optimizer.state_dict:
        extra = {key: value for key, value in optimizer.state_dict().items() if key not in ("state", "param_groups")}
    content = {
        "class": type(optimizer).__name__,
        "groups": [
            {"params": names, "settings": encode(settings_of(group), f"optimizer.param_groups[{number}]")}
            for number, (names, group) in enumerate(zip(layout.groups, optimizer.param_groups, strict=True))
        ],
        "parameters": parameters,
        "shared": encode(shared, "optimizer.state"),
        "extra": encode(extra, "optimizer.state_dict()"),
    }
    if not is_first_rank():
        content = {"members": digest(layout.groups), "parameters": parameters}
    merging = Merging(_gist, _merge, _has_no_shards)
    draft.sets.append(TensorSet(target, pieces, content, merging, as_plain=as_plain, stepped=stepped))


def _key(name: str, key: object) -> str:
    if not isinstance(key, str):
        raise CheckpointError(f"The optimizer's state for '{name}' has the key {key!r}. Only strings can be stored.")
    return key


@lru_cache(maxsize=1024)
def _box_key(box: Box) -> str:
    return ",".join(f"{start}:{start + size}" for start, size in zip(*box, strict=True))


def _describe(layout: OptimizerLayout, name: str, key: str, value: Any, pieces: list[Piece]) -> Content:
    stored_name = f"{name}/{key}"
    own = layout.elementwise_pieces(name, key, value, stored_name)
    if own is not None:
        pieces += own
        return {"elementwise": stored_name}
    if isinstance(value, DTensor):
        pieces += tensor_pieces(stored_name, value)
        return {"global": stored_name, "dims": [getattr(placement, "dim", None) for placement in value.placements]}
    scalar = not isinstance(value, torch.Tensor | list | tuple | dict) or getattr(value, "ndim", None) == 0
    shard = layout.shard(name)
    box = None if shard is None else _box_key(shard)
    base = stored_name if box is None else f"{stored_name}[{box}]"

    def sink(tensor: torch.Tensor, where: str) -> str | None:
        if scalar:
            return None
        pieces.extend(tensor_pieces(base + where.removeprefix(stored_name), tensor))
        return base + where.removeprefix(stored_name)

    data = encode(value, stored_name, sink)
    return {"value": data} if box is None else {"by_shard": {box: data}}


def _gist(content: Content) -> object:
    """Without the shards' boxes, so that ranks whose step counts are equal say the same."""
    return content.get("members"), [
        (name, key, list(spec["by_shard"].values()) if "by_shard" in spec else spec)
        for name, fields in content["parameters"].items()
        for key, spec in fields["state"].items()
    ]


def _has_no_shards(merged: Content) -> bool:
    """Values that differ between shards are listed by box, and that takes every rank's."""
    return not any("by_shard" in spec for fields in merged["parameters"].values() for spec in fields["state"].values())


def _merge(contents: list[Content]) -> Content:
    parameters: dict[str, Content] = {}
    members = digest([group["params"] for group in contents[0]["groups"]])
    for content in contents:
        if content.get("members", members) != members:
            raise CheckpointError("Ranks disagree about the optimizer's parameters. Build it alike on every rank.")
        for name, fields in content["parameters"].items():
            state = parameters.setdefault(name, {**fields, "state": {}})["state"]
            for key, spec in fields["state"].items():
                merged = state.setdefault(key, {"by_shard": {}} if "by_shard" in spec else spec)
                for box, data in spec.get("by_shard", {}).items():
                    merged["by_shard"].setdefault(box, data)
    for fields in parameters.values():
        for key, spec in fields["state"].items():
            if "by_shard" in spec:
                first, *others = spec["by_shard"].values()
                if all(other == first for other in others):
                    fields["state"][key] = {"value": first}
    return {**contents[0], "parameters": parameters}


def restore_optimizer(layout: OptimizerLayout, stored: Stored) -> Restore:
    if "groups" not in stored.content:
        raise CheckpointMismatchError(f"{stored.path} holds no optimizer that Booster or torch saved. Check the path.")
    with parsing(stored.path):
        stored = fit(layout, stored) if stored.content.get("imported") else stored
        optimizer, content = layout.optimizer, stored.content
        order = _match_groups(layout, stored)
        settings = [dict(decode(content["groups"][number]["settings"]) or {}) for number in order]
        _check_class(optimizer, stored, list(filter(None, settings)))
        shared, extra = dict(decode(content["shared"])), dict(decode(content["extra"]))
        builder = _StateBuilder(layout, stored)
        states = {
            name: builder.build(name, group)
            for names, group in zip(layout.groups, optimizer.param_groups, strict=True)
            for name in names
            if layout.holds_state(name)
        }
    if builder.tied_to_layout:
        problem = f"this state depends on how its parameter was sharded: {listing(builder.tied_to_layout)}"
        raise mismatched(stored.path, "optimizer", [problem], "Resume with the plugin and world size that saved it.")

    def apply() -> None:
        if extra:
            optimizer.load_state_dict({**optimizer.state_dict(), **extra})
        for group, saved in zip(optimizer.param_groups, settings, strict=True):
            _update_settings(group, saved)
        layout.install(states)
        optimizer.state.update(shared)
        run_load_hooks(optimizer)

    return Restore(stored.identity, builder.fills, apply, stored.elements)


def _match_groups(layout: OptimizerLayout, stored: Stored) -> list[int]:
    """For each of the optimizer's groups, the saved group that has the same parameters."""
    saved, parameters = stored.content["groups"], stored.content["parameters"]
    problems = []
    if absent := [name for name in layout.parameters if name not in parameters]:
        problems.append(f"missing from the checkpoint: {listing(absent)}")
    if unused := [name for name in parameters if name not in layout.parameters]:
        problems.append(f"not in the optimizer: {listing(unused)}")
    if misshapen := [
        f"'{name}' is {parameters[name]['shape']} in the checkpoint and {list(parameter.shape)} here"
        for name, parameter in layout.parameters.items()
        if name in parameters and parameters[name]["shape"] != list(parameter.shape)
    ]:
        problems.append(f"wrong shape: {listing(misshapen)}")
    free = {number: set(group["params"]) for number, group in enumerate(saved)}
    order = []
    for names in map(set, layout.groups):
        match = next((number for number, members in free.items() if members == names), None)
        if match is not None:
            order.append(match)
            del free[match]
    if not problems and (free or len(order) != len(layout.groups)):
        sizes = [len(group["params"]) for group in saved], [len(names) for names in layout.groups]
        problems.append(
            f"the parameters are grouped differently: group sizes {sizes[0]} were saved, {sizes[1]} are here"
        )
    if problems:
        raise mismatched(stored.path, "optimizer", problems, "Build the optimizer as it was when saved.")
    if order != sorted(order):
        warnings.warn(
            f"The groups of {stored.path} are in another order here. Each gets its own settings, but a saved scheduler "
            "knows groups only by position.",
            stacklevel=2,
        )
    return order


def _check_class(optimizer: torch.optim.Optimizer, stored: Stored, settings: list[dict[str, Any]]) -> None:
    ours, theirs = type(optimizer).__name__, stored.content["class"]
    if ours == theirs:
        return
    # Torch adds options over time and fills them in for old files; those that select an algorithm are never flags.
    needed = {key for key, value in optimizer.defaults.items() if not isinstance(value, bool | None)}
    if lacking := sorted({key for saved in settings for key in needed - saved.keys()}):
        problem = f"it was saved by {theirs or 'another optimizer'}, which has no {listing(lacking)}, as {ours} needs"
        raise mismatched(stored.path, "optimizer", [problem], "Use the class that saved it, or load only the model.")
    if theirs is not None:
        warnings.warn(f"{stored.path} was saved by {theirs}; its state and settings now go into {ours}.", stacklevel=2)


def _update_settings(group: dict[str, Any], saved: dict[str, Any]) -> None:
    for key, value in saved.items():
        present = group.get(key)
        if key in IMPLEMENTATION_FLAGS:
            continue
        if isinstance(present, torch.Tensor) and present.numel() == 1:
            present.fill_(float(value))  # a captured graph holds on to this very tensor
        elif isinstance(present, float) and isinstance(value, torch.Tensor):
            group[key] = float(value)
        else:
            group[key] = value


def _is_torchs(optimizer: torch.optim.Optimizer) -> bool:
    counts_in_ints = isinstance(optimizer, torch.optim.SparseAdam)
    return type(optimizer).step.__module__.startswith("torch.optim.") and not counts_in_ints


class _StateBuilder:
    """Allocates state as the index describes it, and notes what must be read into it."""

    def __init__(self, layout: OptimizerLayout, stored: Stored) -> None:
        self._layout, self._stored = layout, stored
        self.fills: list[Fill] = []
        self.tied_to_layout: list[str] = []

    def build(self, name: str, group: dict[str, Any]) -> dict[str, Any]:
        fields = self._stored.content["parameters"][name]
        parameter = self._layout.parameters[name]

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
                if key == "step" and isinstance(value, int | float) and _is_torchs(self._layout.optimizer):
                    value = torch.tensor(float(value), device="cpu")  # other libraries, and older torch, count in ints
                # As in torch: the step count stays on the host unless the kernel reads it.
                on_device = key != "step" or group.get("fused") or group.get("capturable")
                movable = on_device and isinstance(value, torch.Tensor)
                state[key] = value.to(self._layout.device(name)) if movable else value
        return state

    def _elementwise(
        self, name: str, key: str, stored_name: str, dtype_for: Callable[[torch.dtype], torch.dtype]
    ) -> Any:
        tensor = self._stored.tensors[stored_name]
        if tensor.shape != self._layout.parameters[name].shape:
            raise ValueError(f"'{stored_name}' does not have its parameter's shape")
        value = self._layout.allocate(name, key, dtype_for(tensor.dtype))
        self.fills += [
            (tensor, piece) for piece in self._layout.elementwise_pieces(name, key, value, stored_name) or ()
        ]
        return value

    def _global(self, name: str, spec: Content) -> torch.Tensor:
        tensor, parameter = self._stored.tensors[spec["global"]], self._layout.parameters[name]
        if isinstance(parameter, DTensor):
            dims = (
                spec["dims"] if len(spec["dims"]) == parameter.device_mesh.ndim else [None] * parameter.device_mesh.ndim
            )
            placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
            value: torch.Tensor = dtensor.empty(
                tensor.shape, dtype=tensor.dtype, device_mesh=parameter.device_mesh, placements=placements
            )
        else:
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._layout.device(name))
        self.fills += [(tensor, piece) for piece in tensor_pieces(spec["global"], value)]
        return value

    def _other(self, name: str, key: str, spec: Content) -> Any:
        whole = Box.whole(tuple(self._layout.parameters[name].shape))
        shard = self._layout.shard(name) or whole
        if "by_shard" in spec and _box_key(shard) not in spec["by_shard"]:
            if shard.numel:
                self.tied_to_layout.append(f"{name}/{key}")
            return None
        data = spec["by_shard"][_box_key(shard)] if "by_shard" in spec else spec["value"]

        def source(stored_name: str) -> torch.Tensor:
            tensor = self._stored.tensors[stored_name]
            if "value" in spec and shard != whole and tensor.shape:
                self.tied_to_layout.append(f"{name}/{key}")
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._layout.device(name))
            self.fills += [(tensor, piece) for piece in tensor_pieces(stored_name, value)]
            return value

        return decode(data, source)
