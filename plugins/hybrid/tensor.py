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

from booster.checkpoint_io.core.torch_internals import disable_dynamo
from booster.plugins import huggingface, lora
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.sequence_lengths import SequenceLengths
from booster.plugins.hybrid.shard_spec import DimRanges
from booster.plugins.hybrid.styles import Style
from booster.plugins.hybrid.tensor_plan import TensorPlan, split_size
from booster.plugins.torch_internals import is_view, map_tensors, own_parameters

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
    ) -> None:
        """Under sequence parallelism, the `layers` see a part of each sequence, but for their modules in `whole`."""
        self._peers, self._device = peers, device
        self._in_layers = {module for layer in layers for module in layer.modules()}
        self._sequences, self._lengths = True, SequenceLengths(peers)
        self._copied: tuple[torch.Tensor, torch.Tensor] | None = None
        self._strays: list[torch.Tensor] = []
        self._in_adapter = False
        self.joins: dict[nn.Module, Callable[[torch.Tensor, int], torch.Tensor]] = {}
        """In place of gathering a layer's outputs: a function of this rank's part of them, and their whole width."""
        for module, attribute in plan.divided:
            setattr(module, attribute, getattr(module, attribute) // peers.size)
        for number, (module, style) in enumerate(plan.styles.items(), 3):
            if style.kind != "heads":
                self._install(module, style, number)
        for number, (module, biases) in enumerate(plan.experts.items(), 3 + len(plan.styles)):
            module.forward = partial(self._experts, module, biases, number)
        for module in whole:
            module.register_forward_pre_hook(partial(_on_hidden, self._gather_for_split_weights), with_kwargs=True)
        if layers:
            layers[0].register_forward_pre_hook(partial(_on_hidden, self._split_sequence), with_kwargs=True)
            layers[-1].register_forward_hook(self._gather_sequence)

    def _install(self, module: Any, style: Style, number: int) -> None:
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
                module.forward = partial(self._adapted, module)
            return
        for each in {module, base}:
            each.forward = partial(self._column if style.kind == "column" else self._row, each, style, size, number)
        if module is not base and style.kind == "row":
            for factor in lora.output_factors(module):
                factor.forward = partial(_with_part_of_bias, factor, self._peers.size)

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
                self._reseed(0, own=False, pass_seed=seed)
                yield
        finally:
            self._sequences, self._copied = True, None

    @disable_dynamo
    def _reseed(self, place: int, *, own: bool, pass_seed: int | None = None) -> None:
        """Begin the random stream of a place in the model: this rank's own where activations are split.

        The upper half of the generator's seed is a chain that all peers share. Activation checkpointing restores it.
        """
        high = hash((torch.initial_seed() >> 32 if pass_seed is None else pass_seed, place)) & 0x7FFFFFFF
        seed = high << 32 | hash((high, place, own * (self._peers.rank + 1))) & 0xFFFFFFFF
        torch.default_generator.manual_seed(seed)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed(seed)

    @disable_dynamo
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

    def _column(self, module: nn.Module, style: Style, size: int, number: int, x: torch.Tensor) -> torch.Tensor:
        if self._in_adapter:
            return _product(module, x, with_bias=True)
        if x.requires_grad and not style.partial_input and not (self._sequences and module in self._in_layers):
            if self._copied is None or self._copied[0] is not x:  # query, key and value share one all-reduce
                self._copied = x, self._move(x, Replicate(), Replicate(), grad=Partial())
            x = self._copied[1]
        y = self._local(module, number, x, split_input=False)
        if style.partial_output or not style.whole_outside:
            self._reseed(number, own=True)
        if style.partial_output:
            return self._move(y, Shard(y.ndim - 1), Replicate(), size=size, grad=Partial()).clone()
        if not style.whole_outside:
            return y
        self._copied = None
        if module in self.joins:
            return self.joins[module](y, size)
        return self._move(y, Shard(y.ndim - 1), Replicate(), size=size)

    def _row(self, module: nn.Module, style: Style, size: int, number: int, x: torch.Tensor) -> torch.Tensor:
        if self._in_adapter:
            return _product(module, x, with_bias=False)
        self._copied, split = None, self._sequences and module in self._in_layers
        if style.whole_outside:
            x = self._move(x, Replicate(), Shard(x.ndim - 1))
        y = self._local(module, number, x, split_input=True)
        y = self._move(y, Partial(), _SEQUENCE if split else Replicate())
        self._reseed(number, own=split)
        bias = cast(Any, lora.innermost(module)).bias
        return y if bias is None else y + bias.to(y.dtype)

    def _experts(self, module: nn.Module, biases: list[str], number: int, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The tokens and the router's weights are whole, and each rank has a term of their gradients."""

        def enter(x: torch.Tensor) -> torch.Tensor:
            return self._move(x, Replicate(), Replicate(), grad=Partial()) if x.requires_grad else x

        args, kwargs = map_tensors(enter, (args, kwargs))
        table = own_parameters(module)
        whole = {name: table[name] for name in biases}
        self._reseed(number, own=True)
        table.update({name: bias / self._peers.size for name, bias in whole.items()})
        try:
            y = type(module).forward(module, *args, **kwargs)
        finally:
            table.update(whole)
        self._reseed(number, own=False)
        return self._move(y, Partial(), Replicate())

    def _local(self, module: nn.Module, number: int, x: torch.Tensor, *, split_input: bool) -> torch.Tensor:
        """This rank's product. An adapter's dropout is the same on all peers where they have the same input."""
        if module is lora.innermost(module):
            return _product(module, x, with_bias=not split_input)
        self._reseed(-number, own=split_input)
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
        self._reseed(1, own=True)
        self._lengths.current = x.shape[1]
        return self._move(x, Replicate(), _SEQUENCE)

    def _gather_for_split_weights(self, x: torch.Tensor) -> torch.Tensor:
        if not self._sequences:
            return x
        return self._move(x, _SEQUENCE, Replicate(), size=self._lengths.whole(x.shape[1]), grad=Partial())

    def _gather_sequence(self, module: nn.Module, args: object, x: torch.Tensor) -> torch.Tensor:
        if not self._sequences:
            return x
        self._reseed(2, own=False)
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
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, {**kwargs, name: function(kwargs[name])}
