"""One forward and backward pass of a twin, with all that flowed through it."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.plugins.hybrid.derive.example_inputs import example_inputs
from booster.plugins.hybrid.derive.twin import Twin, first_argument
from booster.plugins.hybrid.policy import ancestors, is_within
from booster.plugins.hybrid.styles import widths
from booster.plugins.torch_internals import own_modules, tensors_in


class Untraceable(Exception):
    pass


@dataclass(eq=False)
class Answer:
    """One call of a Linear. Its output, and the gradient of its input, are made up."""

    name: str
    x: torch.Tensor
    y: torch.Tensor
    grad_x: torch.Tensor
    source: Node | None
    """Where the input came from."""
    grad_y: torch.Tensor | None = None


@dataclass(eq=False)
class Call:
    """One call of any module."""

    start: int
    x: torch.Tensor | None
    """The first argument."""
    other_sources: list[Node]
    """Where any other differentiable arguments came from."""
    end: int = 0
    outputs: Any = None
    nodes: list[Node | None] = field(default_factory=list)
    """Those of the floating-point outputs."""


class _Reply(torch.autograd.Function):
    """Gives `y` for `x`, and later what `respond` makes of the gradient. `anchor` keeps it in the graph."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, anchor: torch.Tensor, y: torch.Tensor, respond: Callable[[torch.Tensor], Any]
    ) -> torch.Tensor:
        ctx.respond = respond
        return y.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        grad_x = ctx.respond(grads[0])
        return grad_x if ctx.needs_input_grad[0] else None, None, None, None


reply: Callable[..., torch.Tensor] = _Reply.apply


class Watching(TorchFunctionMode):
    """Reports dropout and each use of a parameter, and makes up the rows of an embedding that has no memory."""

    def __init__(
        self,
        twin: Twin,
        on_dropout: Callable[[torch.Tensor], None],
        on_use: Callable[[str, Any, tuple[Any, ...], torch.Tensor], None] | None = None,
    ) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in twin.parameters.items()}
        self._on_dropout, self._on_use = on_dropout, on_use

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["p"] > 0:
            self._on_dropout(args[0])
        if func is F.embedding and not args[1].stride(0):
            rows = torch.randn(*args[0].shape, args[1].shape[1], dtype=torch.float32)
            result = rows.requires_grad_().clone()
        else:
            result = func(*args, **kwargs)
        if self._on_use is not None and (
            results := tensors_in(result) if isinstance(result, torch.Tensor | tuple) else []
        ):
            for value in (*args, *kwargs.values()):
                for each in value if isinstance(value, list | tuple) else [value]:
                    if id(each) in self._names:
                        self._on_use(self._names[id(each)], func, args, results[0])
        return result


class Trace:
    def __init__(self, twin: Twin, entry: str, inputs: dict[str, torch.Tensor]) -> None:
        self.twin, self.entry, self.inputs = twin, entry, inputs
        self.anchor = torch.zeros((), dtype=torch.float32, requires_grad=True)
        self.answers: list[Answer] = []
        self.calls = defaultdict[str, list[Call]](list)
        self.dropouts: list[torch.Size] = []
        self.entered: set[str] = set()
        """The modules of which a part was used outside their own call."""
        self.bypassed: set[str] = set()
        """The Linears and Embeddings whose weights serve more than to multiply, or look up, the module's own input."""
        self.integers = defaultdict[str, dict[str, None]](dict)
        """For each module in a layer, the integer attributes that were read."""
        self._labels: dict[Node | None, str] = {}
        self._running: dict[str, Call] = {}
        self._clock, self._random = count(), torch.Generator().manual_seed(0)
        with self._recording(), Watching(twin, lambda x: self.dropouts.append(x.shape), self._note_use):
            self.outputs = twin.run(entry, inputs, self._answer)
        self.cotangents = [self._noise(each.shape) for each in self.outputs if each.requires_grad]
        self.trainable = {name: each for name, each in twin.parameters.items() if each.requires_grad}
        self._parameter_names = {parameter: name for name, parameter in self.trainable.items()}
        self.gradients = self.backward(self.outputs, self.trainable)
        results = [
            *(each.x for each in self.answers),
            *(each.grad_y for each in self.answers),
            *self.gradients.values(),
        ]
        if not all(each is None or each.isfinite().all() for each in results):
            raise FloatingPointError("its results are not finite")
        self.bypassed |= _handed_to_kernels(twin, entry, inputs)

    def backward(self, outputs: list[torch.Tensor], parameters: dict[str, Any]) -> dict[str, torch.Tensor | None]:
        differentiable = [each for each in outputs if each.requires_grad]
        found = torch.autograd.grad(
            differentiable, [*parameters.values(), self.anchor], self.cotangents, allow_unused=True
        )
        return dict(zip(parameters, found, strict=False))

    def sources(self, nodes: Iterable[Node | None], until: Collection[Node | None] | None = None) -> set[str]:
        """The Linears and parameters from which values come: the nearest, or all that lie before the nodes `until`."""
        found, seen, waiting = set[str](), set(until or ()), list(nodes)
        while waiting:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            name = self._labels.get(node) or self._parameter_names.get(getattr(node, "variable", None))  # type: ignore[arg-type]
            if name is not None:
                found.add(name)
            if name is None or until is not None:
                waiting += [earlier for earlier, _ in node.next_functions]
        return found

    def _noise(self, shape: Iterable[int]) -> torch.Tensor:
        return torch.randn(tuple(shape), generator=self._random, dtype=torch.float32) / 2

    def _answer(self, name: str, x: torch.Tensor) -> torch.Tensor:
        width = _width(self.twin, name, x)
        answer = Answer(name, x.detach().clone(), self._noise((*x.shape[:-1], width)), self._noise(x.shape), x.grad_fn)
        self.answers.append(answer)

        def respond(grad: torch.Tensor) -> torch.Tensor:
            answer.grad_y = grad.clone()
            return answer.grad_x.clone()

        y = reply(x, self.anchor, answer.y, respond)
        self._labels[y.grad_fn] = name
        return y

    def _note_use(self, parameter: str, func: Any, args: tuple[Any, ...], result: torch.Tensor) -> None:
        owner = parameter.rpartition(".")[0]
        self.entered.update(name for name in ancestors(owner) if name not in self._running)
        own_ids = self._running[owner].x if func is F.embedding and owner in self._running else None
        if own_ids is None or not torch.equal(own_ids, args[0]):
            self.bypassed.add(owner)
        if func is F.embedding and not args[1].requires_grad:
            self._labels[result.grad_fn] = parameter

    @contextmanager
    def _recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self.twin.modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(self._leave, name)))
            yield

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = first_argument(args, kwargs)
        others = [each.grad_fn for each in tensors_in((args, kwargs)) if each is not x and each.grad_fn is not None]
        self._running[name] = Call(
            next(self._clock), x.detach().clone() if isinstance(x, torch.Tensor) else None, others
        )
        self.calls[name].append(self._running[name])
        self.entered.update(each for each in ancestors(name) if each not in self._running)
        if name in self.twin.layer_of and name not in self.twin.answered:
            _report_integers(module, self.integers[name])

    def _leave(self, name: str, module: nn.Module, args: object, outputs: Any) -> None:
        call = self._running.pop(name, self.calls[name][-1])
        call.end, call.outputs = next(self._clock), outputs
        call.nodes = [each.grad_fn for each in tensors_in(outputs) if each.is_floating_point()]
        _stop_reporting(module)


