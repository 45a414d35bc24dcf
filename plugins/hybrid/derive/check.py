"""Comparing a split model with the unsplit one, in one process.

Each rank's pass runs in turn. Every Linear gives its part of the output that it gave in the trace, and must get its
part of the same input and gradient. If all do, the real ranks compute what one process does.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from booster.plugins.hybrid.derive.trace import Answer, Trace, Watching, reply
from booster.plugins.hybrid.derive.twin import first_argument
from booster.plugins.hybrid.policy import Policy, ancestors, dim_and_parts, is_within
from booster.plugins.hybrid.styles import Style, parse_style
from booster.plugins.torch_internals import own_parameters

_WHOLE = Style("")


class _Difference(Exception):
    pass


class _Finished(BaseException):
    """Ends a pass early."""


def check_tensor(trace: Trace, policy: Policy, ranks: int, *, quick: bool = False) -> str | None:
    """What the policy changes, if anything. It must name each module in full.

    With `quick`, one rank stands for all, unless their gradients have to be added up.
    """
    styles = {name: parse_style(text, name) for name, text in policy.tensor.items()}
    if name := next((n for n in sorted(trace.bypassed) if styles.get(n, _WHOLE).kind in ("row", "column")), None):
        return f"the model uses the weight of '{name}' without calling that module"
    terms = defaultdict[Answer | str, list[torch.Tensor]](list)

    def run() -> None:
        for rank in reversed(range(ranks)):
            _RankPass(trace, styles, rank, ranks, terms).run(policy)
            if quick and not terms:
                break
        for key, each in terms.items():
            name, whole = (key.name, key.grad_y) if isinstance(key, Answer) else (key, trace.gradients[key])
            _expect(torch.stack(each).sum(0), whole, f"the ranks' summed gradient for '{name}'")

    return _problem_of(run)


def _problem_of(run: Callable[[], object]) -> str | None:
    try:
        run()
    except _Difference as difference:
        return str(difference)
    except _Finished:
        pass
    except Exception as error:
        return f"it raises {type(error).__name__}: {str(error)[:200]}"
    return None


def _expect(actual: torch.Tensor | None, expected: torch.Tensor | None, what: str) -> None:
    if actual is None and expected is None:
        return
    if actual is None or expected is None or actual.shape != expected.shape:
        raise _Difference(f"{what} has the wrong shape")
    if not torch.equal(actual, expected):
        scale = float(expected.detach().nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(actual, expected, rtol=0, atol=2e-4 * scale + 1e-5, equal_nan=True):
            raise _Difference(f"{what} differs")


class _RankPass:
    def __init__(
        self,
        trace: Trace,
        styles: dict[str, Style],
        rank: int,
        ranks: int,
        terms: defaultdict[Answer | str, list[torch.Tensor]],
    ) -> None:
        """`terms` collects the gradients of which each rank has one term of a sum."""
        self._trace, self._styles, self._rank, self._ranks, self._terms = trace, styles, rank, ranks, terms
        self._answers, self._dropouts = iter(trace.answers), iter(trace.dropouts)
        self._own_stream: str | None = None
        """The Linear after which each rank draws its own random numbers, until the next 'rowwise'."""

    def run(self, policy: Policy) -> None:
        trace = self._trace
        with self._split(policy) as shards, Watching(trace.twin, self._on_dropout):
            outputs = trace.twin.run(trace.entry, trace.inputs, self._answer)
        for actual, expected in zip(outputs, trace.outputs, strict=True):
            _expect(actual, expected, "the model's output")
        for name, gradient in trace.backward(outputs, trace.trainable | shards).items():
            whole = trace.gradients.get(name)
            if gradient is None and whole is None:
                continue
            if gradient is not None and any(self._styles.get(n, _WHOLE).kind == "heads" for n in ancestors(name)):
                self._terms[name].append(gradient)
            else:
                part = (
                    self._part(whole, *dim_and_parts(policy.shard[name]))
                    if name in shards and whole is not None
                    else whole
                )
                _expect(gradient, part, f"the gradient of '{name}'")

    @contextmanager
    def _split(self, policy: Policy) -> Iterator[dict[str, nn.Parameter]]:
        modules, shards = self._trace.twin.modules, {}
        with ExitStack() as undo:
            for owner, _, key in (path.rpartition(".") for path in policy.divide):
                if owner in modules:
                    undo.callback(setattr, modules[owner], key, getattr(modules[owner], key))
                    setattr(modules[owner], key, getattr(modules[owner], key) // self._ranks)
            for path, cut in policy.shard.items():
                owner, _, key = path.rpartition(".")
                if path in self._trace.trainable:
                    table = own_parameters(modules[owner])
                    undo.callback(table.__setitem__, key, table[key])
                    shards[path] = table[key] = nn.Parameter(self._part(table[key].detach(), *dim_and_parts(cut)))
            yield shards

    def _part(self, whole: torch.Tensor, dim: int, packed: int) -> torch.Tensor:
        if whole.shape[dim] % (packed * self._ranks):
            raise _Difference(f"{self._ranks} ranks cannot divide a width of {whole.shape[dim] // packed}")
        return torch.cat([each.chunk(self._ranks, dim)[self._rank] for each in whole.chunk(packed, dim)], dim)

    def _answer(self, name: str, x: torch.Tensor) -> torch.Tensor:
        answer, style = next(self._answers), self._styles.get(name, _WHOLE)
        if answer.name != name:
            raise _Difference(f"'{name}' is called in place of '{answer.name}'")

        def seen_as(kind: str, whole: Any) -> Any:
            is_split = style.kind == kind and not style.whole_outside and whole is not None
            return self._part(whole, -1, style.packed) if is_split else whole

        def respond(grad: torch.Tensor) -> torch.Tensor:
            if style.partial_output or style.kind == "heads":
                self._terms[answer].append(grad.clone())
            else:
                _expect(grad, seen_as("column", answer.grad_y), f"the gradient that reaches '{name}'")
            is_term = style.partial_input or style.kind == "heads"
            share = 2 * (self._rank + 1) / (self._ranks * (self._ranks + 1)) if is_term else 1
            grad_x: torch.Tensor = seen_as("row", answer.grad_x) * share
            return grad_x

        if style.kind == "heads" and x.shape != answer.x.shape:
            raise _Finished  # Nothing says which of its outputs belong to this rank's heads.
        _expect(x, seen_as("row", answer.x), f"the input of '{name}'")
        if style.kind == "column" and (style.partial_output or not style.whole_outside):
            self._own_stream = name
        elif style.kind in ("row", "experts"):
            self._own_stream = None
        elif self._own_stream and name in self._trace.twin.adapted:
            raise _Difference(f"the ranks would drop out different inputs of the adapter on '{name}'")
        return reply(x, self._trace.anchor, seen_as("column", answer.y), respond)

    def _on_dropout(self, x: torch.Tensor) -> None:
        if x.shape == next(self._dropouts) and self._own_stream:
            raise _Difference(
                f"after '{self._own_stream}', the ranks would drop out different parts of a shared tensor"
            )


def check_sequences(traces: list[Trace], policy: Policy) -> str | None:
    """Why the layers cannot work on a part of each sequence outside their split modules, if they cannot."""
    layers = [name for name in traces[0].twin.layers if name.rpartition(".")[0] in policy.layer_lists]
    trace = next((each for each in traces if layers and all(name in each.calls for name in layers)), None)
    if trace is None or len(policy.layer_lists) > 1:
        return "it does not run one list of layers"
    for name in layers:
        call = trace.calls[name][0]
        if call.x is None or call.x.ndim != 3 or getattr(call.outputs, "shape", None) != call.x.shape:
            return f"'{name}' does not turn one batch of sequences into another"
        if call.other_sources:
            return f"'{name}' takes more from earlier modules than the hidden states"
    styles = {n: parse_style(text, n) for n, text in policy.tensor.items() if is_within(n, policy.layer_lists[0])}
    return _problem_of(partial(_run_on_tail, trace, styles, layers))


def _run_on_tail(trace: Trace, styles: dict[str, Style], layers: list[str]) -> None:
    """The pass of a rank that has all but the first two tokens."""
    twin, answers = trace.twin, iter(trace.answers)
    parents = {name.rpartition(".")[0] for name, style in styles.items() if style.kind == "column"}

    def answer(name: str, x: torch.Tensor) -> torch.Tensor:
        y = next(answers).y.clone()
        on_tail = is_within(name, layers[0].rpartition(".")[0]) and styles.get(name, _WHOLE).kind != "column"
        if on_tail and (y.ndim != 3 or name not in styles):
            raise _Difference(f"'{name}' is not split along with the sequences")
        return y[:, 2:] if on_tail else y

    def swap(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, whole = first_argument(args, kwargs), trace.calls[name][0].x
        if name != layers[0]:
            _expect(x, None if whole is None else whole[:, 2:], f"the input of '{name}'")
        new = x[:, 2:] if name == layers[0] else whole
        if args:
            return (new, *args[1:]), kwargs
        return args, {key: new if value is x else value for key, value in kwargs.items()}

    def compare(name: str, module: nn.Module, args: object, output: torch.Tensor) -> None:
        _expect(output, trace.calls[name][0].outputs[:, 2:], f"the output of '{name}'")
        if name == layers[-1]:
            raise _Finished

    with ExitStack() as hooks, Watching(twin, lambda x: None):
        for name in {layers[0], *parents} & trace.calls.keys():
            hooks.enter_context(twin.modules[name].register_forward_pre_hook(partial(swap, name), with_kwargs=True))
        for name in layers:
            hooks.enter_context(twin.modules[name].register_forward_hook(partial(compare, name)))
        twin.run(trace.entry, trace.inputs, answer)
