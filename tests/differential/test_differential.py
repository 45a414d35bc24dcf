"""Drawn cases train as in plain PyTorch or are refused, and the comparison notices when they do not."""

import os
import signal
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

from booster import Booster
from tests.differential.cases import Case, draw
from tests.differential.jobs import check, shrink
from tests.differential.loop import train_boosted
from tests.training import rank


def accepted_share(verdicts):
    return sum(verdict.kind == "same" for verdict in verdicts) / len(verdicts)


@pytest.mark.parametrize(
    "seeds", [pytest.param(range(36), id="quick"), pytest.param(range(1200, 1296), id="more", marks=pytest.mark.slow)]
)
def test_drawn_cases_match_plain_pytorch_or_are_refused(seeds):
    verdicts = list(check([draw(seed) for seed in seeds]))
    findings = [f"{verdict}\n{verdict.details}" for verdict in verdicts if not verdict.right]
    assert not findings, "\n".join([*findings, "Shrink one with: python -m tests.differential --shrink --seeds SEED"])
    refusals = "\n".join(str(verdict) for verdict in verdicts if verdict.kind == "refused")
    assert accepted_share(verdicts) >= 0.6, refusals
    assert accepted_share([each for each in verdicts if each.case.plugin in ("ddp", "zero1")]) >= 0.8, refusals
    assert len({each.case.plugin for each in verdicts if each.kind == "same"}) >= 10, refusals


def test_rare_combinations():
    cases = [
        Case(2320, "deepspeed:stage=1", output="view", backward="bare", clip="torch_clip"),
        Case(2617, "zero1", parts=("BatchNorm",), passes=3, no_sync=True, backward="weighted"),
        Case(2909, "deepspeed:stage=2", loss_method=True, passes=2, backward="bare"),
        Case(2699, "zero3", parts=("Half",), optimizer="adamw_foreach", keep_grads=True),
    ]
    assert [str(verdict) for verdict in check(cases) if not verdict.right] == []


def ignoring_weights(case, folder):
    with mock.patch.object(Booster, "backward", lambda self, loss, optimizer, weight=None: optimizer.backward(loss)):
        return train_boosted(case, folder)


def test_a_seeded_fault_is_found_and_shrunk():
    minimal = Case(0, "ddp", backward="weighted")
    (verdict,) = check([replace(minimal, parts=("Tied",), optimizer="adamw")], ignoring_weights)
    assert verdict.kind == "different"
    assert shrink(verdict, train=ignoring_weights).case == minimal


def misbehaving(case, folder):
    if case.seed == 1 and rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if case.seed == 2 and rank() == 1:
        time.sleep(100)
    if case.seed == 3 or (case.seed == 4 and rank() == 1):
        Booster(plugin="no such plugin")
    if case.seed == 5:
        torch.ones(2).view(3)
    return train_boosted(case, folder)


@pytest.mark.slow
def test_a_run_goes_on_after_each_kind_of_ending():
    verdicts = check([Case(seed, "ddp") for seed in range(7)], misbehaving, patience=6)
    assert [verdict.kind for verdict in verdicts] == ["same", "crash", "hang", "refused", "error", "error", "same"]
