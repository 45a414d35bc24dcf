"""What a load reads, and how often: once for each host, and into new memory in place."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

from booster import Booster, CheckpointDamagedError, CheckpointError, CheckpointManager
from booster.checkpoint_io.distributed.host_windows import HostWindows
from booster.checkpoint_io.storage import posix
from booster.checkpoint_io.storage.direct_io import DirectReader
from booster.cli import main
from tests import faults
from tests.ranks import run
from tests.training import assert_same, flip, rank, values_of

WEIGHT_BYTES = 4 * 3072 * 2048


def boosted(plugin, seed, steps=0):
    torch.manual_seed(seed)
    booster, model = Booster("cpu", plugin=plugin), nn.Sequential(nn.Linear(3, 2048), nn.Linear(2048, 3072))
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), momentum=0.9))
    for _ in range(steps):
        booster.backward(model(torch.ones(3)).square().mean(), optimizer)
        optimizer.step()
    return booster, {"model": model, "optimizer": optimizer}


@pytest.fixture
def saved(tmp_path):
    booster, state = boosted("single", 0, steps=1)
    with CheckpointManager(booster, tmp_path, state) as manager:
        manager.save(1)
    return manager.path(1), values_of(**state)


def counting_reads():
    return mock.patch.object(DirectReader, "read", autospec=True, side_effect=DirectReader.read)


def load(folder, plugin, hosts="aaa", sandboxed=None, **environment):
    """Returns how many times this rank read the checkpoint's size, and what it loaded."""
    posix.host_id = lambda: hosts[rank()]
    os.environ |= environment
    DirectReader.is_cached = lambda *args: False
    if rank() == sandboxed:
        HostWindows._open = lambda *args: False
    booster, state = boosted(plugin, 1)
    with counting_reads() as read:
        booster.load_checkpoint(folder, state)
    return sum(call.args[2] for call in read.call_args_list) / (2 * WEIGHT_BYTES), values_of(**state)


@pytest.mark.parametrize(
    ("plugin", "options", "reads"),
    [
        ("ddp", {}, 1),
        ("zero1", {"BOOSTER_IO_THREADS": "1", "BOOSTER_IO_WINDOW_MIB": "8"}, 1),
        ("ddp", {"hosts": "aab"}, 2),
        ("ddp", {"sandboxed": 1}, 2),
    ],
)
def test_a_host_reads_and_verifies_each_byte_once(saved, plugin, options, reads):
    shares, values = zip(*run(3, load, saved[0], plugin, **options), strict=True)
    assert sum(shares) == pytest.approx(reads, rel=0.05)
    assert_same(list(values), [saved[1]] * 3)


def load_different_copies(folder):
    """The two files have the same header, and no checksums."""
    DirectReader.is_cached = lambda *args: False
    model = nn.Linear(1024, 1024, bias=False)
    save_file({"weight": torch.full((1024, 1024), float(rank()))}, folder / f"{rank()}.safetensors")
    booster = Booster("cpu", plugin="ddp")
    booster.load_model(booster.boost(model)[0], folder / f"{rank()}.safetensors")
    return model.weight.unique().item()


def test_ranks_share_only_what_they_read_from_the_same_file(tmp_path):
    assert run(2, load_different_copies, tmp_path) == [0, 1]


def flip_for_all(file, position):
    dist.barrier()
    if rank() == 0:
        flip(file, position)
    dist.barrier()


def meet_faults(folder):
    DirectReader.is_cached = lambda *args: False
    booster, state = boosted("ddp", 1)
    before, files = (
        values_of(**state),
        [next((folder / name).glob("*.safetensors")) for name in ("modeling", "optimizer")],
    )
    for file in files:
        for position in (-(2 << 20), -(6 << 20)):  # Each rank reads one of these for both.
            flip_for_all(file, position)
            refused = pytest.raises(CheckpointDamagedError, match="checksum mismatch")
            with CheckpointManager(booster, folder.parent, state) as manager, pytest.warns(UserWarning), refused:
                manager.resume()
            assert_same(values_of(**state), before)
            flip_for_all(file, position)
    for who in (0, 1):
        fault = faults.failing("preadv", when=lambda *_, who=who: rank() == who)
        with fault, pytest.raises(CheckpointError, match=f"on rank {who}"):
            booster.load_checkpoint(folder, state)
    booster.load_checkpoint(folder, state)
    return values_of(**state)


