"""What a killed rank costs under `booster run`, beside torchrun with disk checkpoints and DLRover, on 2 CPU ranks."""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path
from statistics import mean

from benchmarks import harness
from benchmarks.recovery import contenders, figures, job
from benchmarks.recovery.events import PHASES
from benchmarks.recovery.figures import Figures


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.recovery", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--contenders", nargs="+", choices=contenders.NAMES, default=contenders.NAMES)
    parser.add_argument("--peers", help="the Python of an environment that has DLRover")
    parser.add_argument("--kills", type=int, default=4, help="for each contender")
    parser.add_argument("--interval", type=float, default=60, help="seconds of training for each kill")
    parser.add_argument("--seed", type=int, default=0, help="of the kills' moments and ranks")
    parser.add_argument("--megabytes", type=float, default=200, help="of weights and AdamW state, roughly")
    parser.add_argument("--batch-size", type=int, default=2, help="sequences of 128 tokens, for each rank")
    # Young's rule puts the best interval at sqrt(2 * 0.5 s * 60 s), or 8 s, if a save costs half a second.
    parser.add_argument("--disk-every", type=int, default=8, help="steps between all contenders' disk checkpoints")
    parser.add_argument("--plain-steps", type=int, default=30, help="to time a step without any checkpoints")
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="on the disk to measure")
    parser.add_argument("--json", type=Path, help="also write every measurement to this file")
    args = parser.parse_args()
    if min(args.kills, args.batch_size, args.disk_every, args.plain_steps) < 1:
        parser.error("--kills, --batch-size, --disk-every and --plain-steps must be 1 or more")
    return args


def format_time(results: dict[str, Figures], name: str, field: str) -> str:
    """The mean and range of one time over a contender's kills, and how many times as long torchrun took."""
    seconds = {each: [getattr(recovery, field) for recovery in results[each].recoveries] for each in results}
    ours = seconds[name]
    text = f"{mean(ours):.2f} s ({min(ours):.2f} to {max(ours):.2f})"
    return f"{text}, {mean(seconds['torchrun']) / mean(ours):.1f}x" if "torchrun" in results else text


def print_tables(results: dict[str, Figures]) -> None:
    costs, starts, shares = [], [], []
    for name, result in results.items():
        repeated = [recovery.repeated_steps for recovery in result.recoveries]
        times = [format_time(results, name, field) for field in ("to_first_step", "to_failed_step")]
        costs.append([name, *times, str(max(repeated)), f"{mean(repeated):.2f}"])
        phases = [mean(recovery.phases[phase] for recovery in result.recoveries) for phase in PHASES]
        starts.append([name, *map("{:.2f} s".format, phases)])
        totals = [str(result.new_steps), f"{result.elapsed:.1f} s", str(len(result.recoveries))]
        steps = map("{:.3f} s".format, (result.plain_step, result.step, result.checkpoint))
        shares.append([name, f"{result.share:.1%}", *totals, *steps])
    harness.print_table(
        "After SIGKILL to one rank: the mean, the range, and torchrun's mean over this one.",
        ["", "until the first step", "until the failed step", "most steps repeated", "mean steps repeated"],
        costs,
    )
    harness.print_table("The parts of a restart, on rank 0. Means.", ["", "until a new process", *PHASES[1:]], starts)
    harness.print_table(
        "The share of time spent on new steps. A plain step is one of a job without checkpoints or kills.",
        ["", "share", "new steps", "elapsed", "kills", "plain step", "step with checkpoint", "of which blocked"],
        shares,
    )


def main() -> None:
    args = parse_args()
    size = [f"--megabytes={args.megabytes}", f"--batch-size={args.batch_size}"]
    plain_steps: dict[tuple[str, ...], float] = {}
    results, logs, failed = {}, {}, []
    for name in args.contenders:
        if missing := contenders.missing_requirement(name, args.peers):
            print(f"Skipping {name}: it needs {missing}.", flush=True)
            continue
        print(f"Running {name}.", flush=True)
        command, plain = contenders.make_contender(name, args.disk_every, args.peers)
        try:
            if plain not in plain_steps:
                steps = figures.WARM_UP_STEPS + args.plain_steps + 1
                plain_steps[plain] = figures.plain_step_seconds(
                    job.run_undisturbed([*plain, *size], args.folder, steps)
                )
            logs[name] = job.run_with_kills([*command, *size], args.folder, args.kills, args.interval, args.seed)
        except job.JobError as error:
            print(f"{name} failed. {error}", file=sys.stderr, flush=True)
            failed.append(name)
            continue
        results[name] = figures.measure(logs[name], plain_steps[plain])
    if results:
        print_tables(results)
    harness.write_json(args.json, {name: {**asdict(results[name]), "events": logs[name]} for name in results})
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
