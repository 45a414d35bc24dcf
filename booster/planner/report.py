"""The result of a plan, as data and as text."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from booster.planner.sizes import format_size, unit_for

_COLUMNS = ("weights", "gradients", "optimizer", "activations", "buffers", "peak", "host")


@dataclass(frozen=True)
class Estimate:
    """A plugin's memory on the rank with the highest peak, in bytes."""

    plugin: str
    """What to pass to `Booster(plugin=...)`."""
    fits: bool
    global_batch_size: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    """The most at any time, with the batch, the logits and the temporaries of the passes."""
    buffers: int
    """The most at any time in gathered or half-precision weights, collectives' buffers and the step's temporaries."""
    peak: int
    """The most on the device. It is less than the sum, since the parts are largest at different times."""
    host: int
    """What the rank offloads to host memory."""


@dataclass(frozen=True)
class Plan:
    """Print it for the table. Sizes are in bytes."""

    model: str
    parameters: int
    trained_parameters: int
    devices: int
    devices_per_host: int
    memory: int
    budget: int
    """The memory without the headroom. A plugin fits if its peak is no higher."""
    batch: dict[str, list[int]]
    """The shapes of a replica's batch."""
    precision: str
    optimizer: str
    accumulate: bool
    checkpoint: int
    """The weights and the optimizer's state, which take the same room under every plugin."""
    checkpoint_weights: int
    estimates: list[Estimate]
    plugin: str | None
    """The recommended one, or None if none fits."""
    notes: list[str]

    def __str__(self) -> str:
        return "\n".join(lines(asdict(self)))


def lines(plan: dict[str, Any]) -> Iterator[str]:
    trained = f", {plan['trained_parameters']:,} trained" * (plan["trained_parameters"] != plan["parameters"])
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in plan["batch"].items() if shape)
    is_mixed = plan["precision"] != "fp32"
    precision = f"{plan['precision']} mixed precision with fp32 master weights" if is_mixed else "no mixed precision"
    yield f"Model:      {plan['model']}, {plan['parameters']:,} parameters{trained}"
    yield f"Devices:    {plan['devices']} of {format_size(plan['memory'])}, {plan['devices_per_host']} in a host"
    yield f"Batch:      {shapes} for each replica, {'with' if plan['accumulate'] else 'without'} gradient accumulation"
    yield f"Training:   {plan['optimizer']}, {precision}"
    yield f"Checkpoint: {format_size(plan['checkpoint'])}, or {format_size(plan['checkpoint_weights'])} for the weights"
    yield ""
    yield from _table(plan)
    yield ""
    yield (
        f"A plugin fits if its peak is at most {format_size(plan['budget'])}. The other "
        f"{1 - plan['budget'] / plan['memory']:.0%} are for the allocator and the kernels' workspace."
    )
    if plan["plugin"] is not None:
        precision = f', mixed_precision="{plan["precision"]}"' * is_mixed
        yield f'Use Booster(plugin="{plan["plugin"]}"{precision})'
    yield from plan["notes"]


def _table(plan: dict[str, Any]) -> Iterator[str]:
    name, unit = unit_for(min(plan["memory"], *(each["peak"] for each in plan["estimates"]), 1e9))
    rows = [[*_COLUMNS, "global batch", "fits", f"plugin ({name} for a rank)"]]
    for each in plan["estimates"]:
        sizes = [f"{each[column] / unit:.1f}" if each[column] else "-" for column in _COLUMNS]
        rows.append([*sizes, str(each["global_batch_size"]), "yes" if each["fits"] else "no", each["plugin"]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, plugin in rows:
        yield "  ".join([*map(str.rjust, cells, widths), plugin])
