"""What control messages cost as ranks are added, on hosts in network namespaces whose packets are delayed.

Hops are a call's time over the delay of one packet. Sockets are those that a rank has beyond torch's own.
"""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import harness, namespaces
from booster import Booster, CheckpointManager, launch_from_torch
from booster.checkpoint_io.distributed.link import Links
from booster.plugins import distributed


def sockets() -> int:
    count = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += os.readlink(descriptor).startswith("socket")
    return count


def seconds_each(action: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def measure(folder: Path, rounds: int) -> dict[str, float]:
    launch_from_torch(verbose=False)
    ring = seconds_each(lambda: dist.all_reduce(torch.zeros(4)), rounds)
    before = sockets()
    booster, model = Booster("cpu", plugin="ddp"), nn.Linear(8, 8)
    model = booster.boost(model)[0]
    with CheckpointManager(booster, folder / "run", {"model": model}, mirror=folder / "mirror") as manager:
        manager.maybe_save(1)
        manager.save(1)
        manager.wait()
        own = sockets() - before
    with mock.patch.object(Links, "send", autospec=True, side_effect=Links.send) as send:
        check = seconds_each(lambda: distributed.all_reduce_max([1]), rounds)
    comm = booster.checkpoint_io.session.connect("benchmark")
    with comm.sharing_errors():
        agreement = seconds_each(comm.barrier, rounds)
    return {
        "ring": ring,
        "agreement": agreement,
        "check": check,
        "sockets": own,
        "sent": send.call_count / (rounds + 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8, 16])
    parser.add_argument("--delay", type=float, default=0.025, help="seconds for each packet")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write every measurement to this file")
    args, results = parser.parse_args(), {}
    if not namespaces.is_possible():
        raise SystemExit("It needs root, iproute2 and /dev/net/tun, to make network namespaces.")
    for size in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            fork = multiprocessing.get_context("fork")
            results[size] = namespaces.run(fork, size, args.delay, measure, Path(folder), args.rounds)
    rows = [
        [
            str(size),
            *(f"{median(each[key] for each in ranks) / args.delay:.1f}" for key in ("agreement", "check", "ring")),
            f"{sum(each['sent'] for each in ranks) / size:.1f}",
            str(max(each["sockets"] for each in ranks)),
        ]
        for size, ranks in results.items()
    ]
    header = ["ranks", "agreement", "check that waits", "gloo's all-reduce", "check's messages a rank", "most sockets"]
    harness.print_table(f"Hops of {args.delay * 1000:g} ms.", header, rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
