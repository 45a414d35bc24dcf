"""Damage, full disks, absent ranks and odd file systems: a clear error on every rank, and nothing lost."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist

from booster import (
    Booster,
    CheckpointDamagedError,
    CheckpointError,
    CheckpointMissingError,
    CheckpointTimeoutError,
)
from booster.checkpoint_io.formats.filenames import SAVE_LOCK
from booster.checkpoint_io.storage.lock import FileLock
from tests import faults
from tests.ranks import run
from tests.training import assert_same, flip, rank, start, values_of

DAMAGE = {
    "flipped data": flip,
    "flipped header": lambda path: flip(path, 60),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"x"),
    "emptied": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
}


def on_first_rank(action, *args):
    dist.barrier()
    if rank() == 0:
        action(*args)
    dist.barrier()


def damage_each_file(plugin, folder, options):
    trained = start(plugin).train(2)
    trained.save(folder, **options)
    expected, originals = trained.values(), faults.files_in(folder)
    for name, data in sorted(originals.items()):
        for kind, damage in DAMAGE.items():
            on_first_rank(damage, folder / name)
            is_entry = "-of-" not in name
            wanted = CheckpointMissingError if kind == "missing" and is_entry else CheckpointDamagedError
            with pytest.raises(wanted, match=os.path.basename(name)):
                trained.load(folder)
            on_first_rank((folder / name).write_bytes, data)
    assert_same(trained.load(folder).values(), expected)


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize(("plugin", "options"), [("ddp", {}), ("zero3", {}), ("zero1", {"use_safetensors": False})])
def test_damage_to_any_file_is_named_on_every_rank(tmp_path, plugin, options):
    run(2, damage_each_file, plugin, tmp_path, options)


@pytest.mark.slow_except("safetensors")
@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_no_flipped_byte_of_a_single_file_goes_unnoticed(tmp_path, name):
    booster, model, path = Booster("cpu"), torch.nn.Linear(2, 2), tmp_path / name
    booster.save_model(model, path)
    size = path.stat().st_size
    for position in sorted({*range(min(size, 1800)), *range(0, size, 97), *range(size - 100, size)}):
        flip(path, position)
        with pytest.raises(CheckpointDamagedError, match=name):
            booster.load_model(model, path)
        flip(path, position)


def test_no_flipped_byte_of_an_index_goes_unnoticed(tmp_path):
    booster, model, path = Booster("cpu"), torch.nn.Linear(2, 2), tmp_path / "model.safetensors.index.json"
    booster.save_model(model, tmp_path, shard=True)
    for position in range(path.stat().st_size):
        flip(path, position)
        with pytest.raises(CheckpointDamagedError, match=path.name):
            booster.load_model(model, tmp_path)
        flip(path, position)


@pytest.mark.parametrize("cached", [True, False])
def test_damage_in_a_large_tensor_names_it(tmp_path, cached):
    booster, model, path = Booster("cpu"), torch.nn.Linear(2000, 2000), tmp_path / "model.safetensors"
    booster.save_model(model, path)
    flip(path, 7_000_000)
    if not cached:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with pytest.raises(CheckpointDamagedError, match="checksum mismatch in 'weight'"):
        booster.load_model(model, path)


def test_a_shard_from_another_save_is_refused(tmp_path):
    booster = Booster("cpu")
    for name in "ab":
        booster.save_model(torch.nn.Linear(2, 2), tmp_path / name, shard=True)
    shutil.copy(tmp_path / "a/model-00001-of-00001.safetensors", tmp_path / "b")
    with pytest.raises(CheckpointDamagedError, match="not the file that the index lists"):
        booster.load_model(torch.nn.Linear(2, 2), tmp_path / "b")


def full_disk(plugin, folder, call, victim, options):
    def save():
        trained.booster.save_model(trained.model, folder, **options)
        trained.booster.wait()

    trained = start(plugin).train(1)
    save()
    before = faults.files_in(folder)
    trained.train(1)
    with (
        faults.failing(call) if rank() == victim else contextlib.nullcontext(),
        pytest.raises(CheckpointError, match=rf"No space left on device.*\[on rank {victim}\]"),
    ):
        save()
    dist.barrier()
    assert faults.files_in(folder) == before
    save()
    loaded = start(plugin, seed=5)
    loaded.booster.load_model(loaded.model, folder)
    assert_same(values_of(loaded.model), values_of(trained.model))


@pytest.mark.slow_except("options[0345]")
@pytest.mark.parametrize(
    ("plugin", "call", "victim", "options"),
    [
        ("zero3", "pwrite", 1, {"shard": True}),
        ("zero3", "pwrite", 0, {}),
        ("zero3", "pwrite", 2, {"shard": True, "use_async": True}),
        ("ddp", "fallocate", 2, {"shard": True}),
        ("ddp", "fsync", 0, {"shard": True, "use_async": True}),
        ("zero2", "fsync", 1, {"shard": True, "use_safetensors": False}),
    ],
)
def test_a_full_disk_on_one_rank(tmp_path, plugin, call, victim, options):
    run(3, full_disk, plugin, tmp_path, call, victim, options)


def absent_ranks(folder):
    trained = start("ddp", booster={"checkpoint_timeout": 1.0})
    if rank() == 0:
        with pytest.raises(CheckpointTimeoutError, match=r"waited 1 s for ranks 1, 2\. Every rank must"):
            trained.save(folder)
        assert not folder.exists()
    dist.barrier()
    trained.booster.checkpoint_io.timeout = 60
    trained.save(folder)
    trained.load(folder)


def test_only_one_rank_saves(tmp_path):
    run(3, absent_ranks, tmp_path / "new")


def disagreements(folder):
    trained = start("ddp").train(1)
    booster, model = trained.booster, trained.model
    with pytest.raises(CheckpointError, match=r"Ranks disagree.*same path"):
        booster.save_model(model, folder / f"time-{rank()}", shard=True)
    with pytest.raises(CheckpointError, match="disagree about saving"):
        booster.save_model(model, folder / "m", shard=rank() == 0)
    with pytest.raises(CheckpointError, match=r"size_per_shard must be.*on rank 1"):
        booster.save_model(model, folder / "m", shard=True, size_per_shard=1 - rank())
    assert not list(folder.iterdir())
    for name in "01":
        trained.train(1).save(folder / name)
    with pytest.raises(CheckpointError, match="opened different checkpoints"):
        trained.load(folder / str(rank()))
    on_first_rank(shutil.copytree, folder / "0", folder / "copy")
    trained.load(folder / ("copy" if rank() else "0"))


def test_ranks_that_disagree(tmp_path):
    run(2, disagreements, tmp_path)


def slow_rank(folder):
    trained = start("ddp", booster={"checkpoint_timeout": 1.5})
    with faults.before(["fsync"], lambda *_: time.sleep(0.8 * rank())):
        # A file for each tensor, four at a time: rank 1 needs longer than the timeout, but is never idle that long.
        model = torch.nn.ParameterList(torch.ones(4) for _ in range(24))
        trained.booster.save_model(model, folder, shard=True, size_per_shard=1e-5)
    trained.booster.load_model(model, folder)


def test_a_slow_rank_is_waited_for_while_it_makes_progress(tmp_path):
    run(2, slow_rank, tmp_path)


def stuck_rank(folder):
    trained = start("ddp", booster={"checkpoint_timeout": 1.0})
    with faults.before(["ftruncate"], lambda *_: time.sleep(3 * rank())), pytest.raises(CheckpointTimeoutError):
        trained.save(folder)
    dist.barrier()
    assert not list(folder.rglob("*.json"))
    trained.booster.checkpoint_io.timeout = 60
    trained.save(folder)
    trained.load(folder)


def test_a_stuck_rank_times_out_and_the_next_save_works(tmp_path):
    run(2, stuck_rank, tmp_path)


def dying_rank(folder):
    trained = start("zero3")
    with (
        faults.before(["pwrite"], lambda *_: rank() == 1 and os.kill(os.getpid(), signal.SIGKILL)),
        pytest.raises(CheckpointError, match="lost contact"),
    ):
        trained.save(folder)
    return True


def test_a_dead_rank_is_noticed_without_waiting_for_the_timeout(tmp_path):
    assert run(3, dying_rank, tmp_path, may_die=True) == [True, None, True]


def is_direct(descriptor, *_):
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT


REFUSALS = {
    "direct open": lambda: faults.failing("open", errno.EINVAL, lambda path, flags, *_: flags & os.O_DIRECT),
    "direct write": lambda: faults.failing("pwrite", errno.EINVAL, is_direct),
    "direct read": lambda: faults.failing("preadv", errno.EINVAL, is_direct),
    "preallocation": lambda: faults.failing("fallocate", errno.EOPNOTSUPP),
    "folder sync": lambda: faults.failing("fsync", errno.EINVAL, lambda fd: os.path.isdir(f"/proc/self/fd/{fd}")),
}


@pytest.mark.parametrize("feature", REFUSALS)
def test_file_systems_that_lack_a_feature(tmp_path, feature):
    booster, saved, loaded = Booster("cpu"), torch.nn.Linear(1500, 1500), torch.nn.Linear(1500, 1500)
    with REFUSALS[feature]():
        booster.save_model(saved, tmp_path / "m", shard=True)
        booster.load_model(loaded, tmp_path / "m")
    assert_same(values_of(loaded), values_of(saved))


def test_short_writes_and_reads(tmp_path, monkeypatch):
    write, read = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: write(fd, data[:5000], offset))
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset: read(fd, [buffers[0][:5000]], offset))
    booster, saved, loaded = Booster("cpu"), torch.nn.Linear(300, 300), torch.nn.Linear(300, 300)
    booster.save_model(saved, tmp_path / "m")
    booster.load_model(loaded, tmp_path / "m")
    assert_same(values_of(loaded), values_of(saved))


def test_the_order_of_a_commit(tmp_path):
    booster, model, log = Booster("cpu"), torch.nn.Linear(2, 2), []
    booster.save_model(model, tmp_path, shard=True)

    def note(name, target, *_):
        path = os.readlink(f"/proc/self/fd/{target}") if name == "fsync" else str(target)
        log.append(
            (name, "folder" if path == str(tmp_path) else "index" if "index" in path else os.path.basename(path))
        )

    with faults.before(["fsync", "replace", "unlink"], note):
        booster.save_model(model, tmp_path, shard=True)
    assert log == [
        ("fsync", "model-00001-of-00001-v2.safetensors"),
        ("fsync", "index"),
        ("fsync", "folder"),
        ("replace", "index"),
        ("fsync", "folder"),
        ("unlink", "model-00001-of-00001.safetensors"),
        ("unlink", SAVE_LOCK),
    ]


def test_a_folder_that_another_job_is_saving_into(tmp_path):
    lock = FileLock(tmp_path / SAVE_LOCK)
    assert lock.acquire()
    with pytest.raises(CheckpointError, match="Another job is saving"):
        Booster("cpu", checkpoint_timeout=0.2).save_model(torch.nn.Linear(2, 2), tmp_path, shard=True)
    lock.release()


def separate_disks(folder):
    trained = start("ddp")
    with (
        faults.before(["ftruncate"], lambda _, fd, size: rank() and os.unlink(os.readlink(f"/proc/self/fd/{fd}"))),
        pytest.raises(CheckpointError, match=r"cannot see .*model-00002-of-00002.*all ranks share"),
    ):
        trained.save(folder)


def test_nothing_is_committed_if_the_coordinator_cannot_see_a_shard(tmp_path):
    run(2, separate_disks, tmp_path)
    assert not faults.files_in(tmp_path)
