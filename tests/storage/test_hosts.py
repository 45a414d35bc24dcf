"""Hosts with their own disks. Each is a folder here, which only the ranks of that host are told of."""

import contextlib
import os
import shutil
import socket
import warnings

import pytest
import torch
import torch.distributed as dist

from booster import Booster, CheckpointDamagedError, CheckpointError, CheckpointManager
from booster.checkpoint_io.storage import posix
from tests import faults
from tests.checkpoint_io.test_crashes import assert_old_then_new, reference, step_held_by
from tests.ranks import run
from tests.storage.test_s3 import large
from tests.training import GEMINI, assert_same, flip, rank, start, values_of


def disk(base, hosts):
    """`hosts` has a letter for each rank."""
    os.environ["GROUP_RANK"] = hosts[rank()]
    return base / hosts[rank()] / "c"


def on(hosts, function, base, *args, **kwargs):
    return run(len(hosts), function, base, hosts, *args, **kwargs)


def save(base, hosts, plugin, step, album=None):
    trained = start(plugin).train(step)
    with faults.photographing(base, album) if album else contextlib.nullcontext():
        trained.booster.save_checkpoint(disk(base, hosts), trained.state, metadata={"step": step}, use_async=True)
        trained.booster.wait()
    return trained.values()


def load(base, hosts, plugin):
    loaded, folder, paths = start(plugin, seed=7), disk(base, hosts), []
    loaded.booster.add_checkpoint_callbacks(after_load=lambda path, _: paths.append(path))
    loaded.booster.load_checkpoint(folder, loaded.state)
    assert paths == [folder]
    assert_same(start(plugin, seed=8).load(folder).values(), loaded.values())
    return loaded.values()


@pytest.mark.slow_except("^ba-")
@pytest.mark.parametrize(
    ("hosts", "plugin"), [("ba", "zero3"), ("xab", "deepspeed:stage=3"), ("abba", "zero1"), ("bxa", GEMINI)]
)
def test_hosts_come_back_in_another_order_or_number(tmp_path, hosts, plugin):
    saved = on("aab", save, tmp_path, "zero3", 2)[0]
    a, b = (faults.files_in(tmp_path / host / "c") for host in "ab")
    assert a["checkpoint.json"] == b["checkpoint.json"] and not any("-of-" in name for name in a.keys() & b.keys())
    for values in on(hosts, load, tmp_path, plugin):
        assert_same(values, saved)
    assert not (tmp_path / "x").exists()


def test_the_folders_copied_together_are_an_ordinary_checkpoint(tmp_path):
    on("ab", save, tmp_path, "ddp", 1)
    on("ba", save, tmp_path, "zero3", 2)
    for host in "ab":
        shutil.copytree(tmp_path / host / "c", tmp_path / "all", dirs_exist_ok=True)
    assert step_held_by(tmp_path / "all") == 2 and len(faults.files_in(tmp_path / "all")) == 12


def lost(base, hosts):
    loaded = start("zero3")
    before = loaded.values()
    with pytest.raises(CheckpointDamagedError) as whole:
        loaded.booster.load_checkpoint(disk(base, hosts), loaded.state)
    with pytest.raises(CheckpointDamagedError) as part:
        loaded.booster.load_optimizer(loaded.optimizer, disk(base, hosts) / "optimizer")
    assert_same(loaded.values(), before)
    return str(whole.value), str(part.value)


@pytest.mark.parametrize("hosts", ["a", "xa"])
def test_a_lost_host_gives_an_error_that_names_its_files(tmp_path, hosts):
    on("abb", save, tmp_path, "zero3", 1)
    names = [name for name in faults.files_in(tmp_path / "b/c") if "-of-" in name]
    for whole, part in on(hosts, lost, tmp_path):
        assert len(names) == 6 and all(name in whole for name in names) and "with rank 1" in whole
        assert all(os.path.basename(name) in part for name in names if name.startswith("optimizer"))


