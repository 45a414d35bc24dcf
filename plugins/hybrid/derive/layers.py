"""Deriving a pipeline's policy from the order of calls and the flow of data."""

from collections.abc import Iterator
from itertools import pairwise

from torch import nn

from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.plugins import huggingface
from booster.plugins.hybrid.derive.example_inputs import example_inputs
from booster.plugins.hybrid.derive.trace import Trace
from booster.plugins.hybrid.policy import Policy, is_within, joined
from booster.plugins.hybrid.stages import tower_of
from booster.plugins.torch_internals import BatchNormBase

_SMALLEST_SHARE = 0.1


class _CannotCut(Exception):
    pass


def derive_stages(trace: Trace) -> Policy:
    """All large lists of layers are divided if they can be, and otherwise the largest alone."""
    twin = trace.twin
    started = {
        name: min(starts)
        for name in twin.lists
        if (starts := [trace.calls[layer][0].start for layer in _layers(trace, name) if layer in trace.calls])
    }
    sizes = {name: sum(each.numel() for each in twin.lists[name].parameters()) for name in started}
    large = sorted((n for n in sizes if sizes[n] >= _SMALLEST_SHARE * max(sizes.values())), key=started.__getitem__)
    try:
        if not large:
            raise _CannotCut("it runs no nn.ModuleList of layers")
        if _compares_samples(trace):
            raise _CannotCut("it compares the samples of a batch with each other, and microbatches would change that")
        if norm := next((name for name in trace.calls if isinstance(twin.modules[name], BatchNormBase)), None):
            raise _CannotCut(f"'{norm}' would take its statistics from a microbatch, and not from the batch")
        try:
            return _cut(trace, large)
        except _CannotCut:
            return _cut(trace, [max(large, key=sizes.__getitem__)])
    except _CannotCut as problem:
        raise ValueError(
            f"This {type(twin.model).__name__} cannot run as a pipeline: {problem}. Use tp_size or zero_stage instead."
        ) from None


def _layers(trace: Trace, name: str) -> list[str]:
    return [layer for layer in trace.twin.layers if layer.rpartition(".")[0] == name]


def _compares_samples(trace: Trace) -> bool:
    """Whether an output has a row and a column for each sample, as the logits of a contrastive model do."""
    if not any(each.shape == (2, 2) for each in trace.outputs):
        return False
    inputs = next(x for x in example_inputs(trace.twin.modules[trace.entry], 3) if x.keys() == trace.inputs.keys())
    return any(each.shape == (3, 3) for each in Trace(trace.twin, trace.entry, inputs).outputs)


def _cut(trace: Trace, lists: list[str]) -> Policy:
    twin, layers = trace.twin, [layer for name in lists for layer in _layers(trace, name)]
    repeats = any(len(twin.lists[name]) != len(_layers(trace, name)) for name in lists)
    if repeats or any(len(trace.calls.get(layer, ())) != 1 for layer in layers):
        raise _CannotCut(f"it does not call each of '{lists[-1]}' once")
    calls = [trace.calls[layer][0] for layer in layers]
    if any(earlier.end > later.start for earlier, later in pairwise(calls)):
        raise _CannotCut(f"it does not call '{lists[-1]}' in order")
    for owner in (name.rpartition(".")[0] for name in lists):
        if rate := huggingface.layer_drop(twin.modules[owner]):
            raise _CannotCut(f"it skips layers at random, unless its configuration's layerdrop is 0 and not {rate}")
    towers = {
        name: trace.calls[tower][0]
        for name, following in pairwise(lists)
        if (tower := tower_of(twin.root, name, following)) in trace.calls
    }
    # A stage receives the outputs of the layer before it, and the main output of each finished tower.
    needed = set[str]()
    main_output = [each.grad_fn for each in trace.outputs if each.requires_grad][:1]
    for earlier, name, nodes in zip(
        layers, [*layers[1:], None], [*(c.nodes for c in calls[1:]), main_output], strict=True
    ):
        time = trace.calls[name][0].start if name else float("inf")
        received = [*trace.calls[earlier][0].nodes, *(n for c in towers.values() if c.end < time for n in c.nodes[:1])]
        for source in trace.sources(nodes, until=received):
            if (layer := twin.layer_of.get(source, twin.layer_of.get(source.rpartition(".")[0]))) not in layers:
                needed.add(source)
            elif layer != name:
                user = f"'{name}'" if name else "its output"
                raise _CannotCut(f"{user} needs more from '{layer}' than a layer hands to the next")
    places = dict(_places(trace, twin.prefix, lists, calls[0].start, calls[-1].end))
    first = [name for name, place in places.items() if place == "first"]
    carried = [name for name in first if name in trace.calls and any(is_within(source, name) for source in needed)]
    # Nothing shows where an output without a gradient goes, such as a random mask.
    ends = [tower_of(twin.root, name, following) for name, following in pairwise(lists)]
    carried += [name for name in (*first, *ends) if any(None in call.nodes for call in trace.calls.get(name, ()))]
    return Policy(
        layers=lists[0] if len(lists) == 1 else lists,
        first=first,
        carried=list(dict.fromkeys(carried)),
        last=[name for name, place in places.items() if place == "last"],
    )


def _places(trace: Trace, parent: str, lists: list[str], start: int, end: int) -> Iterator[tuple[str, str]]:
    """The outermost modules that run only before the layers, or only after them."""
    for key, module in trace.twin.modules[parent].named_children():
        name = joined(parent, key)
        if name in lists or name not in trace.twin.modules or next(module.parameters(), None) is None:
            continue
        calls = trace.calls.get(name, [])
        if name in trace.entered or any(is_within(each, name) for each in lists):
            yield from _places(trace, name, lists, start, end)
        elif not calls:
            if place := _place_of_idle(trace, name, module):
                yield name, place
        elif calls[-1].end < start:
            yield name, "first"
        elif calls[0].start > end:
            yield name, "last"


def _place_of_idle(trace: Trace, name: str, module: nn.Module) -> str | None:
    """A tower that had no input comes before the layers, and a head that could not run comes after them."""
    if is_pretrained(module):
        return "first"
    twin = trace.twin
    is_head = name.rpartition(".")[0] == twin.prefix and twin.modules[trace.entry] is huggingface.base_model(twin.model)
    return "last" if is_head and trace.entry != twin.prefix else None
