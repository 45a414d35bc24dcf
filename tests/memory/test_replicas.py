"""Losing a whole host, with its memory and perhaps its disk."""

import os
import re
import shutil
import signal
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from booster.checkpoint_io.memory import replication
from booster.checkpoint_io.memory.hosts import Hosts
from booster.checkpoint_io.memory.slot import read_share
from tests.memory.jobs import attempt, held
from tests.memory.test_resuming import NOISY, survive
from tests.ranks import run
from tests.training import assert_same, flip, rank


def lose(folder, host):
    for part in folder.glob(f"*-{host}"):
        shutil.rmtree(part)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.integers(0, 3))
def test_each_replica_is_on_another_host_and_both_ends_agree(names, replicas):
    hosts, ranks = Hosts([names.index(name) for name in names], replicas), range(len(names))
    for source in ranks:
        places = {names[each] for each in (source, *hosts.keepers(source))}
        assert len(places) == 1 + len(hosts.keepers(source)) == min(1 + replicas, len(set(names)))
        kept = [other for each in hosts.beside(source) for other in (each, *hosts.kept_by(each))]
        assert Counter(kept) == Counter(hosts.shares_on_host(source))
    sent = Counter((source, keeper) for source in ranks for keeper in hosts.keepers(source))
    assert sent == Counter((source, keeper) for keeper in ranks for source in hosts.kept_by(keeper))


def test_hosts_are_replaced_one_after_another_and_no_disk_is_needed(tmp_path):
    options = {"net": NOISY, "own_disks": True, "memory_replicas": 1}
    expected = attempt(2, tmp_path / "plain", "zero3", 7, net=NOISY, memory_every=None).at_end
    attempt(2, tmp_path, "zero3", 3, hosts="ab", every_steps=2, **options)
    lose(tmp_path, "a")
    assert attempt(2, tmp_path, "zero3", 5, hosts="bc", seed=1, **options).resumed == 3
    lose(tmp_path, "b")  # No disk that is left has heard of step 2.
    last = attempt(2, tmp_path, "zero3", 7, hosts="dc", seed=2, fails=False, **options)
    assert (last.resumed, last.warnings, held(tmp_path)) == (5, [], [])
    assert_same(last.at_end, expected)


@pytest.mark.parametrize(
    ("hosts", "replicas", "lost", "left"),
    [("aabc", 1, "a", "cb"), pytest.param("abc", 2, "ab", "c", marks=pytest.mark.slow)],
)
def test_the_hosts_that_are_left_go_on(tmp_path, hosts, replicas, lost, left):
    failed = attempt(len(hosts), tmp_path, "zero3", 3, hosts=hosts, memory_replicas=replicas, use_async="overlap")
    assert len(held(tmp_path, "record")) == 2 * (1 + replicas) * len(hosts)
    for host in lost:
        lose(tmp_path, host)
    resumed = attempt(len(left), tmp_path, "ddp", 5, hosts=left, memory_replicas=1, seed=1)
    assert resumed.resumed == 3
    assert_same(resumed.at_resume, failed.at_end)


def test_without_replicas_hosts_read_from_each_other_and_a_lost_one_means_the_disk(tmp_path):
    failed = attempt(2, tmp_path, "ddp", 3, hosts="ab", every_steps=2)
    assert_same(attempt(2, tmp_path, "ddp", 3, hosts="ba").at_resume, failed.at_end)
    lose(tmp_path, "b")
    resumed = attempt(1, tmp_path, "ddp", 3)
    assert resumed.resumed == 2 and re.search("lacks the share of rank 1.*goes on from step 2", resumed.warnings[0])


def stop(step, manager):
    manager.request_stop()


def test_a_host_that_is_preempted_with_its_disk_leaves_its_replicas(tmp_path):
    options = {"own_disks": True, "memory_replicas": 1, "fails": False}
    stopped = attempt(2, tmp_path, "zero3", 1, hosts="ab", before=stop, **options)
    lose(tmp_path, "a")
    assert_same(attempt(1, tmp_path, "ddp", 1, hosts="b", **options).at_resume, stopped.at_end)
    assert not held(tmp_path)


def test_a_damaged_share_is_read_from_its_replica(tmp_path):
    failed = attempt(2, tmp_path, "zero3", 3, hosts="ab", memory_replicas=1)
    for record in held(tmp_path, "record"):
        if not read_share(record.parent).is_replica:
            flip(record.with_name("1.safetensors"))
    resumed = attempt(2, tmp_path, "zero3", 3, hosts="ab", memory_replicas=1)
    assert (resumed.resumed, resumed.warnings) == (3, [])
    assert_same(resumed.at_resume, failed.at_end)


def killed_while_sending(step, manager):
    """Step 4 is due on the disk, which is given time to commit it if it is so inclined."""

    def die_later(slot):
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    manager.wait()
    if step == 4 and rank() == 1:
        replication._parts = die_later


def test_a_host_that_is_lost_while_it_sends_costs_one_step(tmp_path):
    options = {"own_disks": True, "memory_replicas": 1, "every_steps": 4}
    run(2, survive, tmp_path, "zero3", 9, hosts="ab", before=killed_while_sending, may_die=True, **options)
    lose(tmp_path, "b")
    assert attempt(1, tmp_path, "ddp", 3, **options).resumed == 3
