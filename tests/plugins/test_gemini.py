"""What is particular to the Gemini plugin: its tiers, its disk and its budget."""

import errno
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

from booster import Booster, CheckpointError
from booster.plugins import get_plugin
from booster.plugins.gemini import memory
from tests import faults
from tests.plugins.test_reference import OPTIMIZERS, assert_all_match
from tests.ranks import run
from tests.training import assert_same, rank, start, values_of


def wide(plugin, kind=torch.optim.AdamW):
    """Shards that are moved in several parts."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(301, 301) for _ in range(4)))
    optimizer = kind(model.parameters())
    return (model, optimizer) if plugin is None else Booster("cpu", plugin=plugin).boost(model, optimizer)[:2]


def train(model, optimizer, steps=3):
    for _ in range(steps):
        model(torch.linspace(-1, 1, 301)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model, optimizer)


class Counting(torch.optim.Optimizer):
    """It counts its steps in the group and in shared state, and assigns to `.data`, as some optimizers do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})

    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["sum"] = state.get("sum", 0) + parameter.grad
                parameter.data = parameter.data - state["sum"] * group["lr"] / (group["count"] + self.state["count"])


def in_parts(plugin, kind):
    model, optimizer = wide(plugin, kind)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    return train(model, optimizer), calls


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, "offload_disk_frac=1,prefetch_chunks=0"),
        (OPTIMIZERS["fused"], "offload_disk_frac=0.5,prefetch_chunks=3"),
        (OPTIMIZERS["nadam"], "offload_disk_frac=0.3,offload_optim_frac=0.6,offload_param_frac=0.5"),
        (OPTIMIZERS["adagrad"], "offload_disk_frac=1"),
        (Counting, "offload_disk_frac=0.5"),
    ],
)
def test_shards_larger_than_a_chunk(kind, options):
    assert_all_match(run(2, in_parts, f"gemini:chunk_size_m=0.01,{options}", kind), in_parts(None, kind))


def placed(plugin):
    model, optimizer = wide(plugin)
    return train(model, optimizer), optimizer.placement


def test_fractions_divide_the_state_and_change_no_bit():
    values, sizes = run(2, placed, "gemini:chunk_size_m=0.01,offload_disk_frac=0.5,offload_optim_frac=0.75")[0]
    shard = 8 * 151 * 302
    assert sizes == pytest.approx({"device": shard, "host": shard, "disk": 2 * shard}, rel=0.01)
    assert_same(values, run(2, under_zero3)[0])


def under_zero3():
    return train(*wide("zero3"))


def within_budget(folder, room):
    """The peak is fixed, as that of a real process is not."""
    memory.peak = lambda device: 10**9
    staging = 5 * 10485 * 8
    plugin = f"gemini_auto:chunk_size_m=0.01,offload_dir={folder},memory_budget={10**9 + staging + room}"
    model, optimizer = wide(plugin)
    train(model, optimizer, 1)
    booster = Booster("cpu", plugin=plugin)
    Booster("cpu", plugin="zero3").save_checkpoint(folder / "c", {"model": model, "optimizer": optimizer})
    model, resumed = wide(plugin)
    booster.load_checkpoint(folder / "c", {"model": model, "optimizer": resumed})
    assert resumed.placement["device"] == 0
    return train(model, resumed, 2), optimizer.placement, resumed.placement


@pytest.mark.parametrize("room", [0, 800_000, 10**8])
def test_auto_fills_the_budget_also_after_a_load(tmp_path, room):
    values, first, resumed = run(2, within_budget, tmp_path, room)[0]
    total = 4 * 8 * 151 * 302
    assert first == resumed and first["device"] + first["disk"] == total
    assert min(room, total) - total / 4 < first["device"] <= room
    assert_same(values, train(*wide(None)), 1e-5)


def measured():
    assert placed("gemini_auto")[1]["disk"] == 0
    with pytest.warns(UserWarning, match=r"training needs .* the budget is 0\.01 GB"):
        assert placed("gemini_auto:memory_budget=10MB")[1]["device"] == 0


def test_auto_measures_the_real_process():
    run(2, measured)


def offload_files(folder):
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            links.append(os.readlink(descriptor))
    return {link for link in links if link.startswith(str(folder))}


