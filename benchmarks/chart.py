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
    "deepspeed": "DeepSpeed",
    "colossalai": "ColossalAI",
    "accelerate": "Accelerate",
    "torch.save": "torch.save",
    "safetensors": "safetensors",
}
COLOURS = {"booster": "#d9480f", "disk": "#ced4da"}
PLUGINS = ("ddp", "zero3", "deepspeed:stage=3")
PHASES = {"save": "Durable save", "cold load": "Load from the disk", "warm load": "Load from the page cache"}


def _relative_times(results: dict[str, Any], plugin: str, phase: str) -> dict[str, float]:
    """Each over Booster's in the same run. ColossalAI has a run of its own."""
    times = {}
    for samples in (results[run][plugin] for run in ("colossalai", "disk") if plugin in results.get(run, ())):
        for name, phases in samples.items():
            pairs = list(zip(phases[phase], samples["booster"][phase], strict=True))[1:]
            times[name] = median(theirs[0] / ours[0] for theirs, ours in pairs)
    return {name: times[name] for name in LABELS if name in times}


def draw(results: dict[str, Any], path: Path) -> None:
    plugins = [plugin for plugin in PLUGINS if plugin in results["disk"]]
    heights = [len(_relative_times(results, plugin, "save")) for plugin in plugins]
    figure = Figure(figsize=(10, 0.9 + 0.25 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(plugins), len(PHASES), sharex="col", sharey="row", squeeze=False, height_ratios=heights)
    for plugin, row in zip(plugins, grid, strict=True):
        for (phase, title), axes in zip(PHASES.items(), row, strict=True):
            times = _relative_times(results, plugin, phase)
            widths = [float("nan") if (name, phase) == ("disk", "warm load") else time for name, time in times.items()]
            bars = axes.barh([LABELS[name] for name in times], widths, color=[COLOURS.get(n, "#748ffc") for n in times])
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
            axes.set(
                title=title if plugin == plugins[0] else "", xticks=[], xmargin=0.15, ylim=(len(times) - 0.4, -0.6)
            )
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].set_ylabel(plugin.replace(":", "\n"), fontweight="bold")
    figure.supxlabel("Time over Booster's; shorter is better", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "booster"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
