"""Flags, and when to give up. These need no process."""

import math

import pytest

from booster.launcher import arguments
from booster.launcher.failures import Cause, History, Kind, Outcome


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "train.py").touch()
    return lambda flags: arguments.parse(["--log-dir=logs", *flags.split()])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("missing.py", "There is no script missing.py"),
        ("--no-python ./train.py", "not a program that can be run"),
        ("--no-python -m train", "Don't use both"),
        ("--nnodes=two train.py", "a range such as 2:4"),
        ("--nnodes=3:2 --rdzv-backend=c10d train.py", "lower number first"),
        ("--nnodes=1:2 train.py", "Add --rdzv-backend c10d"),
        ("--nnodes=2 --standalone train.py", "No other host can join"),
        ("--nnodes=2 --node-rank=2 train.py", "only 0 to 1"),
        ("--rdzv-backend=etcd-v2 train.py", "Use c10d"),
        ("--nproc-per-node=0 train.py", "Give 1 or more"),
        ("--nproc-per-node=many train.py", "many"),
        ("--max-restarts=-1 train.py", "max_restarts"),
        ("--hang-timeout=nan train.py", "0 to turn it off"),
        ("--monitor-interval=0 train.py", "positive number"),
        ("--signals-to-handle=SIGKILL train.py", "cannot be passed on"),
        ("--signals-to-handle=USR2 train.py", "such as SIGUSR2"),
        ("--numa-binding=node --nproc-per-node=99 train.py", "--numa-binding found no processors"),
    ],
)
def test_bad_flags_are_refused_with_the_reason(parse, capsys, flags, words):
    with pytest.raises(SystemExit, match="2"):
        parse(flags)
    assert words in capsys.readouterr().err


def test_defaults_give_way_to_variables_and_those_to_flags(parse, monkeypatch):
    options = parse("train.py --hang-timeout=1")
    assert (options.config.max_restarts, options.hang_timeout, options.stop_timeout) == (100, 300, math.inf)
    assert options.preloads and options.arguments[-1] == "--hang-timeout=1"
    assert parse("--nproc-per-node 2 train.py --h 3 --m -- x").arguments[-5:] == ["--h", "3", "--m", "--", "x"]
    with pytest.raises(SystemExit, match="2"):
        parse("--nnodes 2:1 train.py")
    monkeypatch.setenv("PET_MAX_RESTARTS", "0")
    monkeypatch.setenv("PET_HANG_TIMEOUT", "7")
    options = parse("train.py")
    assert (options.config.max_restarts, options.hang_timeout, options.preloads) == (0, 7, False)
    assert parse("--max_restarts=2 train.py").config.max_restarts == 2


KILL = Cause(Kind.KILLED, "", 0)
BUG, OTHER_BUG = (Cause(Kind.ERROR, "", 0, signature=each) for each in ("ValueError", "KeyError"))


@pytest.mark.parametrize(
    ("outcome", "attempts"),
    [
        (lambda n: Outcome(BUG), 3),
        (lambda n: Outcome(BUG, 57, 50 * (n > 0), True), 3),
        (lambda n: Outcome(BUG, 10 * n + 7, 10 * n, True), 51),
        (lambda n: Outcome([BUG, OTHER_BUG][n % 2]), 10),
        (lambda n: Outcome(KILL, 57, 50, True), 10),
        (lambda n: Outcome(KILL, 1000 if n == 0 else 10 * n + 7, 10 * n, True), 51),  # It went back to an old step.
        (lambda n: Outcome(KILL, seconds=1), 10),
        (lambda n: Outcome(KILL, seconds=60), 51),
        (lambda n: Outcome(KILL, has_trained=True), 51),
        (lambda n: Outcome(BUG, has_trained=True, seconds=3600 + 100 * (n % 2)), 3),
        (lambda n: Outcome(BUG, seconds=[3600, 9000][n % 2]), 51),
        (lambda n: Outcome(Cause(Kind.NEW_HOST, "", 0)), None),
    ],
)
def test_how_many_attempts_a_job_gets(outcome, attempts):
    history, reasons = History(), []
    for number in range(60):
        history = history.after(outcome(number), 0)
        reasons.append(history.reason_to_give_up(50))
    assert next((number for number, reason in enumerate(reasons, 1) if reason), None) == attempts
