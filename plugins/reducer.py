"""Averaging gradients over data-parallel ranks while the backward pass is still running.

The buckets and their order are the same on all ranks, and every rank launches every bucket once. When it does so is
only a guess at when the gradients are complete: what arrives later accumulates in `.grad`, and `finish` averages that
too. So a wrong guess costs traffic, and never changes the result.

NCCL may hang if ranks launch the collectives of two groups in different orders. So where the backward pass has other
collectives among the same ranks, buckets are launched only at those, by a rule that does not depend on the rank.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from booster.plugins import distributed, gradients
from booster.plugins.checks import RareEvent
from booster.plugins.engine import Engine
from booster.plugins.gradient_buckets import Bucket, make_buckets
from booster.plugins.groups import ParallelGroup
from booster.plugins.sync_batchnorm import HostSyncBatchNorm
from booster.plugins.torch_internals import accumulates_all_gradients, current_backward_id, will_run


@dataclass
class _Reduction:
    parameters: list[torch.Tensor]
    waiting: deque[Bucket]
    stream: torch.Stream | None
    """The stream of the script, on which the buckets are filled. None on the CPU."""
    launched: list[Bucket] = field(default_factory=list)
    arrived: set[torch.Tensor] = field(default_factory=set)
    side_streams: dict[torch.Tensor, torch.Stream] = field(default_factory=dict)
    """For the gradients that the model accumulates on streams of its own."""
    in_graph: set[torch.Tensor] = field(default_factory=set)
    expected: set[torch.Tensor] | None = None
    interrupted: bool = False
    dropped: bool = False


class Reducer:
    def __init__(
        self, module: nn.Module, groups: Mapping[torch.Tensor, ParallelGroup], device: torch.device, *, paced: bool
    ) -> None:
        """`groups` gives the peers of each parameter. If it is `paced`, only `reach` launches buckets in a pass."""
        self._groups, self._device, self._paced = groups, device, paced
        self.positions: dict[torch.Tensor, int] = {p: position for position, p in enumerate(module.parameters())}
        """Gradients are expected in the reverse of this order."""
        self.owners: dict[torch.Tensor, int] = {}
        """For the parameters whose average only one peer needs, that peer."""
        self._trained = {parameter for parameter in groups if parameter.requires_grad}
        """Those that any peer trained at the last `finish`. A rank's own flags could give it buckets of its own."""
        embeddings = (each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {each.weight for each in embeddings if each.sparse}
        """A bucket would make their gradients dense, so they are averaged after the pass."""
        self._hidden = set(groups)
        """Those that may get a gradient without being in the pass's graph, as under reentrant checkpointing."""
        self._has_seen_hidden = False
        """Such gradients may come late on one rank in any step, so the peers must always compare."""
        self._open: _Reduction | None = None
        self._irregular = {peers: RareEvent("the averaging of gradients") for peers in groups.values()}

    @property
    def parameters(self) -> list[torch.Tensor]:
        """Those of the reduction that has begun and not finished, if there is one."""
        return [] if self._open is None else self._open.parameters

    def begin(self, parameters: Sequence[torch.Tensor]) -> None:
        """The coming backward pass is the last before `finish`. All ranks must call it."""
        members = sorted(self._groups.keys() & set(parameters), key=self.positions.__getitem__, reverse=True)
        if members and self._open is None:
            dense = self._trained - self._sparse
            buckets = make_buckets({p: self._groups[p] for p in members if p in dense}, self.owners)
            ordered = sorted(buckets, key=self._position_of, reverse=True)
            self._open = _Reduction(members, deque(ordered), self._current_stream())

    def _position_of(self, bucket: Bucket) -> int:
        return min(map(self.positions.__getitem__, bucket.parameters))

    def _current_stream(self) -> torch.Stream | None:
        return None if self._device.type == "cpu" else torch.accelerator.current_stream(self._device)

    def arrive(self, parameter: torch.Tensor) -> None:
        """Call it before a gradient is accumulated. Those that came before it are in `.grad` by then."""
        if (reduction := self._open) is None:
            return
        if not self._paced:
            if reduction.expected is None:
                trained = {each for each in reduction.parameters if each.requires_grad}
                reduction.in_graph = set(filter(_is_in_graph, trained))
                reduction.expected = reduction.in_graph | (trained & self._hidden)
            reduction.expected.add(parameter)
            while reduction.waiting and reduction.expected.isdisjoint(reduction.waiting[0].parameters):
                self._launch_next(reduction)
            reduction.expected.discard(parameter)
        reduction.arrived.add(parameter)
        if (stream := self._current_stream()) is not None and stream != reduction.stream:
            reduction.side_streams[parameter] = stream

    def reach(self, position: int) -> None:
        """Launch the buckets whose parameters are all at this position or later."""
        if (reduction := self._open) is not None:
            while reduction.waiting and self._position_of(reduction.waiting[0]) >= position:
                self._launch_next(reduction)

    def launch_rest(self) -> None:
        """Call it after the pass, and before anything that waits for a rank that may be waiting for these."""
        self.reach(0)

    def _launch_next(self, reduction: _Reduction) -> None:
        bucket = reduction.waiting.popleft()
        reduction.launched.append(bucket)
        if reduction.stream is None:
            bucket.launch(take=not reduction.dropped)
            return
        for parameter in reduction.side_streams.keys() & set(bucket.parameters):
            reduction.stream.wait_stream(reduction.side_streams[parameter])
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad.record_stream(reduction.stream)
        with reduction.stream:
            bucket.launch(take=not reduction.dropped)

    def before_forward(self) -> None:
        """A reduction that is still open belongs to a backward pass that raised an error."""
        if self._open is not None and self._open.launched and current_backward_id() < 0:
            self._open.interrupted = True

    def before_zero_grad(self, parameters: Sequence[torch.Tensor]) -> None:
        if self._open is not None and not set(parameters).isdisjoint(self._open.parameters):
            self._open.dropped = True

    def finish(self, groups: Mapping[ParallelGroup, list[torch.Tensor]]) -> None:
        """Average the gradients of each group's parameters over it. Those that no peer has stay None.

        All ranks must call it. The groups must include all of `parameters`.
        """
        self.launch_rest()
        reduction, self._open = self._open, None
        sound = [self._finish_group(peers, members, reduction) for peers, members in groups.items()]
        if not all(sound):
            raise RuntimeError(
                "A backward pass failed while its gradients were being averaged, and the ranks went on without "
                "dropping them. After such an error, call optimizer.zero_grad() on all ranks."
            )

    def _finish_group(self, peers: ParallelGroup, members: list[torch.Tensor], reduction: _Reduction | None) -> bool:
        """Returns False if the buckets hold gradients that the script may have meant to drop, beside others."""
        if reduction is None or not any(self._groups.get(parameter) is peers for parameter in members):
            gradients.average_where_any(members, [p.grad is not None for p in members], self._device, peers)
            return True
        buckets = [bucket for bucket in reduction.launched if bucket.peers is peers]
        taken = set() if reduction.dropped else {parameter for bucket in buckets for parameter in bucket.taken}
        flags = [reduction.dropped or reduction.interrupted, not reduction.dropped]
        flags += [flag for p in members for flag in (p in taken, p.grad is not None, p.requires_grad)]
        usual = [False, True, *(flag for p in members for flag in (p in self._trained, False, p in self._trained))]
        self._has_seen_hidden |= not self._paced and not reduction.arrived <= reduction.in_graph
        check = self._irregular[peers]
        failed, kept, *agreed = check.any_rank(peers, flags, _too_late, usual, wait=self._has_seen_hidden)
        in_buckets, late, trained = (list(compress(members, agreed[kind::3])) for kind in range(3))
        self._trained = self._trained.difference(members).union(trained)
        gradients.average(late, self._device, peers)
        used = set(in_buckets)
        self._hidden = self._hidden.difference(members) | (reduction.arrived - reduction.in_graph)
        for bucket in buckets:
            bucket.add_to_gradients(used)
        return not (failed and kept)


def _too_late() -> str:
    return (
        f"On rank {distributed.rank()} alone, a backward pass failed, a parameter was unfrozen, or a gradient came "
        "after its average had been taken, and the other ranks have gone on. Make the same passes on all ranks, and "
        "checkpoint activations with use_reentrant=False."
    )


def _is_in_graph(parameter: torch.Tensor) -> bool:
    """False also in a pass with `inputs`, where torch may refuse to say."""
    return accumulates_all_gradients() and will_run(get_gradient_edge(parameter).node)


class ReducingEngine(Engine):
    """An engine that leaves the averaging of its gradients to a `Reducer`."""

    reducer: Reducer

    def leaves_gradients_local(self) -> bool:
        return True

    def has_collectives(self) -> bool:
        """Whether data peers talk to each other in the model's backward pass."""
        return any(isinstance(layer, nn.SyncBatchNorm | HostSyncBatchNorm) for layer in self.module.modules())

    def can_overlap(self) -> bool:
        """Whether buckets can be launched in the same order with any such collectives on all ranks."""
        return not self.has_collectives()

    def after_backward(self, parameters: list[torch.Tensor]) -> None:
        self.finish_gradients(parameters, after_pass=True)

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        self.finish_gradients(parameters, after_pass=False)

    def finish_gradients(self, parameters: list[torch.Tensor], *, after_pass: bool) -> None:
        raise NotImplementedError

    def begin_reduction(self, parameters: list[torch.Tensor]) -> None:
        self.reducer.begin(parameters)

    def before_zero_grad(self, parameters: list[torch.Tensor], set_to_none: bool) -> None:
        self.reducer.before_zero_grad(parameters)
