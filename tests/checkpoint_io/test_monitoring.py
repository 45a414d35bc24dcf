"""Logs, reports and the progress bar."""

import logging
import os
import pty
import sys
import threading
import time

import pytest
import torch

from booster import Booster, CheckpointError, CheckpointManager
from booster.checkpoint_io import CheckpointIO
from booster.checkpoint_io.core import monitor
from tests import faults
from tests.checkpoint_io.test_overlap import copy_held_up, warm_up
from tests.ranks import run
from tests.training import flip, start

SAVE = ["wait", "describe", "plan", "begin", "write", "commit", "finish"]
BACKGROUND_SAVE = [*SAVE[:3], "stage", *SAVE[3:]]


def size_of(folder):
    return sum(map(len, faults.files_in(folder).values()))


def reports_of_every_call(folder):
    trained, reports = start("zero3").train(1), []
    booster = trained.booster
    assert booster.wait() is None
    remove = booster.add_checkpoint_callbacks(on_report=reports.append)
    for mode in (False, True, "overlap"):
        booster.save_checkpoint(folder / str(mode), trained.state, use_async=mode)
        assert booster.wait() is reports[-1]
    booster.load_checkpoint(folder / "True", trained.state)
    trained.save(folder / "parts")
    trained.load(folder / "parts")
    assert booster.wait() is reports[-1]
    remove()
    booster.save_model(trained.model, folder / "unreported")
    return reports, sum(p.numel() * 4 for p in trained.model.parameters())


def test_every_save_and_load_gives_a_report_on_every_rank(tmp_path):
    for reports, weight_bytes in run(2, reports_of_every_call, tmp_path):
        assert [report.operation for report in reports] == [*["save"] * 3, "load", *["save"] * 3, *["load"] * 3]
        for report, name in zip(reports[:3], ("False", "True", "overlap"), strict=True):
            assert (report.path, report.bytes, report.reused_bytes) == (
                str(tmp_path / name),
                size_of(tmp_path / name),
                0,
            )
        assert [list(report.phases) for report in reports[:4]] == [
            SAVE,
            BACKGROUND_SAVE,
            BACKGROUND_SAVE,
            ["wait", "plan", "read", "apply"],
        ]
        assert reports[4].bytes == size_of(tmp_path / "parts/modeling") and reports[7].bytes == weight_bytes
        assert all(0 < sum(report.phases.values()) <= report.total_seconds for report in reports)
        blocked_throughout = [report.blocked_seconds == report.total_seconds for report in reports]
        assert blocked_throughout == [True, False, False, *[True] * 7]


def test_metrics_are_flat_numbers(tmp_path):
    io = CheckpointIO()
    io.save_model(torch.nn.Linear(2, 2), tmp_path / "m")
    report = io.wait()
    metrics = report.metrics()
    assert metrics["checkpoint/save/bytes"] == (tmp_path / "m").stat().st_size
    assert metrics["checkpoint/save/write_seconds"] == report.phases["write"]
    assert len(metrics) == 4 + len(SAVE)


def test_blocked_time_leaves_out_the_write_and_includes_the_steps_wait_for_the_copy(tmp_path):
    trained = start("single").train(1)
    booster = trained.booster
    with faults.before(["replace"], lambda *_: time.sleep(0.05)):
        booster.save_model(trained.model, tmp_path / "m", use_async=True)
        report = booster.wait()
    assert report.total_seconds - report.blocked_seconds >= report.phases["commit"] >= 0.05

    warm_up(lambda: booster.save_model(trained.model, tmp_path / "m", use_async="overlap"), booster)
    with copy_held_up() as gate:
        booster.save_model(trained.model, tmp_path / "m", use_async="overlap")
        trained.booster.backward(trained.model(trained.batch()[0]).sum(), trained.optimizer)
        threading.Timer(0.5, gate.set).start()
        trained.optimizer.step()
    assert booster.wait().blocked_seconds > 0.2


def test_a_failed_save_has_no_report_and_a_failing_callback_only_warns(tmp_path):
    io, model, reports = CheckpointIO(), torch.nn.Linear(2, 2), []
    io.add_checkpoint_callbacks(on_report=lambda report: 1 / 0)
    io.add_checkpoint_callbacks(on_report=reports.append)
    with pytest.warns(UserWarning, match="on_report callback.*ZeroDivisionError"):
        io.save_model(model, tmp_path / "m")
    with faults.failing("pwrite"), pytest.raises(CheckpointError, match="No space left"):
        io.save_model(model, tmp_path / "m", use_async=True)
        io.wait()
    assert len(reports) == 1 and io.wait() is None
    with pytest.raises(TypeError, match=r"function of \(report\), and on_report is a list"):
        io.add_checkpoint_callbacks(on_report=reports)


def logged_run(folder, level):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("booster").addHandler(handler)
    logging.getLogger("booster").setLevel(level)
    trained = start("ddp").train(1)
    options = {"every_steps": 1, "keep_last": 2, "use_async": False, "mirror": folder / "mirror", "mirror_every": 2}
    with CheckpointManager(trained.booster, folder / "100%s", trained.state, **options) as manager:
        for step in (1, 2, 3, 3):
            manager.maybe_save(step)
            manager.wait()
        if torch.distributed.get_rank() == 0:
            flip(next(manager.path(3).glob("modeling/*.safetensors")))
        with pytest.warns(UserWarning, match="Skipping"):
            manager.resume()
    return [(record.levelname, record.getMessage().replace(f"{folder}/", "")) for record in records]


