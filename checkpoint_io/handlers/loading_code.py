"""Loading a model through its own `load_state_dict`, where it has code that reading into its tensors would skip.

That code expects whole tensors, of which a rank may have only parts, and a whole model may not fit in memory. So it
gets placeholders: tensors without memory, for the stored values and in place of split parameters. A placeholder that is
only copied to a parameter is never read whole. One that the code computes with is filled at that moment.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from booster.checkpoint_io.core.geometry import Box, Shape
from booster.checkpoint_io.core.torch_internals import (
    is_dtensor,
    loading_functions,
    parameter_tables,
    tensors_in,
    with_versions,
    without_fsdp_load_hooks,
)
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.stored import Fill, ReadMode, StoredTensor, read_jobs
from booster.checkpoint_io.layouts.layout import ModelLayout, canonical_fqn
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.storage.io_workers import run_jobs

_DESCRIPTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in "shape dtype device ndim layout is_meta requires_grad".split()),
    *(getattr(torch.Tensor, name) for name in "size dim numel is_floating_point __len__".split()),
}
"""Operations that need no values. Any other makes a placeholder take up memory, which is never wrong."""
_ALIASES = (torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]


def prefixes_with_code(root: nn.Module, unmatched: Collection[str]) -> tuple[str, ...]:
    """The prefixes of the modules whose loading code must run.

    torch's own code converts old keys and resizes buffers. So it matters only for `unmatched` names within its module.
    """
    prefixes = []
    for name, module in root.named_modules(remove_duplicate=False):
        prefix = canonical_fqn(f"{name}." if name else "")
        before, after = loading_functions(module, is_root=module is root)
        is_torchs = all(getattr(each, "__module__", "").startswith("torch.") for each in (*before, *after))
        if not is_torchs or (before and any(key.startswith(prefix) for key in unmatched)):
            prefixes.append(prefix)
    return tuple(prefixes)


class _Placeholders(TorchFunctionMode):
    def __init__(self, layout: ModelLayout, comm: Communicator) -> None:
        super().__init__()
        self._layout, self._comm = layout, comm
        listed = {name: each for name, each in layout.tensors.items() if isinstance(each, nn.Parameter)}
        self.parameters = listed | layout.unlisted_parameters()
        self.sources = WeakIdKeyDictionary()
        """For each one without values: a `StoredTensor`, or the name of the parameter whose present values it has."""

    def make(self, source: StoredTensor | str, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        tensor.untyped_storage().resize_(0)
        self.sources[tensor] = source
        return tensor

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _ALIASES and args[0] in self.sources:
            return args[0]
        if function is torch.Tensor.copy_ and len(args) > 1 and self._copy_without_memory(*args[:2]):
            return args[0]
        if function not in _DESCRIPTIONS:
            for tensor in tensors_in((args, kwargs)):
                self.fill(tensor)
        return function(*args, **kwargs)

    def _copy_without_memory(self, target: torch.Tensor, value: Any) -> bool:
        if target is value:
            return True
        source = self.sources.get(value) if isinstance(value, torch.Tensor) else None
        if not isinstance(source, StoredTensor) or target.shape != source.shape or value.dtype != source.dtype:
            return False
        if target in self.sources:
            self.sources[target] = source
            return True
        if type(target) not in (torch.Tensor, nn.Parameter) or target.layout != torch.strided or target.is_quantized:
            return False
        self.read([(source, _whole(target))])
        return True

    def fill(self, tensor: torch.Tensor) -> None:
        if tensor not in self.sources:
            return
        source = self.sources.pop(tensor)
        tensor.untyped_storage().resize_(tensor.nbytes)
        if isinstance(source, StoredTensor):
            self.read([(source, _whole(tensor))])
            return
        if self._layout.ownership.first_holders:
            raise CheckpointError(
                f"The model's loading code reads '{source}', which is sharded within one stage of a pipeline. Load the "
                "stage before sharding it."
            )
        # All ranks run the same code, so they all need this parameter now.
        own = [(each.box, each.view.to("cpu", copy=True)) for each in self.pieces(source)]
        parts = self._comm.broadcast({box: values for held in self._comm.gather(own) for box, values in held})
        for box, values in parts.items():
            _whole(tensor).select(box).copy_(values)

    def pieces(self, name: str) -> list[Piece]:
        return self._layout.pieces_of(name, self.parameters[name])

    def read(self, fills: list[Fill]) -> None:
        run_jobs([read_jobs(fills, ReadMode.SHARED)], (piece.view for _, piece in fills), self._comm.on_progress)


def _whole(tensor: torch.Tensor) -> Piece:
    return Piece("", tuple(tensor.shape), (0,) * tensor.ndim, tensor.detach())


@torch.no_grad()
def load_through_module(
    layout: ModelLayout,
    comm: Communicator,
    stored: Mapping[str, Any],
    versions: Mapping[str, Any] | None,
    *,
    keep: Collection[str],
    strict: bool,
) -> Any:
    """Returns what `load_state_dict` does. `keep` names the entries that `stored` may lack."""
    module, placeholders, cpu = layout.module, _Placeholders(layout, comm), torch.device("cpu")
    stand_ins = _make_stand_ins(layout, placeholders)
    keys = {canonical_fqn(key): key for key in layout.entries}
    entries: dict[str, Any] = OrderedDict()
    for name, value in stored.items():
        is_tensor = isinstance(value, StoredTensor)
        entries[keys.get(name, name)] = placeholders.make(value, value.shape, value.dtype, cpu) if is_tensor else value
    for name in keep:
        entries[keys[name]] = stand_ins.get(layout.aliases.get(name, name), layout.entries[keys[name]])
    options = {"strict": strict} if _takes_strict(module.load_state_dict) else {}

    with _standing_in(layout, placeholders.parameters, stand_ins), placeholders:
        result = module.load_state_dict(with_versions(entries, versions), **options)

    entries.clear()
    fills, changed = [], set()
    for name, stand_in in stand_ins.items():
        if isinstance(source := placeholders.sources.pop(stand_in, None), str):
            continue
        changed.add(name)
        for piece in placeholders.pieces(name):
            if source is None:
                piece.view.copy_(stand_in[piece.box.slices(Box.whole(piece.global_shape))])
            else:
                fills.append((source, piece))
    placeholders.read(fills)
    for tensor in list(placeholders.sources):  # The code may have kept one, as in `self.table = state_dict[key]`.
        placeholders.fill(tensor)
    layout.after_load((changed | stored.keys()) & layout.tensors.keys(), None)
    return result


def _takes_strict(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)


def _make_stand_ins(layout: ModelLayout, placeholders: _Placeholders) -> dict[str, torch.Tensor]:
    """A whole parameter for each of the model's, if a plugin has split any or keeps its exact values elsewhere."""
    parameters = placeholders.parameters
    shapes = {name: layout.shape_of(each) for name, each in parameters.items()}
    pieces = {name: placeholders.pieces(name) for name in parameters}

    def is_whole(name: str) -> bool:
        tensor = parameters[name]
        views = [(piece.view.data_ptr(), piece.box.shape) for piece in pieces[name]]
        return not is_dtensor(tensor) and views == [(tensor.data_ptr(), shapes[name])] and tensor.shape == shapes[name]

    if all(map(is_whole, pieces)):
        return {}
    stand_ins: dict[str, torch.Tensor] = {}
    for name, own in pieces.items():
        real = parameters[name]
        empty = placeholders.make(name, shapes[name], own[0].view.dtype if own else real.dtype, real.device)
        stand_ins[name] = nn.Parameter(empty, requires_grad=real.requires_grad)
        placeholders.sources[stand_ins[name]] = placeholders.sources.pop(empty)
    return stand_ins


@contextmanager
def _standing_in(
    layout: ModelLayout, parameters: dict[str, torch.Tensor], stand_ins: dict[str, torch.Tensor]
) -> Iterator[None]:
    by_real = {parameters[name]: stand_in for name, stand_in in stand_ins.items()}
    slots = [
        (table, key, real)
        for table in parameter_tables(layout.module)
        for key, real in table.items()
        if real in by_real
    ]
    shapes = {name: stand_in.shape for name, stand_in in stand_ins.items()}
    try:
        for table, key, real in slots:
            table[key] = by_real[real]
        with without_fsdp_load_hooks(layout.module):
            yield
        replaced = [key for table, key, real in slots if table.get(key) is not by_real[real]]
        replaced += [name for name, stand_in in stand_ins.items() if stand_in.shape != shapes[name]]
    finally:
        for table, key, real in slots:
            table[key] = real
    if replaced:
        raise CheckpointError(
            f"The model's loading code replaces or resizes the parameter '{replaced[0]}', which the plugin has split. "
            "Load this model before boost()."
        )