def _handed_to_kernels(twin: Twin, entry: str, inputs: dict[str, torch.Tensor]) -> set[str]:
    """The Linears whose weights a layer passes to a function in training, such as a fused kernel that only GPUs run."""
    owners = {id(twin.parameters[f"{name}.weight"]): name for name in twin.linears if name in twin.layer_of}
    containers = [twin.modules[n] for n in twin.layer_of if n in twin.modules and own_modules(twin.modules[n])]
    found, profiler = set[str](), sys.getprofile()

    def on_call(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and not frame.f_globals.get("__name__", "").startswith(("torch.", "booster.")):
            for value in frame.f_locals.values():
                arguments = value if type(value) is tuple else value.values() if type(value) is dict else [value]
                found.update(owners[id(each)] for each in arguments if id(each) in owners)

    for module in containers:
        module.training = True
    sys.setprofile(on_call)
    try:
        with suppress(Exception), Watching(twin, lambda x: None):  # What it has found by then still counts.
            twin.run(entry, inputs, lambda name, x: x.new_ones(*x.shape[:-1], _width(twin, name, x)))
    finally:
        sys.setprofile(profiler)
        for module in containers:
            module.training = False
    return found


def _width(twin: Twin, name: str, x: torch.Tensor) -> int:
    return widths(twin.modules[name])[1] if name in twin.linears else x.shape[-1]


def _report_integers(module: nn.Module, read: dict[str, None]) -> None:
    """Until `_stop_reporting`, note which of the module's integer attributes any code reads."""
    names = {name for name, value in vars(module).items() if type(value) is int and value > 1}

    def getattribute(self: nn.Module, name: str) -> Any:
        if name in names:
            read[name] = None
        return object.__getattribute__(self, name)

    if names:
        module.__class__ = type(type(module).__name__, (type(module),), {"__getattribute__": getattribute})


def _stop_reporting(module: nn.Module) -> None:
    if "__getattribute__" in vars(type(module)):
        module.__class__ = type(module).__bases__[0]


def trace_model(root: nn.Module, prefix: str) -> list[Trace]:
    """A pass of the whole model, if it runs, and one of each tower with layers that no earlier pass has reached."""
    try:
        twin = Twin(root, prefix)
    except Exception as error:
        raise Untraceable(f"{type(error).__name__}: {error}") from error
    traces, problems = list[Trace](), list[str]()
    for name, model in twin.modules.items():
        layers = [layer for layer in twin.layers if is_within(layer, name)]
        if is_pretrained(model) and (layers or name == prefix):
            if any(layer in trace.calls for trace in traces for layer in layers):
                continue
            try:
                for inputs in example_inputs(model):
                    try:
                        traces.append(Trace(twin, name, inputs))
                        break
                    except Exception as error:
                        problems.append(f"{type(error).__name__}: {error}")
            except Exception as error:
                problems.append(f"{type(error).__name__}: {error}")
    if not traces:
        raise Untraceable(problems[0][:200] if problems else "it takes neither text, images nor sound")
    return traces
