"""How long a background save blocks training, and how much it slows the steps beside it: Booster and DCP."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks import harness
from benchmarks.contenders import DCP
from benchmarks.harness import Subject, measure, scratch
from booster.checkpoint_io.api.process import PROCESS

Start = Callable[[Path], Callable[[], object]]
"""Begins a save, and returns a function that waits for it."""


def contenders(subject: Subject) -> dict[str, Start]:
    booster, peer = subject.booster, DCP(subject)
    group = dist.new_group(backend="gloo")  # DCP's thread must not share a group with training
    stager = DefaultStager(StagingOptions(booster.device.type != "cpu", False, False, False))

    def ours(use_async: Any, folder: Path) -> Callable[[], object]:
        booster.save_checkpoint(folder, {"model": subject.model, "optimizer": subject.optimizer}, use_async=use_async)
        return booster.wait

    def theirs(**options: object) -> Start:
        return lambda folder: dcp.async_save(peer.state(), checkpoint_id=folder, process_group=group, **options).result

    peers = {"dcp": theirs(), "dcp, reused stager": theirs(async_stager=stager)}
    own = {"booster, overlap": partial(ours, "overlap"), "booster": partial(ours, True)}
    return own | (peers if peer.applies() else {})


def one_round(start: Start, step: Callable[[], None], parent: Path, steps: int) -> dict[str, float]:
    def train() -> float:
        return measure(lambda: [step() for _ in range(steps)], collect=False).seconds

    with scratch(parent) as folder:
        alone, waits = train(), []
        stall = measure(lambda: waits.append(start(folder))).seconds
        began = time.perf_counter()
        beside = train()
        waits[0]()
        (late,) = harness.highest(time.perf_counter() - began - beside)
    return {"stall": stall, "alone": alone, "beside": beside, "late": late}


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=5)
    harness.add_state_options(parser)
    parser.add_argument("--steps", type=int, default=2, help="training steps to run beside each save")
    args = parser.parse_args()
    harness.become_ranks("benchmarks.background", args.ranks)
    results = {}
    for plugin in args.plugins:
        PROCESS.reset()  # so that each plugin's first save allocates its buffers
        subject = harness.trained_state(plugin, args.gigabytes)
        tokens = torch.zeros(1, 32, dtype=torch.long)
        step, starts = partial(harness.train_step, subject, tokens), contenders(subject)
        results[plugin] = samples = defaultdict(list)
        for turn in range(args.rounds + 1):
            for name in harness.rotated(list(starts), turn):
                samples[name].append(one_round(starts[name], step, args.folder, args.steps))
        rows = []
        for name in starts:
            first, *rounds = samples[name]
            ours, alone = samples["booster, overlap"][1:], median(r["alone"] for r in rounds)
            rows.append(
                [
                    name,
                    f"{median(r['stall'] for r in rounds):.3f} s",
                    f"{harness.ratio((o['stall'] for o in ours), (r['stall'] for r in rounds)):.2f}",
                    f"{first['stall']:.2f} s",
                    f"{median(r['stall'] + r['beside'] - r['alone'] for r in rounds):.2f} s on {alone:.2f} s",
                    f"{median(r['late'] for r in rounds):.2f} s",
                ]
            )
        header = [
            "",
            "stall",
            "overlap's / this",
            "first stall",
            f"added to {args.steps} steps in all",
            "still writing after",
        ]
        harness.print_table(
            f"{plugin}, {dist.get_world_size()} ranks, {subject.nbytes / 1e9:.2f} GB. Medians.", header, rows
        )
        del subject, step, starts
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