def large_files(base, hosts):
    booster, folder = Booster("cpu", plugin="zero3"), disk(base, hosts)
    saved, loaded = (booster.boost(large(seed))[0] for seed in (1, 2))
    for name, options in {"m.pt": {}, "m.safetensors": {}, "m": {"shard": True}}.items():
        booster.save_model(saved, folder / name, **options)
        booster.load_model(loaded, folder / name)
        assert_same(values_of(loaded), values_of(saved))
    if rank() == 0:
        flip(folder / "m.safetensors")  # in the rows that rank 1 fetches
    with pytest.raises(CheckpointDamagedError, match=r"m\.safetensors is damaged.*on rank 1"):
        booster.load_model(loaded, folder / "m.safetensors")
    booster.load_model(loaded, folder / "m")


def test_large_and_single_files_are_fetched_and_verified(tmp_path):
    on("ab", large_files, tmp_path)
    assert not (tmp_path / "b/c/m.safetensors").exists()


def test_a_host_that_missed_a_save_does_not_bring_back_the_old_one(tmp_path):
    on("a", save, tmp_path, "single", 1)
    newest = on("bc", save, tmp_path, "ddp", 2)[0]
    assert_same(on("abc", load, tmp_path, "ddp")[0], newest)


def save_or_load_model(base, hosts, seed, shard=None):
    booster, model = Booster("cpu"), large(seed, 4)
    if shard is None:
        with warnings.catch_warnings(record=True) as caught:
            booster.load_model(model, disk(base, hosts))
        return values_of(model), [str(each.message) for each in caught]
    booster.save_model(model, f"{disk(base, hosts)}/", shard)


def test_nor_does_its_file_in_another_form(tmp_path):
    on("a", save_or_load_model, tmp_path, 1, False)
    on("b", save_or_load_model, tmp_path, 2, True)
    values, (warning,) = on("ab", save_or_load_model, tmp_path, 3)[0]
    assert_same(values, values_of(large(2, 4)))
    assert "different versions" in warning


def test_a_damaged_document_is_taken_from_another_host(tmp_path):
    saved = on("ab", save, tmp_path, "ddp", 1)[0]
    (tmp_path / "b/c/checkpoint.json").write_bytes(b"")
    flip(tmp_path / "a/c/lr_scheduler", 60)
    assert_same(on("ab", load, tmp_path, "ddp")[1], saved)


def steps_held(album, hosts):
    loaded, parts, steps = start("ddp", seed=3), start("ddp", seed=4), []
    trained = start("ddp").train(3)
    for each in faults.photographs(album):
        steps.append(loaded.booster.load_checkpoint(disk(each, hosts), loaded.state)["step"])
        assert_same(loaded.values(), reference(steps[-1]), 1e-5)
        assert_same(parts.load(disk(each, hosts)).values(), loaded.values())
        trained.booster.save_checkpoint(disk(each, hosts), trained.state)
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("before", ["ab", "a"])
def test_a_kill_at_every_operation_of_any_host_leaves_all_old_or_all_new(tmp_path, before):
    on(before, save, tmp_path / "disks", "ddp", 1)
    on("ab", save, tmp_path / "disks", "ddp", 2, tmp_path / "album")
    assert_old_then_new(on("ba", steps_held, tmp_path / "album")[0], 1, 2, at_least=20)
    for each in faults.photographs(tmp_path / "album"):
        assert sum("probe" not in name for name in faults.files_in(each)) == 18


def full_disk(base, hosts):
    trained, folder = start("ddp"), disk(base, hosts)
    trained.booster.save_checkpoint(folder, trained.state)
    before = faults.files_in(folder)
    staging = faults.failing("open", when=lambda path, *_: rank() == 1 and ".checkpoint.json" in str(path))
    with staging, pytest.raises(CheckpointError, match=r"No space left.*on rank 1"):
        trained.booster.save_checkpoint(folder, trained.train(1).state)
    assert faults.files_in(folder) == before


def test_no_host_commits_unless_all_can(tmp_path):
    on("ab", full_disk, tmp_path)


