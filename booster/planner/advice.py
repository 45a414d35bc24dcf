"""Which plugin to take, and what to do if none fits."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from booster.planner.candidates import RECOMPUTE
from booster.planner.report import Estimate
from booster.planner.search import Search
from booster.planner.sizes import format_size

_MOST_DEVICES = 1 << 12


def recommend(estimates: list[Estimate]) -> Estimate | None:
    """The simplest that fits. Computing blocks again comes before splitting the model, and offloading last."""

    def effort(each: Estimate) -> tuple[bool, bool, bool]:
        return bool(each.host), each.plugin.startswith(("hybrid", "moe")), RECOMPUTE in each.plugin

    return min((each for each in estimates if each.fits), key=effort, default=None)


def what_would_help(search: Search, estimates: list[Estimate], best: Estimate | None) -> Iterator[str]:
    if best is None:
        yield from _remedies(search, estimates)
    elif best.host:
        yield (
            f"It needs {format_size(best.host * search.devices_per_host)} of memory on each host, and offloading is "
            "slow. offload_disk_frac moves optimizer state on to a disk."
        )
    elif best.plugin.startswith("moe"):
        yield "That assumes routers which spread tokens evenly. A rank whose experts are popular needs more."
    if best is None or best.host:
        plugin, host = f"zero3:{RECOMPUTE}", search.devices_per_host
        counts = range(search.devices + host, _MOST_DEVICES, host)
        first = bisect_left(counts, True, key=lambda count: replace(search, devices=count).estimate(plugin).fits)
        if first < len(counts):
            yield f"On {counts[first]} devices, {plugin} would fit."


def _remedies(search: Search, estimates: list[Estimate]) -> Iterator[str]:
    workload, budget = search.workload, search.budget
    least = min(estimates, key=lambda each: each.peak)
    yield (
        f"Nothing fits. The lowest peak is {format_size(least.peak)}, which is {format_size(least.peak - budget)} too "
        f"much, under {least.plugin}. These would help:"
    )
    state = least.weights + least.gradients + least.optimizer
    shorter = "a smaller batch, with gradient accumulation" if workload.batch_size > 1 else "shorter or smaller samples"
    remedies = [
        (least.activations, f"{shorter}, as activations"),
        (state, "more devices, or LoRA, as weights, gradients and optimizer state"),
        (least.buffers, "larger devices, or LoRA, as gathered weights and other buffers"),
    ]
    for size, remedy in sorted(remedies, reverse=True):
        if size > least.peak / 10:
            yield f"  - {remedy} take {format_size(size)}"
    if workload.dtype.itemsize > 2:
        yield "  - bf16 mixed precision, which shrinks activations and gathered weights"
