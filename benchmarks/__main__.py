"""Run the benchmarks one after another, and write all figures as JSON, with a chart of the comparison."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import chart, namespaces

PEERS = "dcp+hf torch-checkpointing deepspeed accelerate torch.save safetensors"
DEEPSPEED = "deepspeed:stage=2 deepspeed:stage=3"
OTHER_PLUGINS = f"{DEEPSPEED} gemini:offload_disk_frac=1 hybrid:tp_size=2 hybrid:pp_size=2 moe:ep_size=2"
USUAL = {
    "disk": "checkpoint --plugins ddp zero3 --contenders booster disk loop dcp",
    "plugins": f"checkpoint --plugins {OTHER_PLUGINS} --contenders booster disk --loads cold",
    "peers": f"checkpoint --plugins ddp zero3 {DEEPSPEED} --contenders booster {PEERS} --rounds=3",
    "tmpfs": "checkpoint --contenders booster disk loop --loads --folder=/dev/shm --gigabytes=0.6",
    "frozen": "frozen --rounds=3",
    "startup": "startup",
}
LONG = {
    "colossalai": "checkpoint --plugins=ddp --contenders booster colossalai --rounds=3",
    "background": "background --rounds=3",
    "step": "step --rounds=30",
    "large": "checkpoint --plugins=zero3 --contenders booster disk --loads cold --gigabytes=12",
    "small": "checkpoint --plugins ddp zero3 --contenders booster dcp --loads cold --small-tensors=20000 --rounds=1",
    "bucket": "bucket --gigabytes=0.6 --plugins=zero3",
    "offload": "offload --rounds=3",
    "memory": "memory --plugins ddp zero3 hybrid:tp_size=2",
    **{name: name for name in ("activations", "scaling", "reshard", "hosts", "control", "recovery", "tools")},
}
RUNS = USUAL | LONG
ENVIRONMENTS = {"large": {"MALLOC_MMAP_THRESHOLD_": "131072"}}  # else glibc's heap doubles while the state is built


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, help="others keep their last results")
    parser.add_argument("--long", action="store_true", help=f"also run {', '.join(LONG)}")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--colossalai", help="the Python of an environment that has it")
    parser.add_argument("--peers", help="the Python of an environment that has DLRover")
    parser.add_argument("--rounds", type=int, help="instead of each benchmark's own number")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    lacking = {"colossalai": not args.colossalai and "--colossalai", "bucket": not shutil.which("weed") and "weed"}
    lacking["control"] = not namespaces.is_possible() and "root, iproute2 and /dev/net/tun"
    failed = []
    for name in args.only or (RUNS if args.long else USUAL):
        if lacking.get(name):
            print(f"Skipping {name}: it needs {lacking[name]}.", flush=True)
            continue
        module, *options = RUNS[name].split()
        options += [
            f"--json={args.out / name}.json",
            *[f"--rounds={args.rounds}"] * bool(args.rounds and name not in ("scaling", "recovery")),
            *[f"--peers={args.peers}"] * bool(args.peers and name == "recovery"),
        ]
        print(f"\n== {name}", flush=True)
        command = [args.colossalai if name == "colossalai" else sys.executable, "-m", f"benchmarks.{module}", *options]
        started = time.monotonic()
        failed += [name] * bool(subprocess.call(command, env=os.environ | ENVIRONMENTS.get(name, {})))
        print(f"{name} took {time.monotonic() - started:.0f} s.", flush=True)
    runs = {name: json.loads(file.read_text()) for name in RUNS if (file := args.out / f"{name}.json").exists()}
    (args.out / "results.json").write_text(json.dumps(runs))
    if "disk" in runs:
        chart.draw({name: run["results"] for name, run in runs.items()}, args.out / "comparison.svg")
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
