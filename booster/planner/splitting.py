"""One rank's part of a split model. Booster's own plans cut the weights, and changes of shape stand for collectives."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from booster.planner.collectives import exchange, resize
from booster.planner.layout import Split
from booster.plugins import huggingface, lora
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.context import ContextParallel
from booster.plugins.hybrid.context.attention import attention_modules
from booster.plugins.hybrid.experts import ExpertPlan
from booster.plugins.hybrid.head import output_layer, split_output_layer
from booster.plugins.hybrid.policy import Policy
from booster.plugins.hybrid.shard_spec import ShardSpecs
from booster.plugins.hybrid.stages import layer_list
from booster.plugins.hybrid.styles import Style
from booster.plugins.hybrid.tensor_plan import TensorPlan, split_size

_Change = Callable[[torch.Tensor], torch.Tensor]


class Splitting:
    """It raises the ValueError of `boost` for a split that the model does not allow. The model is not changed."""

    def __init__(self, model: nn.Module, policy: Policy, split: Split) -> None:
        self._split, self._names = split, {module: name for name, module in model.named_modules()}
        data, expert_data = ParallelGroup(0, 1), ParallelGroup(0, 1)
        specs = ShardSpecs.whole(model, data)
        self._tensor = TensorPlan(model, policy, ParallelGroup(0, split.tp_size), specs) if split.tp_size > 1 else None
        self._layers: list[nn.Module] = []
        self._whole_sequences: list[nn.Module] = []
        if self._tensor is not None and split.sequence_parallel:
            if policy.experts:
                raise ValueError("Sequence parallelism does not work with experts. Turn it off.")
            self._layers = list(layer_list(model, policy, "Sequence parallelism").children())
            self._whole_sequences = self._tensor.split_sequences(self._layers)
        grid: Any = SimpleNamespace(experts=ParallelGroup(0, split.ep_size), expert_data=expert_data)
        self._experts = ExpertPlan(model, policy, grid, specs).counts if split.ep_size > 1 else {}
        self.head: nn.Module | None = None
        """The output layer, if a rank computes only a part of the logits."""
        if split.cp_size > 1:
            _Context(model, split)
            self.head = output_layer(model)
        if self._tensor is not None and split.loss_parallel:
            self.head = split_output_layer(model, self._tensor)
        self.shapes: dict[torch.Tensor, tuple[int, ...]] = {}
        """The shape of the first rank's part of each parameter. No other rank's is larger."""
        for parameter in model.parameters():
            spec, shape = specs[parameter], list(parameter.shape)
            if spec.cut is not None:
                shape[spec.cut.dim] = sum(length for _, length in spec.cut.ranges)
            self.shapes[parameter] = tuple(shape) if spec.held else (0,)
        self.of_experts = {parameter for parameter in self.shapes if specs[parameter].data is expert_data}

    def install(self, copy: nn.Module) -> None:
        """Let a copy of the model, whose parameters have the local shapes, compute as the first rank does."""

        def twin(module: nn.Module) -> Any:
            return copy.get_submodule(self._names[module])

        for experts, count in self._experts.items():
            own = count // self._split.ep_size
            if getattr(experts, "num_experts", None) == count:
                twin(experts).num_experts = own
            twin(experts).forward = partial(_dispatch, twin(experts).forward, own)
        if self._tensor is not None:
            self._split_layers(self._tensor, twin)
        if self._split.cp_size > 1:
            _Context(copy, self._split).install(nullcontext)
        if self.head is not None:
            parts = self._split.cp_size * (self._split.tp_size if self._split.loss_parallel else 1)
            width = -(-len(self.head.weight) // parts)  # type: ignore[arg-type]
            _split_logits(copy, twin(self.head), self._split.cp_size, width)

    def _split_layers(self, plan: TensorPlan, twin: Callable[[nn.Module], Any]) -> None:
        ranks = self._split.tp_size
        sequences = _Sequences(ranks)
        in_layers = {module for layer in self._layers for module in layer.modules()}
        for module, attribute in plan.divided:
            setattr(twin(module), attribute, getattr(module, attribute) // ranks)
        for module, style in plan.styles.items():
            if style.kind == "embedding":
                vars(lora.innermost(twin(module))).update(padding_idx=None)
            elif style.kind != "heads" and not (module is self.head and self._split.loss_parallel):
                width = split_size(module, style)
                _split_linear(
                    twin(module), style, width, ranks, sequences.scatter if module in in_layers else _all_reduce
                )
        for module in self._whole_sequences:
            twin(module).register_forward_pre_hook(partial(_on_hidden, sequences.gather), with_kwargs=True)
        if self._layers:
            twin(self._layers[0]).register_forward_pre_hook(partial(_on_hidden, sequences.scatter), with_kwargs=True)
            twin(self._layers[-1]).register_forward_hook(lambda _, __, hidden: sequences.gather(hidden))


class _Context(ContextParallel):
    """It always divides the sequences, and leaves out the trial of each layer, which needs weights."""

    def __init__(self, model: nn.Module, split: Split) -> None:
        super().__init__(model, ParallelGroup(0, split.cp_size), split.tp_size, torch.device("cpu"))
        self._untried.clear()
        self._is_dividing = True
        for layer in self._layers:
            if not attention_modules(layer) or any(isinstance(each, nn.Conv1d) for each in layer.modules()):
                raise self._refusal("tokens may meet outside its attention")


def _split_logits(model: nn.Module, head: nn.Module, context_peers: int, width: int) -> None:
    """The logits get as many elements as a rank's part has, in a shape that the model's own loss can work with."""
    tokens: list[int] = []

    def own_tokens(_: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
        tokens[:] = args[0].shape[:-1]
        return args[0].flatten(0, -2).chunk(context_peers)[0]

    head.register_forward_pre_hook(own_tokens)
    head.register_forward_hook(lambda _, __, part: exchange(part, [*tokens, width]))
    for module in model.modules():
        for holder in (module, getattr(module, "config", None)):
            if hasattr(holder, "vocab_size"):
                holder.vocab_size = width  # type: ignore[union-attr]


class _Sequences:
    """Under sequence parallelism, the hidden states change between a rank's part of each sequence and the whole."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._length = ranks, 0

    def scatter(self, hidden: torch.Tensor) -> torch.Tensor:
        self._length = hidden.shape[1]
        return resize(hidden, 1, -(-self._length // self._ranks))

    def gather(self, hidden: torch.Tensor) -> torch.Tensor:
        return resize(hidden, 1, self._length)


def _all_reduce(term: torch.Tensor) -> torch.Tensor:
    return exchange(term, list(term.shape))


def _on_hidden(change: _Change, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, {**kwargs, name: change(kwargs[name])}


def _split_linear(module: Any, style: Style, width: int, ranks: int, reduce: _Change) -> None:
    """`width` is the whole length of the dimension that is split."""
    own = -(-width // ranks)
    if style.kind == "column":
        for layer in filter(huggingface.is_transposed_linear, module.modules()):
            layer.nf = own
        if style.whole_outside:
            module.register_forward_hook(lambda _, __, part: resize(part, -1, width))
    elif style.whole_outside:
        module.register_forward_pre_hook(lambda _, args: resize(args[0], -1, own))
    else:
        module.register_forward_hook(lambda _, __, term: reduce(term))


def _dispatch(
    forward: Callable[..., torch.Tensor],
    own: int,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """With an even load, a rank gets as many tokens as it sends."""
    tokens, count = hidden_states.reshape(-1, hidden_states.shape[-1]), top_k_index.numel()
    arrived = resize(tokens, 0, count)
    results = forward(arrived, torch.arange(count).remainder(own).unsqueeze(1), arrived.new_ones(count, 1))
    returned = resize(results.to(tokens.dtype), 0, count).view(len(tokens), -1, results.shape[-1])
    weighted = returned * top_k_weights.reshape(len(tokens), -1, 1)
    return weighted.sum(1).to(tokens.dtype).view(*hidden_states.shape[:-1], -1)
