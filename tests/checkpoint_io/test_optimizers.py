"""Optimizer state of every kind, and schedulers."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

from booster import Booster, CheckpointError, CheckpointMismatchError
from tests.ranks import run
from tests.training import Net, assert_same, start, values_of, whole


def round_trip(plugin, kind, folder, saving):
    trained = start(plugin, kind, seed=0 if saving else 4)
    if saving:
        trained.train(2).save(folder)
    else:
        trained.load(folder)
    return trained.values(), trained.train(2).values()


KINDS = {
    "sgd": "sgd",
    "stateless": torch.optim.SGD,
    "amsgrad": partial(torch.optim.Adam, amsgrad=True),
    "fused": partial(torch.optim.AdamW, fused=True),
    "nadam": torch.optim.NAdam,
    "adagrad": torch.optim.Adagrad,
    "asgd": torch.optim.ASGD,
}


@pytest.mark.slow_except("^sgd|amsgrad|nadam")
@pytest.mark.parametrize("name", KINDS)
def test_torch_optimizers_move_between_layouts(tmp_path, name):
    saved, later = run(2, round_trip, "zero3", KINDS[name], tmp_path, True)[0]
    loaded, resumed = run(3, round_trip, "zero1", KINDS[name], tmp_path, False)[0]
    assert_same(loaded, saved)
    assert_same(resumed, later, 1e-5)


def test_factored_state_moves_between_layouts_that_keep_parameters_whole(tmp_path):
    saved = run(2, round_trip, "zero1", torch.optim.Adafactor, tmp_path, True)[0][0]
    assert_same(run(3, round_trip, "ddp", torch.optim.Adafactor, tmp_path, False)[0][0], saved)


class Momentum(torch.optim.Optimizer):
    """Keeps its state in a type of its own."""

    def __init__(self, groups, dtype):
        super().__init__(groups, {"lr": 0.1})
        self.dtype = dtype

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in filter(lambda p: p.grad is not None, group["params"]):
                state = self.state[parameter]
                state["velocity"] = (state.get("velocity", 0) * 0.9 + parameter.grad.to(self.dtype)).to(self.dtype)
                parameter -= (group["lr"] * state["velocity"]).to(parameter.dtype)


def mixed_types(plugin, folder, parameter_dtype, state_dtype, saving):
    kind = partial(Momentum, dtype=state_dtype)
    trained = start(plugin, kind, seed=int(saving), model=lambda: Net().to(parameter_dtype))
    trained.train(2).save(folder) if saving else trained.load(folder)
    return trained.values()


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_state_keeps_a_type_that_differs_from_its_parameter(tmp_path, dtypes):
    saved = run(2, mixed_types, "ddp", tmp_path, *dtypes, True)[0]
    assert saved["state"]["gain"]["velocity"].dtype == dtypes[1]
    assert_same(run(3, mixed_types, "zero3", tmp_path, *dtypes, False)[0], saved)


class Quantised(torch.optim.Optimizer):
    """Momentum in uint8 blocks with scales, over whatever part of a parameter this rank holds."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in filter(lambda p: p.grad is not None, group["params"]):
                value, grad = (t.to_local() if hasattr(t, "to_local") else t for t in (parameter, parameter.grad))
                state = self.state[parameter]
                blocks = nn.functional.pad(grad.flatten(), (0, -grad.numel() % 4)).view(-1, 4)
                if state:
                    blocks = blocks + 0.9 * (state["codes"] - 127.0) * state["scales"]
                state["scales"] = blocks.abs().amax(1, keepdim=True) / 127 + 1e-12
                state["codes"] = (blocks / state["scales"] + 127).round().to(torch.uint8)
                state["peak"] = blocks.abs().sum()
                value -= group["lr"] * blocks.flatten()[: value.numel()].view(value.shape)


def quantised_refusal(plugin, folder):
    trained = start(plugin, Quantised)
    with pytest.raises(
        CheckpointMismatchError, match=r"(?s)depends on how.*codes.*plugin and world size that saved it"
    ):
        trained.booster.load_optimizer(trained.optimizer, folder / "optimizer")
    assert not trained.optimizer.state


def test_block_state_is_exact_in_the_same_layout_and_otherwise_right_or_refused(tmp_path):
    sharded, unsharded = tmp_path / "sharded", tmp_path / "whole"
    assert_same(
        run(3, round_trip, "zero3", Quantised, sharded, True), run(3, round_trip, "zero3", Quantised, sharded, False)
    )
    run(2, quantised_refusal, "zero3", sharded)
    run(3, quantised_refusal, "ddp", sharded)
    saved = run(2, round_trip, "zero1", Quantised, unsharded, True)[0][0]
    assert_same(run(3, round_trip, "ddp", Quantised, unsharded, False)[0][0], saved)
    run(2, quantised_refusal, "zero3", unsharded)


def boosted(build, model=None):
    booster, model = Booster("cpu"), model or nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
    model, optimizer, *_ = booster.boost(model, build(model))
    return booster, model, optimizer


def stepped(build):
    booster, model, optimizer = boosted(build)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return booster, model, optimizer


def test_state_follows_names_not_positions(tmp_path):
    def groups(model, order):
        pair = [{"params": [*model[0].parameters()][::order], "lr": 0.5}, {"params": model[1].parameters()}]
        return torch.optim.AdamW(pair[::order], betas=(0.8, 0.9) if order == 1 else (0.1, 0.2))

    booster, model, optimizer = stepped(partial(groups, order=1))
    booster.save_optimizer(optimizer, tmp_path / "o")
    booster, other_model, other = boosted(partial(groups, order=-1))
    with pytest.warns(UserWarning, match="another order"):
        booster.load_optimizer(other.unwrap(), tmp_path / "o")
    assert_same(values_of(other_model, other)["state"], values_of(model, optimizer)["state"])
    assert [(group["lr"], group["betas"]) for group in other.param_groups] == [(1e-3, (0.8, 0.9)), (0.5, (0.8, 0.9))]


