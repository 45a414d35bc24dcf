"""The chart of the comparison."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

LABELS = {
    "disk": "The bare disk",
    "booster": "Booster",
    "dcp": "DCP",
    "dcp+hf": "DCP + Hugging Face",
    "torch-checkpointing": "torch-checkpointing",
    "deepspeed": "DeepSpeed",
    "colossalai": "ColossalAI",
    "accelerate": "Accelerate",
    "torch.save": "torch.save",
    "safetensors": "safetensors",
}
COLOURS = {"booster": "#d9480f", "disk": "#ced4da"}
RUNS = ("colossalai", "peers", "plugins", "disk")
PLUGINS = ("ddp", "zero3", "deepspeed:stage=3")
PHASES = {"save": "Durable save", "cold load": "Load from the disk", "warm load": "Load from the page cache"}


def _relative_times(results: dict[str, Any], plugin: str, phase: str) -> dict[str, float]:
    """Each over Booster's in the same run."""
    times = {}
    for samples in (results[run][plugin] for run in RUNS if plugin in results.get(run, ())):
        for name, phases in samples.items():
            pairs = list(zip(phases.get(phase, ()), samples["booster"].get(phase, ()), strict=False))[1:]
            if pairs:
                times[name] = median(theirs[0] / ours[0] for theirs, ours in pairs)
    return {name: times[name] for name in LABELS if name in times}


def draw(results: dict[str, Any], path: Path) -> None:
    plugins = [plugin for plugin in PLUGINS if any(plugin in results.get(run, ()) for run in RUNS)]
    heights = [len(_relative_times(results, plugin, "save")) for plugin in plugins]
    figure = Figure(figsize=(10, 0.9 + 0.25 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(plugins), len(PHASES), sharex="col", sharey="row", squeeze=False, height_ratios=heights)
    for plugin, row in zip(plugins, grid, strict=True):
        for (phase, title), axes in zip(PHASES.items(), row, strict=True):
            times = dict.fromkeys(_relative_times(results, plugin, "save"), float("nan"))
            times |= _relative_times(results, plugin, phase)
            colours = [COLOURS.get(name, "#748ffc") for name in times]
            bars = axes.barh([LABELS[name] for name in times], list(times.values()), color=colours)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
            axes.set(
                title=title if plugin == plugins[0] else "", xticks=[], xmargin=0.15, ylim=(len(times) - 0.4, -0.6)
            )
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].set_ylabel(plugin.replace(":", "\n"), fontweight="bold")
    figure.supxlabel("Time over Booster's; shorter is better", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "booster"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
