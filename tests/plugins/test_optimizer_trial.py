"""Other people's optimizers: under each plugin they train and resume as in one process, or are refused at `boost`."""

import importlib.util
import random
import sys
import types
import warnings
from functools import cache, partial

import pytest
import torch
from schedulefree import AdamWScheduleFree, SGDScheduleFree
from torch import nn

from booster import Booster, read_tensors
from tests.ranks import run
from tests.training import DEEPSPEED, assert_same

PLUGINS = ["ddp", "zero1", "zero3", "gemini", DEEPSPEED[1], "hybrid:tp_size=2"]


@cache
def timm_optim():
    """timm's optimizers without the rest of its package, which needs torchvision."""
    spec = importlib.util.find_spec("timm")
    sys.modules["timm"] = importlib.util.module_from_spec(spec)
    sys.modules["timm.models"] = types.SimpleNamespace(group_parameters=None)
    return importlib.import_module("timm.optim")


class Harmless(torch.optim.SGD):
    """Each update is divided by the norm of its tensor's gradient, which the name does not tell."""

    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            parameter.grad /= parameter.grad.norm().item()
        super().step()


class MuonShampoo8bit(torch.optim.AdamW):
    """Element-wise, whatever its name says."""


class Averaging(torch.optim.Optimizer):
    """A wrapper that keeps state of its own, beside that of the optimizer within."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, 0.01)
        super().__init__(self.inner.param_groups, self.inner.defaults)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
            parameter.copy_(slow.lerp_(parameter, 0.5))


OWN = {
    "schedule-free adamw": partial(AdamWScheduleFree, lr=0.02),
    "schedule-free sgd": partial(SGDScheduleFree, lr=0.05),
    "harmless": partial(Harmless, lr=0.05),
    "misnamed": partial(MuonShampoo8bit, lr=0.01),
    "wrapper": Averaging,
}


def build(name, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 18), nn.Tanh(), nn.Linear(18, 3))
    if name in OWN:
        return model, OWN[name](model.parameters())
    return model, timm_optim().create_optimizer_v2(model, name, lr=0.01, weight_decay=0.01)


def train(booster, model, optimizer, steps):
    getattr(optimizer, "train", list)()
    for step in steps:
        inputs = torch.randn(8, 20, generator=torch.Generator().manual_seed(step))
        if booster is not None:
            inputs = inputs.chunk(booster.plugin.dp_size)[booster.plugin.dp_rank]
        loss = (model(inputs) - 2).square().mean()
        loss.backward() if booster is None else booster.backward(loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
    getattr(optimizer, "eval", list)()


def outcome(name, plugin, folder):
    """ "refused", or how far a run that resumes half way ends from one process, as a share of the weights' movement."""
    for steps, seed in ((range(7), 0), (range(7, 13), 1)):
        booster = Booster("cpu", plugin=plugin)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Booster could not try|Checkpoints will lack")
                state = dict(zip(("model", "optimizer"), booster.boost(*build(name, seed)), strict=False))
        except ValueError as error:
            assert "in a trial on a small copy" in str(error)
            return "refused"
        if steps.start:
            booster.load_checkpoint(folder, state)
        train(booster, *state.values(), steps)
        booster.save_checkpoint(folder, state)
    model, optimizer = build(name, 0)
    first = nn.utils.parameters_to_vector(model.parameters())
    train(None, model, optimizer, range(13))
    saved = read_tensors(folder, part="model")
    expected = nn.utils.parameters_to_vector(model.parameters())
    actual = nn.utils.parameters_to_vector(saved[key] for key in model.state_dict())
    return ((actual - expected).norm() / (expected - first).norm()).item()


def outcomes(names, plugin, folder):
    return {name: outcome(name, plugin, folder / name) for name in names}


ELEMENTWISE = {"misnamed", "wrapper", "lookahead_adamw"}
ACCEPTED = {
    "ddp": {*ELEMENTWISE, "schedule-free adamw", "schedule-free sgd", "harmless", "lars", "lamb", "cadamw"},
    "zero1": {*ELEMENTWISE, "schedule-free adamw", "schedule-free sgd", "harmless", "lars", "cadamw"},
    "zero3": {*ELEMENTWISE, "schedule-free adamw", "schedule-free sgd", "harmless", "lars", "lamb", "cadamw"},
    "gemini": ELEMENTWISE,
    DEEPSPEED[1]: ELEMENTWISE,
    "hybrid:tp_size=2": {*ELEMENTWISE, "schedule-free adamw", "schedule-free sgd", "harmless", "lars", "cadamw"},
}


@pytest.mark.parametrize("plugin", PLUGINS)
def test_optimizers_are_judged_by_what_they_do(tmp_path, plugin):
    results = run(2, outcomes, sorted(ACCEPTED["ddp"]), plugin, tmp_path)[0]
    accepted = {name: distance for name, distance in results.items() if distance != "refused"}
    assert accepted.keys() == ACCEPTED[plugin] and max(accepted.values()) < 1e-3, results


def timm_outcomes(plugin, folder):
    """Left out are other packages' optimizers, those that need a Hessian, and Muon, which rounds to bf16.

    Kron's updates are random, so it has no reference, and `boost` must say so.
    """
    with pytest.raises(UserWarning, match="its updates are random"):
        outcome("kron", plugin, folder)
    names = timm_optim().list_optimizers(exclude_filters=["fused*", "bnb*", "adahessian", "*muon", "*kron*"])
    return outcomes(names, plugin, folder)


@pytest.mark.slow
@pytest.mark.parametrize(("plugin", "fewest"), [("zero1", 70), ("zero3", 65), ("gemini", 35)])
def test_all_of_timms_optimizers(tmp_path, plugin, fewest):
    results = run(2, timm_outcomes, plugin, tmp_path, limit=280)[0]
    accepted = {name: distance for name, distance in results.items() if distance != "refused"}
    assert len(accepted) >= fewest and max(accepted.values()) < 1e-3, results


def generator_states():
    return random.getstate(), torch.get_rng_state()


def untouched():
    booster, (model, optimizer), calls = Booster("cpu", plugin="zero1"), build("harmless", 0), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0)
    before, weights = generator_states(), {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"Harmless needs each parameter whole.*'zero1' or 'ddp'"):
        Booster("cpu", plugin="gemini").boost(model, optimizer)  # The rate of 0 hides nothing.
    booster.boost(model, optimizer)
    assert_same((generator_states(), dict(model.state_dict())), (before, weights))
    assert not calls and not optimizer.state and optimizer.param_groups[0]["lr"] == 0


def test_the_trial_leaves_the_optimizer_and_the_generators_as_they_are():
    run(2, untouched)


class Noisy(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += torch.randn_like(parameter)
        super().step()


class Clashing(Averaging):
    """It writes its state first, after which Adam would take a shared state for its own."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["calls"] = 1
        self.inner.step()


def undecided():
    model = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="could not try a small copy of Noisy.*random") as caught:
        Booster("cpu", plugin="zero1").boost(model, Noisy(model.parameters()))
    assert caught[0].filename == __file__
    model = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="Checkpoints will lack the state of the optimizer within Clashing"):
        Booster("cpu", plugin="ddp").boost(model, Clashing(model.parameters()))


def test_what_cannot_be_judged_or_saved_gets_a_warning():
    run(2, undecided)
