"""A rank's memory in a training step: a traced pass, replayed with the state and the buffers of a plugin."""

from collections import defaultdict
from typing import NamedTuple

import torch

from booster.planner.engines import Meter, Replicated, Sharded, largest_bucket
from booster.planner.holdings import Holdings, holdings_of
from booster.planner.layout import Layout
from booster.planner.optimizers import OptimizerCost
from booster.planner.recorder import Span
from booster.planner.workload import Workload

_SENT_ALONE = 1 << 20


class RankMemory(NamedTuple):
    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    peak: int
    host: int


def estimate(workload: Workload, layout: Layout, optimizer: OptimizerCost, *, accumulate: bool) -> RankMemory:
    """That of the rank with the highest peak."""
    stages = holdings_of(workload, layout)
    spans = _spans_by_stage(workload.trace(layout), stages)
    model_buffers = sum(buffer.nbytes for buffer in workload.model.buffers())
    received = [0, *(next(span.input_bytes for span in own if span.block) for own in spans[1:])]
    ranks = []
    for number, holdings in enumerate(stages):
        meter = Meter(activations=workload.batch_bytes)
        # A stage has a buffer for each microbatch that it receives, and one for each gradient that comes back.
        edges = received[number : number + 2]
        meter.allocate(layout.microbatches * sum(edges))
        engine = (Sharded if layout.zero_stage > 1 else Replicated)(meter, holdings, layout)
        for _ in range(1 + accumulate):
            _run_batch(meter, engine, spans[number], layout.microbatches, len(stages) - number, sum(edges))
        ranks.append(_step(meter, holdings, layout, optimizer, model_buffers))
    return max(ranks, key=lambda rank: rank.peak)


def _spans_by_stage(spans: list[Span], stages: list[Holdings]) -> list[list[Span]]:
    """A stage ends with its last layer, except the last stage."""
    ends = [number + 1 for held in stages[:-1] for number, span in enumerate(spans) if span.block == held.layers[-1]]
    if len(ends) != len(stages) - 1:
        raise ValueError("The model does not call each of its layers once, so it cannot run as a pipeline.")
    return [spans[start:end] for start, end in zip([0, *ends], [*ends, len(spans)], strict=True)]


def _run_batch(
    meter: Meter, engine: Replicated | Sharded, spans: list[Span], microbatches: int, depth: int, handed_over: int
) -> None:
    """One forward and one backward pass alternate, once `depth` microbatches are under way."""
    under_way = min(depth, microbatches)
    costs = [cost for span in spans for cost in (span.forward, span.release, span.backward)]
    # What one stage allocates, another may free in a trace of the whole model.
    left_over, casts_left_over = sum(cost.activations for cost in costs), sum(cost.casts for cost in costs)
    for turn in range(min(microbatches, under_way + 1) + under_way - 1):  # Further microbatches add nothing new.
        if turn < min(microbatches, under_way + 1):
            meter.activations += handed_over
            engine.forward(spans)
            for span in spans:
                meter.spend(span.release)
        if turn >= under_way - 1:
            engine.backward(spans)
            meter.activations -= handed_over + left_over
            meter.buffers -= casts_left_over
    engine.finish()


def _step(meter: Meter, holdings: Holdings, layout: Layout, optimizer: OptimizerCost, model_buffers: int) -> RankMemory:
    on_device = [group for group in holdings.groups if not group.on_host]
    on_host = [group for group in holdings.groups if group.on_host]
    sizes_by_peers: dict[int, list[int]] = defaultdict(list)
    for group in on_device:
        sizes_by_peers[group.peers if layout.zero_stage == 1 else 1] += group.trained
    shares = {peers: _largest_share(sizes, peers) for peers, sizes in sizes_by_peers.items()}
    for peers in shares.keys() - {1}:  # After its step, a rank sends its small parameters in buckets.
        meter.touch(buffers=largest_bucket([size for size in shares[peers] if size < _SENT_ALONE]))
    updated = sum(map(sum, shares.values()))
    updated_on_host = sum(sum(group.trained) for group in on_host)
    # Gemini offloads the state of the first blocks, which are also those whose weights it offloads.
    offloaded = max(0, round(layout.host_state * (updated + updated_on_host)) - updated_on_host)
    at_once = updated if layout.window is None else min(updated, layout.window * torch.float32.itemsize)
    staged = min(offloaded, at_once * layout.windows_in_flight)
    meter.touch(buffers=at_once * optimizer.temporaries + staged * optimizer.state)
    weights = sum(group.weights for group in on_device) + model_buffers
    state = (updated - offloaded) * optimizer.state
    host = sum(group.weights for group in on_host) + updated_on_host + (updated_on_host + offloaded) * optimizer.state
    peak = weights + state + meter.peak
    return RankMemory(weights, meter.gradients, state, meter.most_activations, meter.most_buffers, peak, host)


def _largest_share(sizes: list[int], peers: int) -> list[int]:
    """ZeRO's stage 1 gives each parameter whole to the rank that has the least so far, the largest first."""
    loads = [0] * min(peers, len(sizes))
    shares: list[list[int]] = [[] for _ in loads]
    for size in sorted(sizes, reverse=True):
        owner = loads.index(min(loads))
        loads[owner] += size
        shares[owner].append(size)
    return max(shares, key=sum, default=[])
