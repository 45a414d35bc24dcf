"""A short comparison with DCP on this machine's GPUs: durable save, cold load, and a background save's stall."""

import os
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from benchmarks import background, checkpoint, harness
from benchmarks.contenders import DCP, Ours
from benchmarks.harness import Subject, measure, scratch

ROWS = {
    "save": ("booster save", "dcp save"),
    "cold load": ("booster cold load", "dcp cold load"),
    "stall, use_async=True": ("booster stall", "dcp, reused stager stall"),
    'stall, use_async="overlap"': ("booster, overlap stall", "dcp, reused stager stall"),
}


def stall(start: background.Start, parent: Path) -> float:
    with scratch(parent) as folder:
        waits = []
        seconds = measure(lambda: waits.append(start(folder))).seconds
        waits[0]()
    return seconds


def compare(subject: Subject, parent: Path, rounds: int) -> dict[str, list[float]]:
    """The seconds of each round after the first, which allocates buffers and makes plans."""
    starts = {name: start for name, start in background.contenders(subject).items() if name != "dcp"}
    seconds = defaultdict(list)
    for turn in range(rounds + 1):
        for contender in harness.rotated([Ours(subject), DCP(subject)], turn):
            for phase, sample in checkpoint.one_round(contender, parent, trim=False, loads=["cold"]).items():
                seconds[f"{contender.name} {phase}"].append(sample.seconds)
        for name in harness.rotated(list(starts), turn):
            seconds[f"{name} stall"].append(stall(starts[name], parent))
    return {name: each[1:] for name, each in seconds.items()}


def report(plugin: str, subject: Subject, seconds: dict[str, list[float]]) -> None:
    device = subject.booster.device
    where = "a SIMULATED device, whose times say nothing of a GPU's"
    if device.type == "cuda":
        where = torch.cuda.get_device_name(device)
    rows = []
    for row, names in ROWS.items():
        ours, theirs = (seconds[name] for name in names)
        rows.append([row, f"{median(ours):.3f} s", f"{median(theirs):.3f} s", f"{harness.ratio(theirs, ours):.2f}"])
    title = f"{plugin}, {dist.get_world_size()} ranks, {subject.nbytes / 1e9:.2f} GB on {where}. Medians."
    harness.print_table(title, ["", "booster", "dcp", "dcp / booster"], rows)


def simulate() -> int:
    """Build the tests' accelerator in the launching process, and start it in the ranks. Returns its size."""
    from tests import accelerator

    accelerator.build.library()
    os.environ.setdefault("SIMULATED_DEVICES", "0,1")
    if "RANK" in os.environ and not accelerator.is_simulated():
        accelerator.start()
    return accelerator.device_count()


def main() -> None:
    gpus = torch.cuda.device_count()
    devices = gpus or simulate()
    parser = harness.make_parser(__doc__, rounds=3)
    harness.add_state_options(parser)
    parser.set_defaults(ranks=devices, gigabytes=0.6 if gpus else 0.05)
    args = parser.parse_args()
    harness.become_ranks("benchmarks.device", args.ranks)
    results = {}
    for plugin in args.plugins:
        subject = harness.trained_state(plugin, args.gigabytes)
        if not DCP(subject).applies():
            parser.error(f"DCP cannot save the plugin {plugin}. Choose from ddp, zero2 and zero3.")
        results[plugin] = compare(subject, args.folder, args.rounds)
        report(plugin, subject, results[plugin])
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