@pytest.mark.parametrize(
    ("build", "model", "words"),
    [
        (lambda m: torch.optim.SGD(m.parameters()), None, "saved by AdamW, which has no .*momentum"),
        (lambda m: torch.optim.AdamW(m[0].parameters()), None, "not in the optimizer: 1.weight"),
        (lambda m: torch.optim.AdamW([{"params": x.parameters()} for x in m]), None, "grouped differently"),
        (lambda m: torch.optim.AdamW(m.parameters()), nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2)), "wrong shape"),
    ],
)
@pytest.mark.parametrize("name", ["o", "o.pt"])
def test_an_optimizer_that_does_not_fit(tmp_path, name, build, model, words):
    booster, _, optimizer = stepped(lambda m: torch.optim.AdamW(m.parameters()))
    booster.save_optimizer(optimizer, tmp_path / name)
    booster, _, other = boosted(build, model)
    with pytest.raises(CheckpointMismatchError, match=words):
        booster.load_optimizer(other, tmp_path / name)
    assert not other.state


def test_a_save_before_the_first_step_loads_as_no_state(tmp_path):
    booster, _, fresh = boosted(lambda m: torch.optim.AdamW(m.parameters()))
    booster.save_optimizer(fresh, tmp_path / "o", shard=True)
    assert not fresh.state
    booster, _, optimizer = stepped(lambda m: torch.optim.AdamW(m.parameters()))
    booster.load_optimizer(optimizer, tmp_path / "o")
    assert not optimizer.state


@pytest.mark.parametrize("name", ["o", "o.pt"])
@pytest.mark.parametrize("kind", ["lbfgs", "sparse"])
def test_nested_and_sparse_state(tmp_path, kind, name):
    def make():
        torch.manual_seed(0)
        build = partial(torch.optim.LBFGS, max_iter=3) if kind == "lbfgs" else partial(torch.optim.SGD, momentum=0.5)
        return boosted(lambda m: build(m.parameters(), lr=0.1), nn.Embedding(5, 2, sparse=kind == "sparse"))

    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.tensor([1, 3, 1])).pow(4).sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        return whole(model.weight)

    booster, model, optimizer = make()
    weights = step(model, optimizer)
    booster.save_optimizer(optimizer, tmp_path / name)
    booster, other_model, other = make()
    other_model.weight.data.copy_(weights)
    booster.load_optimizer(other, tmp_path / name)
    assert_same(step(other_model, other), step(model, optimizer), 1e-6)


def test_an_optimizer_that_was_not_boosted_needs_names(tmp_path):
    booster, model = Booster("cpu"), nn.Linear(2, 2)
    with pytest.raises(CheckpointError, match="names are unknown"):
        booster.save_optimizer(torch.optim.SGD(model.parameters()), tmp_path / "o")
    booster.save_optimizer(torch.optim.SGD(model.named_parameters(), lr=0.3), tmp_path / "o")
    booster, _, optimizer = boosted(lambda m: torch.optim.SGD(m.parameters(), lr=torch.tensor(0.1)), model)
    rate = optimizer.param_groups[0]["lr"]
    booster.load_optimizer(optimizer, tmp_path / "o")
    assert optimizer.param_groups[0]["lr"] is rate and rate == torch.tensor(0.3)


class WarmUp(schedulers.LRScheduler):
    """As people write them: holding a function and another scheduler."""

    def __init__(self, optimizer):
        self.shape = lambda step: math.sqrt(step + 1)
        self.after = schedulers.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        self.after.last_epoch += 1
        return [rate * self.shape(self.last_epoch) / self.after.last_epoch for rate in self.base_lrs]


SCHEDULERS = {
    "multistep": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (step + 1)),
    "partial": lambda o: schedulers.LambdaLR(o, partial(pow, 0.9)),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 1.0, total_steps=20),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.1, 1.0, step_size_up=3),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=3),
    "sequential": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [2]),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.5),
    "own": WarmUp,
}


@pytest.mark.parametrize("file", ["s", "s.pt"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_go_on_exactly(tmp_path, name, file):
    def make():
        booster, _, optimizer = boosted(lambda m: torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9))
        return booster, optimizer, SCHEDULERS[name](optimizer)

    def rates(optimizer, scheduler, steps):
        for _ in range(steps):
            optimizer.step()
            scheduler.step(*[1.0] * (name == "plateau"))
            yield optimizer.param_groups[0]["lr"]

    booster, optimizer, scheduler = make()
    list(rates(optimizer, scheduler, 3))
    booster.save_optimizer(optimizer, tmp_path / "o")
    booster.save_lr_scheduler(scheduler, tmp_path / file)
    booster, *resumed = make()
    booster.load_optimizer(resumed[0], tmp_path / "o")
    booster.load_lr_scheduler(resumed[1], tmp_path / file)
    assert list(rates(*resumed, 6)) == list(rates(optimizer, scheduler, 6))


def test_a_scheduler_of_another_class_is_refused(tmp_path):
    booster, _, optimizer = boosted(lambda m: torch.optim.SGD(m.parameters()))
    booster.save_lr_scheduler(schedulers.StepLR(optimizer, 2), tmp_path / "s")
    with pytest.raises(CheckpointMismatchError, match="saved by StepLR, not CosineAnnealingLR"):
        booster.load_lr_scheduler(schedulers.CosineAnnealingLR(optimizer, 5), tmp_path / "s")
