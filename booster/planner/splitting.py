"""One rank's part of a split model. Booster's own plans cut the weights, and changes of shape stand for collectives."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from booster.planner.layout import Split
from booster.plugins import huggingface
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.experts import ExpertPlan
from booster.plugins.hybrid.policy import Policy
from booster.plugins.hybrid.shard_spec import ShardSpecs
from booster.plugins.hybrid.stages import layer_list
from booster.plugins.hybrid.tensor_plan import Style, TensorPlan, weight_dim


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
        if self._tensor is None:
            return
        ranks = self._split.tp_size
        in_layers = {module for layer in self._layers for module in layer.modules()}
        for module, attribute in self._tensor.divided:
            setattr(twin(module), attribute, getattr(module, attribute) // ranks)
        for module, style in self._tensor.styles.items():
            if style.kind == "embedding":
                twin(module).padding_idx = None
            elif style.kind != "heads":
                width = module.get_parameter("weight").shape[weight_dim(module, style)]
                _split_linear(twin(module), style, width, ranks, scatters=module in in_layers)
        for module in self._whole_sequences:
            twin(module).register_forward_pre_hook(partial(_scale_input, ranks), with_kwargs=True)
        if self._layers:
            twin(self._layers[0]).register_forward_pre_hook(partial(_scale_input, 1 / ranks), with_kwargs=True)
            twin(self._layers[-1]).register_forward_hook(lambda _, __, hidden: _scale_sequence(hidden, ranks))


class _Collective(torch.autograd.Function):
    """Its result is a new tensor, with another length in one dimension, and it keeps nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, dim: int, length: int) -> torch.Tensor:
        ctx.shape, shape = tensor.shape, list(tensor.shape)
        shape[dim] = length
        return tensor.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return grad.new_empty(ctx.shape), None, None


_collective: Callable[[torch.Tensor, int, int], torch.Tensor] = _Collective.apply


def _scale_sequence(hidden: torch.Tensor, factor: float) -> torch.Tensor:
    return _collective(hidden, 1, round(hidden.shape[1] * factor))


def _scale_input(factor: float, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (_scale_sequence(args[0], factor), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, {**kwargs, name: _scale_sequence(kwargs[name], factor)}


def _split_linear(module: Any, style: Style, width: int, ranks: int, *, scatters: bool) -> None:
    """`width` is the whole length of the dimension that is split."""
    own = -(-width // ranks)
    if style.kind == "column":
        for layer in filter(huggingface.is_transposed_linear, module.modules()):
            layer.nf = own
        if style.whole_outside:
            module.register_forward_hook(lambda _, __, part: _collective(part, -1, width))
    elif style.whole_outside:
        module.register_forward_pre_hook(lambda _, args: _collective(args[0], -1, own))
    else:
        module.register_forward_hook(lambda _, __, term: _scale_sequence(term, 1 / ranks if scatters else 1))


def _dispatch(
    forward: Callable[..., torch.Tensor],
    own: int,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """With an even load, a rank gets as many tokens as it sends."""
    tokens, count = hidden_states.reshape(-1, hidden_states.shape[-1]), top_k_index.numel()
    arrived = _collective(tokens, 0, count)
    results = forward(arrived, torch.arange(count).remainder(own).unsqueeze(1), arrived.new_ones(count, 1))
    returned = _collective(results.to(tokens.dtype), 0, count).view(len(tokens), -1, results.shape[-1])
    weighted = returned * top_k_weights.reshape(len(tokens), -1, 1)
    return weighted.sum(1).to(tokens.dtype).view(*hidden_states.shape[:-1], -1)
