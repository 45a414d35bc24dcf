"""Tensor and sequence parallelism at run time. DTensor moves the activations; parameters are plain local shards.

torch's own styles make the parameters DTensors. Those cannot describe a fused QKV shard or take GPT-2's Conv1D, they
untie embeddings, and optimizers' foreach kernels refuse them beside the parameters that are not split.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from booster.plugins import huggingface, lora
from booster.plugins.block_wrappers import replace_forward
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.random_streams import begin_stream
from booster.plugins.hybrid.sequence_lengths import SequenceLengths
from booster.plugins.hybrid.shard_spec import DimRanges
from booster.plugins.hybrid.styles import Style
from booster.plugins.hybrid.tensor_plan import TensorPlan, split_size
from booster.plugins.torch_internals import add_forward_pre_hook, is_view, map_tensors, new_hook_key, own_parameters

_SEQUENCE = Shard(1)


class TensorParallel:
    """Build it while the parameters are still whole."""

    def __init__(
        self,
        plan: TensorPlan,
        peers: ParallelGroup,
        device: torch.device,
        layers: list[nn.Module],
        whole: list[nn.Module],
        *,
        reseeds_in_layers: bool = True,
    ) -> None:
        """Under sequence parallelism, the `layers` see a part of each sequence, but for their modules in `whole`.

        Seeding a generator breaks a compiled graph. Without `reseeds_in_layers`, all peers draw the same numbers there.
        """
        self._peers, self._device, self._reseeds_in_layers = peers, device, reseeds_in_layers
        self._layers = set(layers)
        self._shortfall: int | None = None
        """For a compiled layer: how much shorter the sequences are than if each rank had as many tokens as this one."""
        self._in_layers = {module for layer in layers for module in layer.modules()}
        self._sequences, self._lengths = True, SequenceLengths(peers)
        self._copied: tuple[torch.Tensor, torch.Tensor] | None = None
        self._strays: list[torch.Tensor] = []
        self._in_adapter = False
        for module, attribute in plan.divided:
            setattr(module, attribute, getattr(module, attribute) // peers.size)
        for module, style in plan.styles.items():
            if style.kind != "heads":
                self._install(module, style)
        for module, biases in plan.experts.items():
            replace_forward(module, self._experts, biases)
        key = new_hook_key()
        for module in whole:
            add_forward_pre_hook(module, key, partial(_on_hidden, self._gather_for_split_weights))
        if layers:
            layers[0].register_forward_pre_hook(partial(_on_hidden, self._split_sequence), with_kwargs=True)
            layers[-1].register_forward_hook(self._gather_sequence)

    def _install(self, module: Any, style: Style) -> None:
        """An adapter runs on this rank's shards. The layer within it also works alone, for when it is unloaded."""
        size, base = split_size(module, style), cast(Any, lora.innermost(module))
        if style.kind == "embedding":
            ((start, count),) = DimRanges.chunk(0, size, self._peers).ranges
            if base.padding_idx is not None:
                base.padding_idx = base.padding_idx - start if start <= base.padding_idx < start + count else None
            for each in {module, base}:
                each.register_forward_pre_hook(partial(self._own_ids, start, count, size))
                each.register_forward_hook(self._all_rows, prepend=True)
            if module is not base:
                replace_forward(module, self._adapted)
            return
        forward = self._column if style.kind == "column" else self._row
        for each in {module, base}:
            replace_forward(each, forward, style, size, module in self._in_layers)
        if module is not base and style.kind == "row":
            for factor in lora.output_factors(module):
                replace_forward(factor, _with_part_of_bias, self._peers.size)

    def shared_seed(self) -> int:
        """Peers must drop out the same elements of what they all compute, however the script has seeded them."""
        seed: int = self._peers.share(int(torch.randint(1 << 31, (), device="cpu")), 0)
        return seed

    @contextmanager
    def one_pass(self, seed: int | None, *, split_sequences: bool) -> Iterator[None]:
        seed = self.shared_seed() if seed is None else seed
        devices = [] if self._device.type == "cpu" else [self._device]
        self._sequences = split_sequences
        try:
            with torch.random.fork_rng(devices, device_type=self._device.type), self._lengths.one_pass():
                begin_stream(self._device, None, seed)
                yield
        finally:
            self._sequences, self._copied = True, None

    @contextmanager
    def whole_sequences(self) -> Iterator[None]:
        """Turn sequence parallelism off for a while."""
        before, self._sequences = self._sequences, False
        try:
            yield
        finally:
            self._sequences = before

    def leave_split(self, module: nn.Module, join: Callable[[torch.Tensor, int], torch.Tensor]) -> None:
        """In place of gathering a layer's outputs, call `join` on this rank's part of them and their whole width."""
        vars(module)["_booster_join"] = join

    def before_compiled_block(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Find the whole length of the sequences now, since that cannot be traced.

        The compiled code depends on the number's value, so it gets one that is the same for many lengths.
        """
        self._shortfall = None
        if self._sequences and block in self._layers:
            hidden = args[0] if args else kwargs[_hidden_name(kwargs)]
            self._shortfall = hidden.shape[1] * self._peers.size - self._lengths.whole(hidden.shape[1])

    def _reseed(self, *, own: bool) -> None:
        """Begin a new random stream within a layer: this rank's own where activations are split."""
        if self._reseeds_in_layers:
            self._begin_stream(own=own)

    def _begin_stream(self, *, own: bool) -> None:
        begin_stream(self._device, self._peers.rank if own else None)

    def _move(
        self, x: torch.Tensor, source: Placement, target: Placement, *, size: int = 0, grad: Placement | None = None
    ) -> torch.Tensor:
        """`size` is the whole length of the dimension that `source` shards, and `grad` how the gradient will come."""
        shape = torch.Size(size if isinstance(source, Shard) and d == source.dim else n for d, n in enumerate(x.shape))
        stride = torch.empty(shape, device="meta").stride()
        whole = DTensor.from_local(x.contiguous(), self._peers.mesh, [source], shape=shape, stride=stride)
        moved = whole.redistribute(placements=[target]).to_local(grad_placements=[grad or target])
        # The model may change it in place, which autograd forbids for a view that a custom function returns.
        return moved.clone() if grad is None and is_view(moved) else moved

    def _column(self, module: nn.Module, style: Style, size: int, in_layers: bool, x: torch.Tensor) -> torch.Tensor:
        if self._in_adapter:
            return _product(module, x, with_bias=True)
        if x.requires_grad and not style.partial_input and not (self._sequences and in_layers):
            if self._copied is None or self._copied[0] is not x:  # query, key and value share one all-reduce
                self._copied = x, self._move(x, Replicate(), Replicate(), grad=Partial())
            x = self._copied[1]
        y = self._local(module, x, split_input=False)
        if style.partial_output or not style.whole_outside:
            self._reseed(own=True)
        if style.partial_output:
            return self._move(y, Shard(y.ndim - 1), Replicate(), size=size, grad=Partial()).clone()
        if not style.whole_outside:
            return y
        self._copied = None
        if (join := getattr(module, "_booster_join", None)) is not None:
            return cast(torch.Tensor, join(y, size))
        return self._move(y, Shard(y.ndim - 1), Replicate(), size=size)

    def _row(self, module: nn.Module, style: Style, size: int, in_layers: bool, x: torch.Tensor) -> torch.Tensor:
        if self._in_adapter:
            return _product(module, x, with_bias=False)
        self._copied, split = None, self._sequences and in_layers
        if style.whole_outside:
            x = self._move(x, Replicate(), Shard(x.ndim - 1))
        y = self._local(module, x, split_input=True)
        y = self._move(y, Partial(), _SEQUENCE if split else Replicate())
        self._reseed(own=split)
        bias = cast(Any, lora.innermost(module)).bias
        return y if bias is None else y + bias.to(y.dtype)

    def _experts(self, module: nn.Module, biases: list[str], *args: Any, **kwargs: Any) -> torch.Tensor:
        """The tokens and the router's weights are whole, and each rank has a term of their gradients."""

        def enter(x: torch.Tensor) -> torch.Tensor:
            return self._move(x, Replicate(), Replicate(), grad=Partial()) if x.requires_grad else x

        args, kwargs = map_tensors(enter, (args, kwargs))
        table = own_parameters(module)
        whole = {name: table[name] for name in biases}
        self._reseed(own=True)
        table.update({name: bias / self._peers.size for name, bias in whole.items()})
        try:
            y = type(module).forward(module, *args, **kwargs)
        finally:
            table.update(whole)
        self._reseed(own=False)
        return self._move(y, Partial(), Replicate())

    def _local(self, module: nn.Module, x: torch.Tensor, *, split_input: bool) -> torch.Tensor:
        """This rank's product. An adapter's dropout is the same on all peers where they have the same input."""
        if module is lora.innermost(module):
            return _product(module, x, with_bias=not split_input)
        self._reseed(own=split_input)
        return self._adapted(module, x)

    def _adapted(self, module: nn.Module, x: torch.Tensor) -> torch.Tensor:
        self._in_adapter = True
        try:
            y: torch.Tensor = type(module).forward(module, x)
        finally:
            self._in_adapter = False
        return y

    def _own_ids(self, start: int, count: int, size: int, module: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
        """An id beyond the vocabulary stays beyond it, so that it fails on every rank."""
        if self._in_adapter:
            return args[0]
        ids = args[0] - start
        self._strays.append((ids < 0) | (ids >= count))
        return ids.masked_fill(self._strays[-1] & (args[0] >= 0) & (args[0] < size), 0)

    def _all_rows(self, module: nn.Module, args: object, rows: torch.Tensor) -> torch.Tensor:
        if self._in_adapter:
            return rows
        return self._move(rows.masked_fill(self._strays.pop().unsqueeze(-1), 0), Partial(), Replicate())

    def _split_sequence(self, x: torch.Tensor) -> torch.Tensor:
        if not self._sequences:
            return x
        self._begin_stream(own=True)
        self._lengths.current = x.shape[1]
        return self._move(x, Replicate(), _SEQUENCE)

    def _gather_for_split_weights(self, x: torch.Tensor) -> torch.Tensor:
        if not self._sequences:
            return x
        if torch.compiler.is_compiling() and self._shortfall is not None:
            length = x.shape[1] * self._peers.size - self._shortfall
        else:
            length = self._lengths.whole(x.shape[1])
        return self._move(x, _SEQUENCE, Replicate(), size=length, grad=Partial())

    def _gather_sequence(self, module: nn.Module, args: object, x: torch.Tensor) -> torch.Tensor:
        if not self._sequences:
            return x
        self._begin_stream(own=False)
        return self._move(x, _SEQUENCE, Replicate(), size=self._lengths.whole(x.shape[1]))


def _product(module: Any, x: torch.Tensor, *, with_bias: bool) -> torch.Tensor:
    weight = module.weight.t() if huggingface.is_transposed_linear(module) else module.weight
    return F.linear(x, weight, module.bias if with_bias else None)


def _with_part_of_bias(module: Any, ranks: int, x: torch.Tensor) -> torch.Tensor:
    """For an output that the peers go on to sum."""
    return F.linear(x, module.weight, None if module.bias is None else module.bias / ranks)


def _on_hidden(function: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A pre-hook on a module's first argument, however that is passed."""
    if args:
        return (function(args[0]), *args[1:]), kwargs
    name = _hidden_name(kwargs)
    return args, {**kwargs, name: function(kwargs[name])}


def _hidden_name(kwargs: dict[str, Any]) -> str:
    return "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
