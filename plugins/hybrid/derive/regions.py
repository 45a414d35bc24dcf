"""Deriving a tensor-parallel policy from the flow of data.

A region is a Linear together with those whose outputs reach nothing else, as query, key and value reach only the output
projection. Each region is tried in the few ways in which it might split, and the first that passes the check is kept.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations, islice, product
from typing import NamedTuple

from torch import nn

from booster.plugins import huggingface, lora
from booster.plugins.hybrid.derive.check import check_tensor
from booster.plugins.hybrid.derive.fused_experts import derive_experts
from booster.plugins.hybrid.derive.trace import Trace
from booster.plugins.hybrid.derive.twin import Twin
from booster.plugins.hybrid.policy import Policy, ancestors, is_within, joined
from booster.plugins.hybrid.styles import is_plain_embedding, leaves_no_rank_empty, widths

_MOST_TRIALS = 60
_OUTPUTS = ""


class _Region(NamedTuple):
    row: str
    columns: list[str]
    shared: list[str]
    """Linears that feed both the row and some columns, as the latent keys and values of some attentions do."""

    @property
    def members(self) -> list[str]:
        return [self.row, *self.columns, *self.shared]

    @property
    def scope(self) -> str:
        """The innermost module that contains them all."""
        return [name for name in ancestors(self.row) if all(is_within(each, name) for each in self.members)][-1]


def derive_tensor(traces: list[Trace], ranks: int, experts: bool) -> Policy:
    twin = traces[0].twin
    policy = _merged(_Flow(trace, ranks).derive() for trace in traces)
    policy = _merged([policy, *(derive_experts(trace, ranks) for trace in traces if experts)])
    repeats = [_moved(policy, example, layer) for layer, example in twin.left_out.items()]
    return _merged([policy, *repeats, _vocabulary(twin, traces, ranks)])


class _Flow:
    def __init__(self, trace: Trace, ranks: int) -> None:
        self._trace, self._twin, self._ranks = trace, trace.twin, ranks
        self._sources, self._sinks = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        self._sources[_OUTPUTS] = trace.sources(each.grad_fn for each in trace.outputs)
        for answer in trace.answers:
            self._sources[answer.name] |= trace.sources([answer.source])
        for sink, sources in self._sources.items():
            for source in sources:
                self._sinks[source].add(sink)

    def derive(self) -> Policy:
        found, failed, taken = list[Policy](), list[_Region](), set[str]()
        for group in self._groups():
            if regions := [region for region in group if taken.isdisjoint(region.members)]:
                candidates = islice(self._candidates(regions), _MOST_TRIALS)
                passing = (p for p in candidates if not check_tensor(self._trace, p, self._ranks, quick=True))
                if policy := next(passing, None):
                    found.append(policy)
                    taken.update(policy.tensor)
                else:
                    failed += regions
        gathered: dict[str, str] = {}
        for region in failed:  # The last resort divides the weights, but not the work between them.
            if taken.isdisjoint(region.members):
                for name in region.members:
                    width = widths(self._twin.modules[name])[name != region.row]
                    if leaves_no_rank_empty(width, self._ranks):
                        gathered.setdefault(
                            name, "rowwise_split_input" if name == region.row else "colwise_gather_output"
                        )
        return _merged([*found, Policy(tensor=gathered)])

    def _groups(self) -> list[list[_Region]]:
        """Regions at the same place in their layers are split alike, since they may share a bias for each head."""
        layer_of, groups = self._twin.layer_of, defaultdict[object, list[_Region]](list)
        usable = (self._twin.linears & layer_of.keys()) - self._trace.bypassed
        for row in dict.fromkeys(each.name for each in reversed(self._trace.answers) if each.name in usable):
            feeding = sorted(name for name in self._sources[row] & usable if layer_of[name] == layer_of[row])
            columns = [name for name in feeding if self._sinks[name] == {row} and name != row]
            shared = [n for n in feeding if n not in (row, *columns) and self._sinks[n] <= {row, *columns}]
            if columns:
                place = re.sub(r"\.\d+(?=\.|$)", ".*", row)
                groups[place, widths(self._twin.modules[row])].append(_Region(row, columns, shared))
        return sorted(groups.values(), key=lambda regions: -regions[0].scope.count("."))

    def _candidates(self, regions: list[_Region]) -> Iterator[Policy]:
        """The simplest come first, so that no attribute is divided without need."""
        integers = [self._integers(region) for region in regions]
        keys = sorted({key for each in integers for key in each}, key=lambda key: ("head" not in key, key))
        layouts = []
        for fused, narrow_shared, dim in product((False, True), (False, True), (None, -1, 0)):
            layout = self._layout(regions, fused, narrow_shared, dim)
            if layout is not None and layout not in layouts:
                layouts.append(layout)
        for count in range(4):
            for chosen, layout in product(combinations(keys, count), layouts):
                divide = [path for each in integers for key in chosen for path in each.get(key, ())]
                yield Policy(tensor=layout.tensor, shard=layout.shard, divide=list(dict.fromkeys(divide)))

    def _integers(self, region: _Region) -> dict[str, list[str]]:
        """The attributes that might count heads or channels, by their own names."""
        found = defaultdict[str, list[str]](list)
        for owner, keys in self._trace.integers.items():
            around = any(is_within(member, owner) for member in region.members)
            if is_within(owner, region.scope) and (around or region.scope not in self._twin.layers):
                for key in keys:
                    if getattr(self._twin.modules[owner], key) % self._ranks == 0:
                        found[key].append(joined(owner, key))
        return found

    def _layout(self, regions: list[_Region], fused: bool, narrow_shared: bool, dim: int | None) -> Policy | None:
        """With `fused`, wide columns are several matrices end to end. With `narrow_shared`, all heads share the narrow
        ones. Parameters within the regions are split along `dim`, or else serve each head alike."""
        tensor, modules = dict[str, str](), self._twin.modules
        for region in regions:
            inner = widths(modules[region.row])[0]
            tensor |= {region.row: "rowwise"} | dict.fromkeys(region.shared, "colwise_shared_output")
            for name in region.columns:
                width = widths(modules[name])[1]
                packed = width // inner if fused and width % inner == 0 else 1
                if narrow_shared and width < inner:
                    tensor[name] = "colwise_shared_output"
                elif inner % self._ranks or width % self._ranks:
                    return None
                elif self._sources[name].intersection(region.shared):
                    tensor[name] = "colwise_shared_input"
                else:
                    tensor[name] = f"packed_colwise:{packed}" if packed > 1 else "colwise"
        shared = [name for name, style in tensor.items() if style == "colwise_shared_output"]
        if not all(leaves_no_rank_empty(widths(modules[name])[1], self._ranks) for name in shared):
            return None
        ends = {name for name, style in tensor.items() if style in ("rowwise", "colwise_shared_input")}
        within = [name for name in self._trace.trainable if self._sinks[name] and self._sinks[name] <= ends]
        if dim is not None:
            shapes = [self._trace.trainable[name].shape for name in within]
            divisible = all(shape and shape[dim] % self._ranks == 0 for shape in shapes)
            shard = {name: dim % len(shape) for name, shape in zip(within, shapes, strict=True) if divisible}
            return Policy(tensor=tensor, shard=shard) if divisible else None
        owners = [name.rpartition(".")[0] for name in within]
        if any(next(modules[owner].children(), None) is not None for owner in owners):
            return None
        return Policy(tensor=tensor | dict.fromkeys(owners, "replicated_with_grad_allreduce"))


def _vocabulary(twin: Twin, traces: list[Trace], ranks: int) -> Policy:
    """The embedding and the output layer, with whatever is tied to them, if the model only ever calls these."""
    model, tensor = twin.originals[twin.prefix], dict[str, str]()
    bypassed = {name for trace in traces for name in trace.bypassed}
    called = {name for trace in traces for name in trace.calls}
    for module in (huggingface.input_embedding(model), huggingface.output_embedding(model)):
        if not isinstance(module, nn.Module) or not isinstance(lora.innermost(module), nn.Embedding | nn.Linear):
            continue
        own = set(lora.innermost(module).parameters())
        users = {name: each for name, each in twin.originals.items() if own.intersection(each.parameters(False))}
        tied = {name: each for name, each in users.items() if own.intersection([getattr(each, "weight", None)])}
        plain = all(
            (name in twin.linears or is_plain_embedding(each))
            and lora.can_split(twin.root.get_submodule(name))
            and leaves_no_rank_empty(len(each.get_parameter("weight")), ranks)
            for name, each in tied.items()
        )
        # A head that no pass has reached might use the embedding's weight in any way.
        seen = traces[0].entry == twin.prefix or any(called.intersection(ancestors(name)) for name in tied)
        if plain and seen and bypassed.isdisjoint(users):
            tensor |= {n: "colwise_gather_output" if n in twin.linears else "embedding_rowwise" for n in tied}
    return Policy(tensor=tensor)


def _moved(policy: Policy, source: str, target: str) -> Policy:
    """What a policy says of one layer, said of another."""

    def move(names: Iterable[str]) -> dict[str, str]:
        return {name: target + name.removeprefix(source) for name in names if is_within(name, source)}

    return Policy(
        tensor={new: policy.tensor[old] for old, new in move(policy.tensor).items()},
        divide=list(move(policy.divide).values()),
        shard={new: policy.shard[old] for old, new in move(policy.shard).items()},
    )


def _merged(policies: Iterable[Policy]) -> Policy:
    parts = list(policies)
    return Policy(
        tensor={name: style for each in parts for name, style in each.tensor.items()},
        divide=list(dict.fromkeys(path for each in parts for path in each.divide)),
        shard={name: dim for each in parts for name, dim in each.shard.items()},
    )