def test_rank_0_logs_a_line_for_each_save_mirror_prune_skip_and_load(tmp_path):
    first, second = run(2, logged_run, tmp_path, logging.INFO)
    assert not second and {level for level, _ in first} == {"INFO"}
    assert sorted(line.partition(":")[0] for _, line in first) == [
        "Loaded 100%s/step-000000002",
        "Mirrored 100%s/step-000000002 to mirror/step-000000002",
        "Pruned 100%s/step-000000001",
        *(f"Saved 100%s/step-00000000{step}" for step in (1, 2, 3)),
        "Skipped 100%s/step-000000003",
        "Skipped saving step 3, which is already saved",
    ]


def test_every_rank_logs_its_phases_at_debug(tmp_path):
    lines = [line for _, line in run(2, logged_run, tmp_path, logging.DEBUG)[1]]
    for phase in (*SAVE, "prune", "mirror"):
        assert any(line.startswith(f"Rank 1, save of 100%s/step-000000002: {phase} took") for line in lines)
    assert "Rank 1, load of 100%s/step-000000002: verify begins" in lines


def test_what_a_load_that_is_not_strict_skips_is_logged(tmp_path, caplog):
    io = CheckpointIO()
    io.save_checkpoint(tmp_path, {"model": torch.nn.Linear(2, 2, bias=False)})
    with caplog.at_level(logging.INFO, "booster"), pytest.warns(UserWarning, match="Not loaded"):
        io.load_checkpoint(tmp_path, {"model": torch.nn.Linear(2, 2), "ema": torch.nn.Linear(2, 2)}, strict=False)
    objects, weights, _ = caplog.messages
    assert objects.startswith("Skipped") and objects.endswith("state['ema'] is not in the checkpoint")
    assert weights.startswith("Skipped") and weights.endswith("Missing: bias. Unexpected: none.")


def test_neither_logs_nor_reports_show_credentials(caplog):
    io = CheckpointIO()
    with caplog.at_level(logging.DEBUG, "booster"):
        io.save_model(torch.nn.Linear(2, 2), "memory://user:hunter2@host/monitoring/m")
    assert "Saved memory://host/monitoring/m" in caplog.text and "hunter2" not in caplog.text + repr(io.wait())


@pytest.fixture
def terminal(monkeypatch):
    """A function that makes stderr a terminal, and returns another that reads what has been drawn on it."""
    reader, writer = pty.openpty()
    os.set_blocking(reader, False)
    drawn = []

    def read():
        try:
            while True:
                drawn.append(os.read(reader, 1 << 16).decode(errors="replace"))
        except BlockingIOError:
            return "".join(drawn)

    def attach():
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stderr", stream)
        return read

    with open(writer, "w") as stream:
        yield attach
        monkeypatch.undo()
    os.close(reader)


@pytest.mark.parametrize("use_async", [False, True])
def test_a_long_save_and_load_show_a_bar_on_a_terminal(tmp_path, monkeypatch, terminal, use_async):
    def hold_until_drawn(words):
        deadline = time.monotonic() + 30
        while words not in drawn() and time.monotonic() < deadline:
            time.sleep(0.01)

    booster, model, drawn, stdout = Booster("cpu"), torch.nn.Linear(2, 2), terminal(), sys.stdout
    monkeypatch.setattr(monitor, "PROGRESS_BAR_DELAY", 60)
    booster.save_model(model, tmp_path / "m")
    assert drawn() == ""
    monkeypatch.setattr(monitor, "PROGRESS_BAR_DELAY", 0)
    with faults.before(["pwrite"], lambda *_: hold_until_drawn("Saving checkpoint: write")):
        booster.save_model(model, tmp_path / "m", use_async=use_async)
        booster.wait()
    with faults.before(["preadv"], lambda *_: hold_until_drawn("Loading checkpoint: read")):
        booster.load_model(model, tmp_path / "m")
    assert all(words in drawn() for words in ("Saving checkpoint: write", "Loading checkpoint: read", "0%"))
    hidden, shown = "\x1b[?25l", "\x1b[?25h"
    assert all("checkpoint: " not in after.partition(shown)[0] for after in drawn().split(hidden)[1:])
    assert sys.stdout is stdout and not any(thread.name == "booster-progress" for thread in threading.enumerate())


def test_waiting_for_the_mirror_shows_a_bar(tmp_path, monkeypatch, terminal):
    def hold_the_copy(*_):
        deadline = time.monotonic() + 30
        while threading.current_thread().name == "booster-mirror" and time.monotonic() < deadline:
            if "Saving checkpoint: mirror" in drawn():
                return
            time.sleep(0.01)

    drawn = terminal()
    with (
        CheckpointManager(CheckpointIO(), tmp_path / "run", {}, mirror=tmp_path / "mirror", use_async=False) as manager,
        faults.before(["mkdir"], hold_the_copy),
    ):
        manager.save(1)
        monkeypatch.setattr(monitor, "PROGRESS_BAR_DELAY", 0)
        assert drawn() == ""
        manager.wait()
    assert "Saving checkpoint: mirror" in drawn()


def test_nothing_is_drawn_into_a_pipe(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(monitor, "PROGRESS_BAR_DELAY", 0)
    monkeypatch.setenv("FORCE_COLOR", "1")
    with faults.before(["pwrite"], lambda *_: time.sleep(0.1)):
        Booster("cpu").save_model(torch.nn.Linear(2, 2), tmp_path / "m")
    assert capfd.readouterr() == ("", "")