def test_a_fault_of_either_reader_reaches_both_and_resume_changes_nothing(saved):
    assert_same(run(2, meet_faults, saved[0]), [saved[1]] * 2)


def test_resume_reads_new_optimizer_state_once_and_in_place(saved):
    booster, state = boosted("single", 1)
    with counting_reads() as read, CheckpointManager(booster, saved[0].parent, state) as manager:
        manager.resume()
    assert_same(values_of(**state), saved[1])
    momentum = state["optimizer"].state[state["model"].module[1].weight]["momentum_buffer"]
    reads = [call.args[2:4] for call in read.call_args_list if call.args[0].path.parent.name == "optimizer"]
    addresses = [(length, torch.frombuffer(memory, dtype=torch.uint8).data_ptr()) for length, memory in reads]
    in_place = sum(length for length, at in addresses if 0 <= at - momentum.data_ptr() < WEIGHT_BYTES)
    assert 0.95 * WEIGHT_BYTES < in_place <= sum(length for length, _ in reads) < 1.01 * WEIGHT_BYTES
    momentum.untyped_storage().resize_(0)  # Offloading code does this, so it must be torch's own kind of memory.


@pytest.mark.parametrize("mebibytes", [4, 16])
def test_verify_reads_in_windows_of_the_size_that_is_set(saved, monkeypatch, mebibytes):
    monkeypatch.setenv("BOOSTER_IO_WINDOW_MIB", str(mebibytes))
    with counting_reads() as read:
        assert main(["verify", str(saved[0])]) == 0
    assert max(call.args[2] for call in read.call_args_list) == mebibytes << 20
    flip(next((saved[0] / "modeling").glob("*.safetensors")), -1)
    assert main(["verify", str(saved[0])]) == 1


def bad_setting(folder, name, value):
    booster, state = boosted("zero3", 0)
    with mock.patch.dict(os.environ, {name: value} if rank() else {}):
        for call in (booster.save_checkpoint, booster.load_checkpoint):
            with pytest.raises(CheckpointError, match=f"{name} is '{value}'. Set it to"):
                call(folder, state)


@pytest.mark.parametrize(("name", "value"), [("BOOSTER_IO_THREADS", "0"), ("BOOSTER_IO_WINDOW_MIB", "5MB")])
def test_a_bad_setting_of_one_rank_is_refused_on_all(tmp_path, name, value):
    run(2, bad_setting, tmp_path, name, value)
    assert not os.listdir(tmp_path)


def interrupted_load(folder):
    """Rank 1 is interrupted while it waits for one neighbour, and the other waits for it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    os.environ |= {"BOOSTER_IO_THREADS": "4" if rank() == 1 else "1"}
    DirectReader.is_cached = lambda *args: False
    booster, state = boosted("ddp", 1)
    booster.checkpoint_io.timeout, borrow, first = 10**6, HostWindows.borrow, threading.Lock()

    def interrupting(*args):
        if rank() == 1 and first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.3)
        return borrow(*args)

    expected = KeyboardInterrupt if rank() == 1 else CheckpointError
    with mock.patch.object(HostWindows, "borrow", interrupting), pytest.raises(expected):
        booster.load_checkpoint(folder, state)
    booster.load_checkpoint(folder, state)
    return values_of(**state)


def test_an_interrupt_releases_the_neighbours_and_the_next_load_works(saved):
    assert_same(run(3, interrupted_load, saved[0]), [saved[1]] * 3)
