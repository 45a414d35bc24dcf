"""Under the manager, unchanged weights are stored once."""

import errno
import os
import shutil
from unittest import mock

import pytest
import torch
from torch import nn

from booster import Booster, CheckpointManager, read_tensors
from booster.cli import main
from tests import faults
from tests.checkpoint_io.test_huggingface import open_strictly
from tests.ranks import run
from tests.storage.test_hosts import disk, on
from tests.training import assert_same, flip, values_of


class Job:
    """A head on a frozen base of 4 MB."""

    def __init__(self, plugin="single", seed=0, freeze=True):
        torch.manual_seed(seed)
        self.base = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).requires_grad_(not freeze)
        model, self.booster = (
            nn.Sequential(self.base, nn.BatchNorm1d(512), nn.Linear(512, 2)),
            Booster("cpu", plugin=plugin),
        )
        self.model, self.optimizer, *_ = self.booster.boost(model, torch.optim.AdamW(model[1:].parameters()))
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def go(self, root, steps, between=lambda step: None, **options):
        with CheckpointManager(self.booster, root, self.state, **options) as self.manager:
            self.manager.resume()
            for step in steps:
                self.booster.backward(self.model(torch.randn(4, 512)).square().mean(), self.optimizer)
                self.optimizer.step()
                self.optimizer.zero_grad()
                between(step)
                self.manager.save(step)
                self.manager.wait()
        return values_of(self.model, self.optimizer)


def go(plugin, root, steps, seed=0, **options):
    return Job(plugin, seed).go(root, steps, **options)


def added_bytes(root):
    """What each checkpoint holds that none before it does."""
    seen, added = set(), []
    for folder in sorted(root.glob("step-*")):
        files = {path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
        added.append(sum(size for inode, size in files.items() if inode not in seen))
        seen |= files.keys()
    return added


def shares(root):
    first, *later = added_bytes(root)
    return [size <= 0.05 * first for size in later]


@pytest.mark.slow_except("ddp|zero3")
@pytest.mark.parametrize(
    ("plugin", "use_async"), [("ddp", False), ("zero3", True), ("deepspeed:stage=3", "overlap"), ("gemini", True)]
)
def test_later_checkpoints_add_little_also_after_a_restart_and_each_stands_alone(tmp_path, plugin, use_async):
    run(2, go, plugin, tmp_path, [1, 2], use_async=use_async)
    values = run(2, go, plugin, tmp_path, [3], seed=1, use_async=use_async)[0]
    assert shares(tmp_path) == [True, True]
    for step in (1, 2):
        shutil.rmtree(tmp_path / f"step-00000000{step}")
    assert_same(Job(seed=2).go(tmp_path, []), values)


def test_pruning_and_transformers(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, vocab_size=9000, n_positions=8)
    model, booster = transformers.GPT2LMHeadModel(config).requires_grad_(False), Booster("cpu")
    model.transformer.ln_f.requires_grad_(True)
    with CheckpointManager(booster, tmp_path, {"model": model}, keep_last=2) as manager:
        for step in (1, 2, 3, 3):
            model.transformer.ln_f.bias.data += 1
            manager.save(step)
    assert manager.steps() == [2, 3] and shares(tmp_path) == [True]
    assert_same(values_of(open_strictly(manager.path(3) / "modeling")), values_of(model))


def test_weights_that_no_optimizer_has_are_shared_too(tmp_path):
    Job(freeze=False).go(tmp_path, [1, 2])
    assert shares(tmp_path) == [True]


def test_content_decides_and_a_weight_that_changes_moves_out_of_the_shared_file(tmp_path):
    def edit(step):
        job.base[3].bias.data[77] += step  # frozen, and torch counts no edit

    job = Job()
    expected = job.go(tmp_path, [1, 2, 3, 4], edit)["weights"]["0.3.bias"]
    assert shares(tmp_path) == [False, False, True]
    for step, rest in {4: 0, 3: 4, 2: 7}.items():
        assert read_tensors(job.manager.path(step))["0.3.bias"][77].item() == pytest.approx(
            expected[77].item() - rest, abs=1e-5
        )


def test_values_that_swap_places_are_a_change(tmp_path):
    def swap(step):
        job.base[0].weight.data, job.base[1].weight.data = job.base[1].weight.data, job.base[0].weight.data

    job = Job()
    assert_same(job.go(tmp_path, [1, 2], swap), Job(seed=1).go(tmp_path, []))


@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 5000)])
def test_a_damaged_file_is_never_linked(tmp_path, damage):
    def strike(step):
        if step == 2:
            damage(max(tmp_path.glob("*/modeling/*"), key=lambda path: path.stat().st_size))

    job = Job()
    with pytest.warns(UserWarning, match=r"step-000000001.*damaged.*fresh copy"):
        job.go(tmp_path, [1, 2, 3], strike)
    assert [main(["verify", str(job.manager.path(step))]) for step in (1, 2, 3)] == [1, 0, 0]
    assert added_bytes(tmp_path)[2] < 200_000


def test_an_earlier_file_that_cannot_be_read_stops_no_save(tmp_path):
    def preadv(descriptor, *rest):
        if os.fstat(descriptor).st_ino == stale:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(descriptor, *rest)

    job, real = Job(), os.preadv
    job.go(tmp_path, [1])
    stale = max(tmp_path.glob("*/modeling/*"), key=lambda path: path.stat().st_size).stat().st_ino
    with (
        mock.patch("os.preadv", preadv),
        CheckpointManager(job.booster, tmp_path, job.state, use_async=False) as manager,
    ):
        with pytest.warns(UserWarning, match=r"step-000000001.*Stale file handle.*fresh copy"):
            manager.save(2)
        manager.save(3)
        assert main(["verify", str(manager.path(3))]) == 0
    assert shares(tmp_path) == [False, True]


def test_it_can_be_turned_off_and_does_without_links(tmp_path):
    Job().go(tmp_path / "off", [1, 2], reuse_unchanged=False)
    with faults.failing("link", errno.EPERM):
        values = Job().go(tmp_path / "plain", [1, 2])
    assert shares(tmp_path / "off") == shares(tmp_path / "plain") == [False]
    assert_same(Job(seed=1).go(tmp_path / "plain", []), values)


@pytest.mark.parametrize("mirrored", [False, True])
def test_s3_copies_on_the_server(bucket, tmp_path, mirrored):
    options = {"storage_options": bucket.options, "keep_last": 1}
    values = Job().go(tmp_path if mirrored else bucket.url, [1, 2], mirror=bucket.url if mirrored else None, **options)
    first, second = (sum(each.size for each in bucket.log if each.key.startswith(f"step-00000000{n}")) for n in (1, 2))
    assert second < 0.05 * first
    assert_same(Job(seed=1).go(bucket.url, [], **options), values)


def on_own_disks(base, hosts, steps):
    return Job("zero3").go(disk(base, hosts), steps)


def test_hosts_with_their_own_disks_link_what_they_have(tmp_path):
    on("ab", on_own_disks, tmp_path, [1, 2])
    values = on("ba", on_own_disks, tmp_path, [3])[0]
    assert shares(tmp_path / "a/c") == shares(tmp_path / "b/c") == [True, False]
    assert_same(on("ab", on_own_disks, tmp_path, [])[0], values)
