"""Run the benchmarks one after another, and write all figures as JSON, with a chart of the comparison."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import chart, namespaces

CORE = ["--contenders", "booster", "disk", "dcp"]
RUNS = {
    "disk": ["checkpoint"],
    "colossalai": ["checkpoint", "--plugins=ddp", "--contenders", "booster", "colossalai"],
    "tmpfs": ["checkpoint", *CORE, "--no-warm", "--folder=/dev/shm", "--gigabytes=0.6"],
    "small": ["checkpoint", *CORE, "--small-tensors=20000", "--no-warm", "--plugins", "ddp", "zero3"],
    "large": ["checkpoint", *CORE, "--gigabytes=12", "--no-warm", "--plugins=zero3", "--rounds=1"],
    "bucket": ["bucket", "--gigabytes=0.6", "--plugins=zero3"],
    **{name: [name] for name in "reshard background hosts frozen scaling control startup step offload".split()},
    "activations": ["activations"],
    "memory": ["memory"],
    "recovery": ["recovery"],
}
ENVIRONMENTS = {"large": {"MALLOC_MMAP_THRESHOLD_": "131072"}}  # else glibc's heap doubles while the state is built


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), help="others keep their last results")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--colossalai", help="the Python of an environment that has it")
    parser.add_argument("--peers", help="the Python of an environment that has DLRover")
    parser.add_argument("--rounds", type=int, help="instead of each benchmark's own number")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    lacking = {"colossalai": not args.colossalai and "--colossalai", "bucket": not shutil.which("weed") and "weed"}
    lacking["control"] = not namespaces.is_possible() and "root, iproute2 and /dev/net/tun"
    failed = []
    for name in args.only:
        if lacking.get(name):
            print(f"Skipping {name}: it needs {lacking[name]}.", flush=True)
            continue
        module, *options = RUNS[name]
        options += [
            f"--json={args.out / name}.json",
            *[f"--rounds={args.rounds}"] * bool(args.rounds and name not in ("scaling", "large", "recovery")),
            *[f"--peers={args.peers}"] * bool(args.peers and name == "recovery"),
        ]
        print(f"\n== {name}", flush=True)
        command = [args.colossalai if name == "colossalai" else sys.executable, "-m", f"benchmarks.{module}", *options]
        failed += [name] * bool(subprocess.call(command, env=os.environ | ENVIRONMENTS.get(name, {})))
    runs = {name: json.loads(file.read_text()) for name in RUNS if (file := args.out / f"{name}.json").exists()}
    (args.out / "results.json").write_text(json.dumps(runs))
    if "disk" in runs:
        chart.draw({name: run["results"] for name, run in runs.items()}, args.out / "comparison.svg")
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
