"""What a checkpoint in memory costs, beside one bare copy and hash of the same bytes."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from statistics import median

import torch
import torch.distributed as dist
from xxhash import xxh3_64_digest

from benchmarks import harness
from booster import CheckpointManager


def processor_and_elapsed(action: Callable[[], object]) -> list[float]:
    """The busiest rank's processor time, over all its threads, and the slowest rank's elapsed time."""
    harness.synchronise()
    processor, elapsed = time.process_time(), time.perf_counter()
    action()
    return harness.highest(time.process_time() - processor, time.perf_counter() - elapsed)


def bare_copy_and_hash(nbytes: int) -> Callable[[], object]:
    """One block of memory, into shared memory whose pages exist already. No checkpoint's bytes lie so well."""
    source = torch.randint(256, (nbytes,), dtype=torch.uint8)
    target = torch.zeros(nbytes, dtype=torch.uint8).share_memory_()
    return lambda: xxh3_64_digest(target.copy_(source).numpy())


def compare(plugin: str, gigabytes: float, folder: os.PathLike, rounds: int) -> tuple[int, dict[str, list]]:
    subject, steps, reports = harness.trained_state(plugin, gigabytes), count(1), []
    subject.booster.add_checkpoint_callbacks(on_report=reports.append)
    state, samples = {"model": subject.model, "optimizer": subject.optimizer}, defaultdict(list)
    with CheckpointManager(subject.booster, folder, state, memory_every=1) as manager:
        for _ in range(2):  # Each buffer's first use allocates it.
            samples["first"].append(processor_and_elapsed(lambda: manager.maybe_save(next(steps))))
        share = reports[-1].bytes // dist.get_world_size()
        actions = {"booster": lambda: manager.maybe_save(next(steps)), "bare": bare_copy_and_hash(share)}
        for turn in range(rounds):
            for name in harness.rotated(list(actions), turn):
                samples[name].append(processor_and_elapsed(actions[name]))
    return share, samples


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=15)
    harness.add_state_options(parser)
    args = parser.parse_args()
    harness.become_ranks("benchmarks.memory", args.ranks)
    results, rows = {}, []
    for plugin in args.plugins:
        with harness.scratch(args.folder) as folder:
            share, samples = compare(plugin, args.gigabytes, folder, args.rounds)
        results[plugin] = samples
        ours, bare = ([processor for processor, _ in samples[name]] for name in ("booster", "bare"))
        blocked = median(elapsed for _, elapsed in samples["booster"])
        seconds = [median(ours), median(bare), blocked, samples["first"][0][1]]
        rows.append(
            [plugin, f"{share / 1e6:.0f} MB", f"{harness.ratio(ours, bare):.2f}", *map("{:.3f} s".format, seconds)]
        )
    header = ["", "a rank's share", "ratio", "processor time", "bare copy and hash", "blocked", "first time"]
    harness.print_table(f"A checkpoint in memory, on {dist.get_world_size()} ranks. Medians.", header, rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
