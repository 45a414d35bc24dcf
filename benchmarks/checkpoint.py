"""Durable save, three kinds of load, and extra memory: Booster and its peers, interleaved in one run."""

import gc
import os
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import harness
from benchmarks.contenders import CONTENDERS, Contender, Disk
from benchmarks.harness import Sample, Subject, measure, scratch

LOADS = {"next": "next load", "warm": "warm load", "cold": "cold load"}
"""The next load follows the contender's own save, with whatever that has left in the page cache."""
PHASES = ("save", *reversed(LOADS.values()))


def set_cache(folder: Path, *, warm: bool) -> None:
    harness.synchronise()
    if dist.get_rank() == 0:
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb", buffering=0) as file:
                while warm and file.read(8 << 20):
                    pass
                if not warm:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def marks(tensor: torch.Tensor) -> torch.Tensor:
    """Elements from all over a tensor."""
    return tensor[(slice(None, None, 37),) * tensor.ndim]


def checked_load(contender: Contender, folder: Any, *, trim: bool) -> Sample:
    expected = [marks(tensor).clone() for tensor in contender.tensors()]
    for tensor in contender.tensors():
        marks(tensor).fill_(7)
    sample = measure(lambda: contender.load(folder), trim=trim)
    for tensor, values in zip(contender.tensors(), expected, strict=True):
        if not torch.equal(marks(tensor), values):
            raise RuntimeError(f"{contender.name} did not restore what it saved.")
    return sample


def one_round(contender: Contender, parent: Path, *, trim: bool, loads: list[str]) -> dict[str, Sample]:
    with scratch(parent) as folder:
        samples = {"save": measure(lambda: contender.save(folder), trim=trim)}
        # Cold comes last, so that it starts from just-evicted pages for every contender. A virtual machine refills
        # those faster than long-idle ones, which would otherwise favour whoever writes through the page cache.
        for kind, phase in LOADS.items():
            if kind not in loads or (isinstance(contender, Disk) and kind != "cold"):
                continue
            if kind != "next":
                set_cache(folder, warm=kind == "warm")
            samples[phase] = checked_load(contender, folder, trim=trim)
    return samples


def report(plugin: str, subject: Subject, samples: dict[str, dict[str, list[Sample]]]) -> None:
    def seconds(name: str, phase: str) -> list[float]:
        return [sample.seconds for sample in samples[name][phase][1:]]

    def cell(name: str, phase: str) -> str:
        if not samples[name][phase]:
            return ""
        text = f"{median(seconds(name, phase)):.2f} s"
        if name == "booster" or "booster" not in samples:
            return text
        return f"{text} ({harness.ratio(seconds(name, phase), seconds('booster', phase)):.2f}x)"

    def memory(name: str, *phases: str) -> str:
        return f"{max((sample.extra_mib for phase in phases for sample in samples[name][phase]), default=0):.0f}"

    harness.print_table(
        f"{plugin}, {dist.get_world_size()} ranks, {subject.nbytes / 1e9:.2f} GB on {subject.booster.device.type}. "
        "Medians; in brackets, how many times as fast Booster is.",
        ["", *PHASES, "MiB to save", "MiB to load"],
        ([name, *(cell(name, p) for p in PHASES), memory(name, "save"), memory(name, *PHASES[1:])] for name in samples),
    )


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=7)
    harness.add_state_options(parser)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--small-tensors", type=int, help="a state of this many tensors of 4 KiB, in place of --gigabytes"
    )
    parser.add_argument("--loads", nargs="*", choices=LOADS, default=list(LOADS), help="the kinds to measure")
    others = ["deepspeed:stage=2", "deepspeed:stage=3", "gemini:offload_disk_frac=1"]
    parser.set_defaults(plugins=["ddp", "zero3", *others, "hybrid:tp_size=2", "hybrid:pp_size=2", "moe:ep_size=2"])
    args = parser.parse_args()
    harness.become_ranks("benchmarks.checkpoint", args.ranks)
    results = {}
    for plugin in args.plugins:
        model = harness.Fragments(args.small_tensors) if args.small_tensors else None
        subject = harness.trained_state(plugin, args.gigabytes, model)
        contenders = [each for name in args.contenders if (each := CONTENDERS[name](subject)).applies()]
        results[plugin] = samples = {contender.name: defaultdict(list) for contender in contenders}
        for turn in range(args.rounds + 1):
            for contender in harness.rotated(contenders, turn):
                for phase, sample in one_round(contender, args.folder, trim=turn == 0, loads=args.loads).items():
                    samples[contender.name][phase].append(sample)
            gc.freeze()  # This shortens the collection before each measurement.
        gc.unfreeze()
        report(plugin, subject, samples)
        del model, subject, contenders, contender
        gc.collect()
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