def killed(folder):
    trained = start("gemini", "adamw", "offload_disk_frac=1", f"offload_dir={folder / 'new'}").train(1)
    (folder / f"open{rank()}").write_text(str(len(offload_files(folder))))
    trained.values()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_leaves_no_offload_file(tmp_path):
    assert run(1, killed, tmp_path, may_die=True) == [None]
    assert (tmp_path / "open0").read_text() == "1" and not list((tmp_path / "new").iterdir())


def fail(number):
    def action(*_):
        if rank() == 1:
            raise OSError(number, os.strerror(number))

    return action


def bad_disk(folder):
    options = ["offload_disk_frac=1", f"offload_dir={folder / 'offload'}"]
    words = "offload folder .*offload failed on rank 1: No space left on device for .* GB. Nothing has been changed"
    with faults.before(["fallocate"], fail(errno.ENOSPC)), pytest.raises(OSError, match=words):
        start("gemini", "adamw", *options)
    trained = start("gemini", "adamw", *options).train(1)
    booster = trained.booster
    with (
        faults.before(["fallocate"], fail(errno.ENOSPC)),
        pytest.raises(CheckpointError, match=r"No space.*offload"),
    ):
        booster.save_checkpoint(folder / "c", trained.state, use_async=True)
    booster.save_checkpoint(folder / "c", trained.state)
    with faults.before(["pwrite"], fail(errno.EIO)), pytest.raises(OSError, match=r"rank 1.*The step is incomplete"):
        trained.train(1)
    with pytest.raises(CheckpointError, match="failed halfway"):
        booster.save_checkpoint(folder / "c", trained.state)
    booster.load_checkpoint(folder / "c", trained.state)
    trained.optimizer.zero_grad()
    return trained.train(2).values()


def test_a_full_or_failing_disk_is_an_error_on_every_rank(tmp_path):
    assert_all_match(run(2, bad_disk, tmp_path), start(None).train(3).values())


def resident_file_pages(folder):
    """In bytes, of the mapped offload files."""
    total, ours = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if "-" in line.split()[0]:
            ours = str(folder) in line
        elif ours and line.startswith("Rss:"):
            total += int(line.split()[1]) << 10
    return total


def streamed(folder):
    from booster.checkpoint_io.api.process import PROCESS

    plugin = f"gemini:offload_disk_frac=1,offload_dir={folder / 'offload'}"
    booster, model = Booster("cpu", plugin=plugin), nn.Linear(301, 301)
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    state = {"model": model, "optimizer": optimizer}
    for _ in range(3):
        train(model, optimizer, 1)
        booster.save_checkpoint(folder / "c", state, use_async=True)
        booster.load_checkpoint(folder / "c", state)
        assert resident_file_pages(folder) == 0 and not PROCESS.stager._slabs
    assert len(offload_files(folder)) == 3  # the state, its twin, and the copy of the weights


def test_saves_and_loads_leave_the_state_on_the_disk(tmp_path):
    run(2, streamed, tmp_path)


@pytest.mark.parametrize(
    "option",
    ["placement_policy=cuda", "offload_disk_frac=1.5", "memory_budget=20", "memory_budget=much", "prefetch_chunks=-1"],
)
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{option.partition('=')[0]} must be"):
        get_plugin(f"gemini:{option}")


def idle_options():
    for plugin, words in [
        ("gemini:memory_budget=2 GiB", "memory_budget has no effect"),
        ("gemini_auto:offload_disk_frac=1", "offload_disk_frac has no effect"),
        ("gemini:offload_dir=somewhere", "offload_dir has no effect"),
        ("gemini:offload_optim_frac=1", "no effect on the CPU"),
        ("gemini:offload_disk_frac=1,offload_dir=/dev/shm/x", "is in memory"),
    ]:
        with pytest.warns(UserWarning, match=words):
            Booster("cpu", plugin=plugin)


def test_options_without_effect_warn():
    run(1, idle_options)


def edited(folder):
    trained, gate = start("gemini:offload_disk_frac=1").train(1), threading.Event()
    with faults.before(["mkdir"], lambda *_: gate.wait()):
        trained.booster.save_checkpoint(folder / "c", trained.state, use_async=True)
        trained.optimizer.state[trained.model.embed.weight]["exp_avg"].zero_()
        gate.set()
        with pytest.raises(CheckpointError, match="before editing offloaded state"):
            trained.booster.wait()
    assert not (folder / "c/checkpoint.json").exists()


def test_editing_state_that_a_background_save_is_reading_fails_the_save(tmp_path):
    run(2, edited, tmp_path)
