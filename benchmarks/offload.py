"""Peak memory and step time with the optimizer's state on the disk, against `zero3`. Each runs in new processes."""

import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import median

import torch
import xxhash

from benchmarks import harness
from benchmarks.harness import measure, scratch
from booster.plugins.gemini.memory import return_freed_memory


def trial(plugin: str, args: Namespace) -> dict[str, object]:
    """Each phase's seconds, and the peak MiB of the hungriest rank. The phases do not give memory back in between."""
    if not args.default_malloc:
        return_freed_memory()  # gemini does this itself, and should not win by it
    subject = harness.boosted(plugin, harness.outline(args.millions * 1e6))
    booster, state = subject.booster, {"model": subject.model, "optimizer": subject.optimizer}
    tokens = torch.randint(100, (1, 32), generator=torch.Generator().manual_seed(booster.plugin.dp_rank))
    figures: dict[str, object] = {"parameters": subject.nbytes // 12}

    def phase(name: str, action: object, times: int = 1) -> None:
        samples = [(measure(action).seconds, *harness.highest(harness.status("VmHWM"))) for _ in range(times)]
        figures[name] = median(seconds for seconds, _ in samples), max(peak for _, peak in samples)

    def step() -> None:
        harness.train_step(subject, tokens)

    with scratch(args.folder) as folder:
        phase("step", step, args.rounds)
        phase("save", lambda: booster.save_checkpoint(folder, state))
        phase("load", lambda: booster.load_checkpoint(folder, state))
        phase("background save", lambda: booster.save_checkpoint(folder, state, use_async=True))
        phase("step beside it", lambda: (step(), booster.wait()))
        booster.load_checkpoint(folder, state)
        step()
    digest = xxhash.xxh3_64()
    for tensor in harness.tensors_of(subject, moments=False):
        digest.update(tensor.cpu().numpy())
    return {**figures, "weights": digest.hexdigest()}


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=5)
    parser.set_defaults(plugins=["zero3", "gemini:offload_disk_frac=1"])
    parser.add_argument("--millions", type=float, default=300, help="of parameters, at least")
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="for checkpoints and offloading")
    parser.add_argument("--default-malloc", action="store_true", help="count the holes in glibc's heap against zero3")
    args = parser.parse_args()
    if len(args.plugins) == 1:
        args.folder.mkdir(parents=True, exist_ok=True)
        tempfile.tempdir = str(args.folder.absolute())  # the default offload folder
        harness.become_ranks("benchmarks.offload", args.ranks)
        return harness.write_json(args.json, trial(args.plugins[0], args))
    results = {}
    for plugin in args.plugins:
        with tempfile.NamedTemporaryFile() as file:
            own = ["--plugins", plugin, "--json", file.name]
            subprocess.run([sys.executable, "-m", "benchmarks.offload", *sys.argv[1:], *own], check=True)
            results[plugin] = json.load(file)["results"]
    first = results[args.plugins[0]]
    phases = [name for name, value in first.items() if isinstance(value, list)]

    def cell(seconds: float, peak: float, phase: str) -> str:
        return f"{seconds:.2f} s, {peak:.0f} MiB ({peak / first[phase][1] - 1:+.0%})"

    rows = [[phase, *(cell(*result[phase], phase) for result in results.values())] for phase in phases]
    rows.append(
        ["rank 0's weights", *("same" if r["weights"] == first["weights"] else "DIFFER" for r in results.values())]
    )
    harness.print_table(f"{first['parameters'] / 1e6:.0f}M parameters, {args.ranks} ranks.", ["", *results], rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
