"""Gemini's budget of host memory is this rank's share under the tightest limit, however the job was launched."""

import os

import pytest
import torch
import torch.distributed as dist

from booster import Booster
from booster.checkpoint_io.storage import host_memory
from booster.plugins.gemini import memory
from tests.ranks import run

GIB = 1 << 30
UNLIMITED = {1: 9223372036854771712, 2: "max"}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def make_group(folder, version, limit):
    """It uses 2 GiB, besides cached files."""
    name, stat = ("memory.max", "anon {0}\nfile {1}\nshmem {0}\n")
    if version == 1:
        name, stat = "memory.limit_in_bytes", "rss 0\ntotal_rss {0}\ntotal_cache {1}\ntotal_shmem {0}\n"
    write(folder / name, f"{UNLIMITED[version] if limit is None else limit * GIB}\n")
    write(folder / "memory.stat", stat.format(GIB, 5 * GIB))


def make_proc(proc, mount, version, root, group):
    """A host with 100 GiB free. Under version 1, the tree of version 2 is mounted too, and controls nothing."""
    mounts = f"30 25 0:26 {root} {mount} rw shared:4 - cgroup2 cgroup2 rw\n"
    groups = f"0::{group}\n"
    if version == 1:
        mounts = (
            f"29 25 0:25 / /nowhere rw - cgroup2 cgroup2 rw\n31 25 0:27 {root} {mount} rw - cgroup none rw,memory\n"
        )
        groups = f"5:cpu,cpuacct:/other\n4:memory:{group}\n0::/\n"
    write(proc / "self/mountinfo", mounts)
    write(proc / "self/cgroup", groups)
    write(proc / "self/status", "VmRSS:\t0 kB\n")
    write(proc / "meminfo", f"MemTotal: {200 << 20} kB\nMemAvailable: {100 << 20} kB\n")


def budget(folder):
    assert "LOCAL_WORLD_SIZE" not in os.environ
    host_memory.PROC = folder / f"proc{dist.get_rank()}"
    Booster("cpu", plugin="gemini_auto")
    return memory.budget_bytes(torch.device("cpu"), 1.0) / GIB if dist.get_rank() == 0 else None  # It asks no one now.


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("job_limit", "task_limit", "root", "expected"),
    [(None, None, "/", 50), (22, None, "/", 10), (22, 8, "/", 6), (22, 20, "/", 10), (22, None, "/docker/abc", 10)],
)
def test_the_budget_is_a_share_of_the_tightest_limit(tmp_path, version, job_limit, task_limit, root, expected):
    mount = tmp_path / "cgroup"
    make_group(mount / "job", version, job_limit)
    for rank in range(2):
        make_group(mount / f"job/step/task{rank}", version, task_limit)
        make_proc(tmp_path / f"proc{rank}", mount, version, root, f"{root.rstrip('/')}/job/step/task{rank}")
    assert run(2, budget, tmp_path)[0] == expected
