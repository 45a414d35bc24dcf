"""Kill ranks, stop ranks and lose hosts at random moments, and compare the end with an uninterrupted run's."""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from benchmarks.faults.cluster import Cluster, Event
from booster import read_tensors

KINDS = {"kill": 7, "stop": 2, "lost host": 1}
"""Each with its share of the faults."""
_DURING_RESTART = 0.25
"""The share of kills and stops that hit a job that is still starting or resuming."""


def inject(cluster: Cluster, kind: str, since: int) -> int:
    """Wait for the attempt whose events begin at `since`, and fault it. Returns where those of the next begin."""

    def ranks_that_have(what: str) -> list[Event]:
        return [event for event in cluster.events[since:] if event.kind == what]

    # A second host may be lost only once the first one's replacement has its replicas, which the second step shows.
    is_early = kind != "lost host" and random.random() < _DURING_RESTART
    what, times = ("started", 1) if is_early else ("trained", 3)
    cluster.wait_until(lambda: len(ranks_that_have(what)) >= times * cluster.world_size)
    time.sleep(random.uniform(0, 0.5))
    if kind == "lost host":
        cluster.replace_host(random.randrange(len(cluster.hosts)))
    else:
        # The job may be in a restart of its own, after a start that was slow enough to look like a hang.
        number = signal.SIGKILL if kind == "kill" else signal.SIGSTOP
        cluster.wait_until(
            lambda: cluster.signal_rank(random.choice(ranks_that_have("started")[-cluster.world_size :]).pid, number)
        )
    return len(cluster.events)


def next_start(cluster: Cluster, position: int) -> int:
    """The failed attempt's other ranks may log a little more, before the next attempt starts."""
    cluster.wait_until(lambda: any(event.kind == "started" for event in cluster.events[position:]))
    return next(at for at, event in enumerate(cluster.events) if at >= position and event.kind == "started")


def steps_lost(events: list[Event]) -> Counter[int]:
    """How often a restart has lost each number of steps that some rank had finished."""
    lost, reached = Counter[int](), 0
    for event in events:
        if event.kind == "trained":
            reached = max(reached, event.step)
        elif event.kind == "resumed" and event.rank == 0 and reached:
            lost[reached - event.step] += 1
            reached = event.step
    return lost


def assert_equal_ends(faulted: Path, straight: Path) -> None:
    for part in ("model", "optimizer"):
        ours, expected = (read_tensors(folder / "end", part=part) for folder in (faulted, straight))
        if not expected or ours.keys() != expected.keys():
            sys.exit(f"FAILED: the {part} has other tensors than the uninterrupted run's.")
        for name, tensor in expected.items():
            if not torch.equal(ours[name], tensor):
                sys.exit(f"FAILED: the {part}'s {name} differs from the uninterrupted run's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--plugin", default="zero3", help="a name, which may carry options")
    parser.add_argument("--hosts", type=int, default=2, help="launchers")
    parser.add_argument("--ranks-per-host", type=int, default=1, help="processes")
    parser.add_argument("--faults", type=int, default=200, help="of all kinds, with at least one of each")
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="for the hosts' disks")
    parser.add_argument("--seed", type=int, default=0, help="of the faults' order and moments")
    args = parser.parse_args()
    random.seed(args.seed)
    kinds = [*KINDS, *random.choices(list(KINDS), list(KINDS.values()), k=max(0, args.faults - len(KINDS)))]
    random.shuffle(kinds)
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="faults-", dir=args.folder.absolute()) as folder:
        faulted, straight = Path(folder, "faulted"), Path(folder, "straight")
        with Cluster(faulted, args.plugin, args.hosts, args.ranks_per_host, "faulted") as cluster:
            since = 0
            for number, kind in enumerate(kinds, 1):
                since = next_start(cluster, inject(cluster, kind, since))
                if number % 10 == 0:
                    print(f"{number} faults; steps lost: {dict(steps_lost(cluster.events))}", flush=True)
            last_step = max(event.step for event in cluster.events) + 20
            cluster.finish(last_step)
            lost = steps_lost(cluster.events)
            if left := [path for host in cluster.hosts for path in host.memory.iterdir()]:
                sys.exit(f"FAILED: the job has left {left[0]}.")
        with Cluster(straight, args.plugin, 1, cluster.world_size, "straight") as uninterrupted:
            uninterrupted.finish(last_step)
        assert_equal_ends(faulted, straight)
    print(f"Bitwise equal to an uninterrupted run after {last_step} steps and these faults: {dict(Counter(kinds))}.")
    print(f"Restarts by the steps that they lost: {dict(sorted(lost.items()))}.")
    # A step counts as finished before its save has begun. Its replicas may still be on their way a step later.
    if max(lost) > 2:
        sys.exit("FAILED: a restart lost more steps than the memory tier allows.")


if __name__ == "__main__":
    main()
