"""Which plugin to take, and what to do if none fits."""

from collections.abc import Iterator

from booster.planner.candidates import RECOMPUTE
from booster.planner.report import Estimate
from booster.planner.sizes import format_size
from booster.planner.workload import Workload


def recommend(estimates: list[Estimate]) -> Estimate | None:
    """The simplest that fits. Computing blocks again comes before splitting the model, and offloading last."""

    def effort(each: Estimate) -> tuple[bool, bool, bool]:
        return bool(each.host), each.plugin.startswith(("hybrid", "moe")), RECOMPUTE in each.plugin

    return min((each for each in estimates if each.fits), key=effort, default=None)


def what_would_help(
    estimates: list[Estimate], best: Estimate | None, workload: Workload, budget: int, devices_per_host: int
) -> Iterator[str]:
    if best is not None:
        if best.host:
            yield (
                f"It needs {format_size(best.host * devices_per_host)} of memory on each host, and is slower than a "
                "plugin that fits without offloading. offload_disk_frac moves optimizer state on to a disk."
            )
        return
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
