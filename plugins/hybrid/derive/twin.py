"""A copy of a model that runs the model's own code on the CPU, but has none of its large weights.

Splitting a matrix is always right. What can go wrong is the code between the matrices, such as a reshape into heads or
a norm across them. So the copy's Linears give random outputs and gradients, and only that code really runs.
"""

import copy
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from booster.checkpoint_io.core.rng import seed_host
from booster.plugins import huggingface, lora
from booster.plugins.hybrid.policy import is_within, joined
from booster.plugins.hybrid.styles import is_plain_embedding, is_plain_linear
from booster.plugins.torch_internals import own_buffers, own_modules, own_parameters, tensors_in

Answering = Callable[[str, torch.Tensor], torch.Tensor]

_LARGE = 1 << 22
_RUNS_OF_A_KIND = 2  # The second shows what one layer does with another's outputs.


def layer_lists(model: nn.Module, prefix: str) -> dict[str, nn.ModuleList]:
    """The outermost lists of modules."""
    found: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules(prefix=prefix):
        outermost = isinstance(module, nn.ModuleList) and not any(is_within(name, other) for other in found)
        if outermost and isinstance(module, nn.ModuleList) and next(module.parameters(), None) is not None:
            found[name] = module
    return found


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()), None))


class Twin:
    """Modules have the names that they have in the root. Adapters, hooks and ties are left out."""

    def __init__(self, root: nn.Module, prefix: str) -> None:
        self.root, self.prefix = root, prefix
        self._values: dict[tuple[Any, ...], torch.Tensor] = {}
        self.modules: dict[str, nn.Module] = {}
        self.originals: dict[str, nn.Module] = {}
        self.adapted: set[str] = set()
        memo: dict[int, Any] = {}
        self.model = self._outline(root.get_submodule(prefix), prefix, memo)
        self.linears = {name for name, module in self.originals.items() if is_plain_linear(module)}
        self.answered = self.linears | {name for name, each in self.originals.items() if _holds_experts(name, each)}
        for name in self.modules:
            self._fill(name, memo)
        self.parameters = {
            joined(name, key): parameter
            for name, module in self.modules.items()
            for key, parameter in module.named_parameters(recurse=False)
        }
        self.lists = layer_lists(self.model, prefix)
        self.layers = [joined(name, key) for name, each in self.lists.items() for key, _ in each.named_children()]
        self.layer_of = {
            name: layer for layer in self.layers for name, _ in self.modules[layer].named_modules(prefix=layer)
        }
        self.left_out: dict[str, str] = {}
        """The layers that a pass has not run, each with one of the same kind that it has."""
        self._latest: dict[str, Any] = {}
        self._leave_out_repeats()

    def run(self, name: str, inputs: dict[str, torch.Tensor], answer: Answering) -> list[torch.Tensor]:
        """Call one of the modules. `answer` says what each Linear, and each module of experts, gives for an input."""
        seed_host(0)
        self._answer = answer
        try:
            return tensors_in(self.modules[name](**inputs))
        finally:  # Python cannot collect a cycle that leads through an autograd graph.
            self._latest.clear()
            del self._answer

    def _outline(self, module: nn.Module, name: str, memo: dict[int, Any]) -> nn.Module:
        original = lora.innermost(module)
        if original is not module:
            self.adapted.add(name)
        if id(original) not in memo:
            twin = memo[id(module)] = memo[id(original)] = object.__new__(type(original))
            nn.Module.__init__(twin)
            self.modules[name], self.originals[name] = twin, original
            for key, child in own_modules(original).items():
                own_modules(twin)[key] = None if child is None else self._outline(child, joined(name, key), memo)
        outline: nn.Module = memo[id(original)]
        return outline

    def _fill(self, name: str, memo: dict[int, Any]) -> None:
        twin, original = self.modules[name], self.originals[name]
        for key, value in nn.Module.__getstate__(original).items():
            if key == "forward" and isinstance(value, FunctionType):
                continue  # A closure would call the real model.
            if key not in vars(twin):
                is_tensor = isinstance(value, torch.Tensor)
                vars(twin)[key] = self._made_up(value) if is_tensor else copy.deepcopy(value, memo)
        hollow = name in self.answered or (
            is_plain_embedding(original) and original.get_parameter("weight").numel() > _LARGE
        )
        for key, parameter in own_parameters(original).items():
            if parameter is not None:
                values = self._made_up(parameter, hollow=hollow)
                parameter = nn.Parameter(values, values.is_floating_point() and not hollow and values.numel() <= _LARGE)
            own_parameters(twin)[key] = parameter
        for key, buffer in own_buffers(original).items():
            own_buffers(twin)[key] = None if buffer is None else self._made_up(buffer)
        twin.training = False
        if name in self.answered:
            twin.forward = lambda *args, **kwargs: self._answer(name, first_argument(args, kwargs))
        huggingface.prepare_for_tracing(twin)

    def _made_up(self, like: torch.Tensor, *, hollow: bool = False) -> torch.Tensor:
        """Tensors of one shape share their memory, and large ones have only one element."""
        shape = tuple(like.shape)
        if not like.is_floating_point():
            return torch.full((), like.dtype == torch.bool, dtype=like.dtype).expand(shape)
        fan_in = max(1, like.numel() // max(1, shape[0])) if shape else 1
        if hollow or like.numel() > _LARGE:
            return torch.full((), 1 / fan_in, dtype=torch.float32).expand(shape)
        if shape not in self._values:
            values = torch.rand(shape, dtype=torch.float32)
            self._values[shape] = values + 0.5 if fan_in == 1 else (values - 0.5) * 2 * fan_in**-0.5
        return self._values[shape]

    def _leave_out_repeats(self) -> None:
        counts, examples = Counter[object](), dict[object, str]()
        for name in self.layers:
            layer, kind = self.modules[name], (name.rpartition(".")[0], _kind(self.modules[name]))
            counts[kind] += 1
            example = examples.setdefault(kind, name) if counts[kind] >= _RUNS_OF_A_KIND else name
            layer.forward = partial(self._run_layer, name, example, layer.forward)

    def _run_layer(self, name: str, example: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A repeated layer hands on the outputs of the one before it."""
        owner, x = name.rpartition(".")[0], first_argument(args, kwargs)
        latest = tensors_in(self._latest.get(owner))
        if example != name and latest and isinstance(x, torch.Tensor) and x.shape == latest[0].shape:
            self.left_out[name] = example
        else:
            self._latest[owner] = forward(*args, **kwargs)
        return self._latest[owner]


def _holds_experts(name: str, module: nn.Module) -> bool:
    stacked = any(each.ndim == 3 and each.numel() > _LARGE for each in module.parameters(recurse=False))
    return huggingface.is_experts(name, module) or (stacked and name.endswith("experts"))


def _kind(layer: nn.Module) -> tuple[object, ...]:
    """Equal for layers that run the same code on the same shapes. Numbers are left out, as each has its own index."""
    return tuple(
        (
            name,
            type(module),
            tuple(parameter.shape for parameter in module.parameters(recurse=False)),
            tuple((key, value) for key, value in vars(module).items() if isinstance(value, bool | str | None)),
        )
        for name, module in layer.named_modules()
    )
