"""The connections under all control messages: few, shared, and independent of the host's name."""

import math
import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partialmethod
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks import control, namespaces
from benchmarks.simulated_network import SimulatedJob
from booster import CheckpointManager, CheckpointTimeoutError, launch_from_torch
from booster.checkpoint_io import CheckpointIO
from booster.checkpoint_io.distributed.rendezvous import Rendezvous
from booster.plugins import distributed
from tests.ranks import FORKSERVER, run
from tests.splitting import job
from tests.training import assert_same, rank, start


@pytest.mark.parametrize("size", [1, 2, 3, 13, 64, 100, 4096])
def test_an_agreement_takes_logarithmic_hops_and_two_messages_a_rank(size):
    simulated = SimulatedJob(size)
    assert simulated.agree(lambda rank: rank, range(size)) == list(range(size))
    totals = simulated.totals()
    assert totals["messages"] == 2 * (size - 1)
    assert totals["hops"] == 2 * math.floor(math.log2(size))
    assert totals["connections"] == math.ceil(math.log2(size))


def sockets_of_a_managed_run(folder):
    before = control.sockets()
    trained = start("ddp").train(2)
    with CheckpointManager(trained.booster, folder / "run", trained.state, mirror=folder / "mirror") as manager:
        manager.maybe_save(1)
        manager.save(2)
        manager.wait()
        manager.resume()
        return control.sockets() - before


def test_checks_saves_and_mirrors_share_one_socket_for_each_neighbour(tmp_path):
    """Each rank also listens on three: one for these, and one each for the tensors of saves and of the mirror."""
    assert run(8, sockets_of_a_managed_run, tmp_path) == [3 + links for links in (3, 1, 2, 1, 3, 1, 2, 1)]


def messages_of_all_sizes():
    sizes = [0, *range((64 << 10) - 200, (64 << 10) + 1, 7), 5 << 20]
    return all(distributed.all_gather_object(bytes([rank()]) * n) == [b"\0" * n, b"\1" * n] for n in sizes)


def test_messages_around_the_size_of_a_frame_arrive_whole():
    assert run(2, messages_of_all_sizes) == [True, True]


def test_a_rank_that_waits_to_join_does_not_poll(monkeypatch):
    """However many ranks there are, and however late the last is."""
    calls = Counter()

    def counted(store, method, *args):
        calls[threading.get_ident()] += 1
        return method(store, *args)

    for name in "add append check compare_set get multi_set set wait".split():
        monkeypatch.setattr(dist.Store, name, partialmethod(counted, getattr(dist.Store, name)))

    def join(store, number, size):
        threading.Event().wait(0.5 * (number == size - 1))
        calls[threading.get_ident()] = 0
        assert Rendezvous(store, number, size).wait(60) is None
        return calls[threading.get_ident()]

    for size in (3, 64):
        with ThreadPoolExecutor(size) as pool:
            counts = list(pool.map(join, [dist.HashStore()] * size, range(size), [size] * size))
        assert min(counts) > 0 and max(counts[1:]) <= 9


def absent_in_the_middle(folder):
    io = CheckpointIO()
    io.session.connect("first")
    io.timeout = 1
    if rank() not in (2, 4):  # Ranks 3 and 5 are below them in the tree.
        with pytest.raises(CheckpointTimeoutError, match=r"waited 1 s for ranks 2, 4\. "):
            io.save_model(torch.nn.Identity(), folder / "model.safetensors")
    dist.barrier()
    io.timeout = 60
    io.session.connect("last")


def test_absent_ranks_are_named_wherever_they_are_in_the_tree(tmp_path):
    run(6, absent_in_the_middle, tmp_path)


def on_a_host(folder):
    launch_from_torch(verbose=False)
    trained = start("zero3").train(2)
    trained.save(folder)
    assert_same(start("zero3", seed=3).load(folder).values(), trained.values())
    return os.environ["GLOO_SOCKET_IFNAME"]


@pytest.mark.skipif(not namespaces.is_possible(), reason="needs root and iproute2, for network namespaces")
def test_hosts_whose_own_names_resolve_to_loopback(tmp_path):
    assert namespaces.run(FORKSERVER, 3, 0.001, on_a_host, tmp_path) == ["wire"] * 3


EXITING = """
import sys, torch, torch.distributed as dist
from booster.checkpoint_io import CheckpointIO
for job in range(2):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store{job}", rank=int(sys.argv[2]), world_size=2)
    torch.manual_seed(0)
    CheckpointIO().save_model(torch.nn.Linear(2, 2), f"{sys.argv[1]}/{job}", shard=True, use_async=True)
    dist.destroy_process_group()
"""


def test_a_process_with_a_store_in_a_file_changes_jobs_and_exits_cleanly_during_a_save(tmp_path):
    ranks = [subprocess.Popen([sys.executable, "-c", EXITING, tmp_path, r], stderr=subprocess.PIPE) for r in "01"]
    assert [(each.communicate(timeout=120)[1], each.returncode) for each in ranks] == [(b"", 0)] * 2
    assert all((tmp_path / job / "model.safetensors.index.json").exists() for job in "01")


def backends_of_new_groups():
    with mock.patch.object(dist.distributed_c10d, "new_group", side_effect=dist.new_group) as new_group:
        job("hybrid:pp_size=3", "gpt2").train(1)  # Its tied embedding needs a group without the middle stage.
    return {call.kwargs.get("backend") for call in new_group.call_args_list}


def test_subgroups_use_the_jobs_own_backend():
    """With a device_id, ranks outside a new group wait for an NCCL split, which those in a gloo group never make."""
    assert run(3, backends_of_new_groups) == [{None}] * 3


def sockets_beside_another_backend():
    """The job is launched as for an accelerator, of which only the gloo half is then made."""
    init = dist.init_process_group
    with (
        mock.patch.object(dist, "get_default_backend_for_device", return_value="nccl"),
        mock.patch.object(dist, "init_process_group", lambda _, **options: init("gloo", **options)),
    ):
        before = control.sockets()
        distributed.init_process_group(device=torch.device("cuda", 0))
    opened, total = control.sockets() - before, torch.ones(1)
    dist.barrier()
    dist.all_reduce(total)
    return opened, total.item()


def test_torchs_gloo_group_beside_an_accelerators_connects_only_when_used():
    outcomes = run(6, sockets_beside_another_backend, launch=False)
    assert {total for _, total in outcomes} == {6} and min(opened for opened, _ in outcomes) == 2  # One is the store's.