def managed(base, hosts, steps, album=None):
    trained = start("ddp")
    with (
        warnings.catch_warnings(record=True) as caught,
        CheckpointManager(trained.booster, disk(base, hosts), trained.state, keep_last=1) as manager,
    ):
        warnings.simplefilter("always")
        trained.step = resumed = manager.resume()
        assert_same(trained.values(), reference(resumed), 1e-5)
        known = manager.steps()
        with faults.photographing(base, album) if album else contextlib.nullcontext():
            for step in steps:
                manager.save(trained.train(step - trained.step).step)
            manager.wait()
    assert not [each for each in caught if "Skipping" in str(each.message)] and known[-1:] == [resumed][:resumed]
    return resumed


def resume_each(album, hosts):
    return [managed(each, hosts, [3]) for each in faults.photographs(album)]


@pytest.mark.slow
def test_the_manager_is_killed_at_every_operation_of_any_host(tmp_path):
    on("ab", managed, tmp_path / "disks", [1])
    on("ab", managed, tmp_path / "disks", [2], tmp_path / "album")
    assert_old_then_new(on("ba", resume_each, tmp_path / "album")[0], 1, 2, at_least=20)
    for each in faults.photographs(tmp_path / "album"):
        assert {path.name for path in each.glob("*/c/*")} == {".booster-lock", "step-000000003"}


def test_the_manager_goes_on_with_a_new_host(tmp_path):
    on("ab", managed, tmp_path, [1, 2])
    assert on("xba", managed, tmp_path, [3]) == [2] * 3
    assert {path.name for path in tmp_path.glob("*/c/step*")} == {"step-000000003"}


def resume_with_a_host_lost(base, hosts):
    trained = start("ddp")
    with CheckpointManager(trained.booster, disk(base, hosts), trained.state) as manager:
        step = manager.resume()
        manager.save(step + 1)
    return step


def test_the_newest_checkpoint_that_is_complete_across_hosts_is_resumed(tmp_path):
    on("ab", resume_with_a_host_lost, tmp_path)
    on("abc", resume_with_a_host_lost, tmp_path)
    assert on("ab", resume_with_a_host_lost, tmp_path) == [1, 1]
    with pytest.raises(AssertionError, match=r"(?s)None of the checkpoints.*model-00002-of-00002"):
        on("ax", resume_with_a_host_lost, tmp_path)


def as_machines(base, hosts, paths):
    """Ranks that cannot tell from inodes whether they share a folder, as on NFS."""
    os.environ["GROUP_RANK"] = socket_name = hosts[rank()]
    posix.host_id, socket.gethostname = lambda: socket_name, lambda: socket_name
    trained, folder = start("zero3"), base / paths[rank()] / "c"
    with warnings.catch_warnings(record=True) as caught:
        trained.booster.save_checkpoint(folder, trained.state)
    trained.booster.load_checkpoint(folder, trained.state)
    return "".join(str(each.message) for each in caught)


@pytest.mark.parametrize(("paths", "disks"), [("sss", 1), ("stt", 2), ("sts", 2)])
def test_a_shared_folder_is_detected_between_machines(tmp_path, paths, disks):
    warned = on("abc", as_machines, tmp_path, paths)[0]
    manifest = (tmp_path / "s/c/checkpoint.json").read_text()
    assert manifest.count("with rank") == (disks > 1) * disks and not list(tmp_path.rglob("*probe*"))
    assert ("pass one path on all hosts" in warned) == (disks > 1)


def beside_another_job(base, hosts):
    def another_job(_, path, *args):  # its probe is made while ours are there
        if ".booster-probe-" in str(path) and "other" not in str(path) and rank() == 0:
            (base / ".booster-probe-other-0").touch()

    posix.host_id = lambda: hosts[rank()]
    with faults.before(["open"], another_job):
        for _ in range(2):
            Booster("cpu").save_model(torch.nn.Linear(2, 2), base / "m.safetensors")


def test_the_probe_of_a_live_job_is_left_alone(tmp_path):
    on("ab", beside_another_job, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"m.safetensors", ".booster-probe-other-0"}


def one_node(base):
    with pytest.raises(CheckpointError, match=r"Ranks disagree.*Only nodes may"):
        Booster("cpu").save_model(torch.nn.Linear(2, 2), base / f"time-{dist.get_rank()}" / "m", shard=True)


def test_ranks_of_one_node_must_name_one_path(tmp_path):
    run(2, one_node, tmp_path)
    assert not list(tmp_path.iterdir())
