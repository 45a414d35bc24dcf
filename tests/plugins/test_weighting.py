"""Weighted losses: any division of a padded batch among replicas and passes trains as one process on all of it."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from booster import Booster
from tests.ranks import run
from tests.splitting import VOCABULARY, job, loss_of, stored_values
from tests.training import DEEPSPEED, EVERY_ENGINE, assert_same, rank, values_of, with_options

OFFLOADING = [f"{plugin},offload_optimizer" for plugin in DEEPSPEED]
PLUGINS = [*EVERY_ENGINE, *OFFLOADING, "hybrid:zero_stage=0", "hybrid:zero_stage=2"]
COUNTS = [[5, 1, 0, 7, 2, 9], [0, 0, 3, 0, 0, 40], [4, 4, 4, 4, 4, 4]]
"""For each step, how many of the 40 samples count in each part. Rank 0 gets the even parts."""


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def boosted(plugin, *options, **settings):
    booster = Booster("cpu", plugin=with_options(plugin, *options).replace("=Block", "=Linear"), **settings)
    model = mlp()
    return booster, *booster.boost(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))[:2]


def masked_loss(model, step, parts):
    """As users write it. With nothing to count it is 0 / 0, in the backward pass too."""
    inputs = torch.randn(6, 40, 4, generator=torch.Generator().manual_seed(step))[parts]
    mask = (torch.arange(40) < torch.tensor(COUNTS[step])[:, None])[parts]
    return ((model(inputs).squeeze(-1) - 1).square() * mask).sum() / mask.sum(), mask.sum()


def reference(max_norm=None):
    model, norms = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(3):
        masked_loss(model, step, slice(None))[0].backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), max_norm or 1e9)))
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model)["weights"], norms


def weighted_pass(booster, model, optimizer, step, part):
    loss, count = masked_loss(model, step, part)
    booster.backward(loss, optimizer, weight=count)


def train(plugin, how):
    warnings.filterwarnings("ignore", "no_sync has no effect")
    settings = {"mixed_precision": how} if how in ("bf16", "fp16") else {}
    options = {"max_norm": ["max_norm=0.5"], "fp16": ["initial_scale=4096"]}.get(how, [])
    booster, model, optimizer = boosted(plugin, *options, **settings)
    clear = {
        "model.zero_grad": lambda: model.zero_grad(set_to_none=False),
        "None": lambda: [setattr(parameter, "grad", None) for parameter in model.parameters()],
    }
    norms = []
    for step in range(3):
        if how in clear:  # A batch is dropped without a step.
            weighted_pass(booster, model, optimizer, 2, 0)
            clear[how]()
        for part in range(rank(), 6, 2):
            with booster.no_sync(model) if how == "no_sync" and part // 2 == step % 2 else contextlib.nullcontext():
                weighted_pass(booster, model, optimizer, step, part)
            if how == "watched":
                optimizer.clip_grad_by_norm(1e9)
        if how == "torch_clip":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        assert not optimizer.step_was_skipped
        norms.append(optimizer.get_grad_norm())
        optimizer.zero_grad()
    return values_of(model)["weights"], norms


def train_every_way(plugin):
    ways = ["plain", "no_sync", "max_norm", "watched", "model.zero_grad", "None", "bf16"]
    for how in ways if "deepspeed" in plugin else [*ways, "torch_clip", "fp16"]:
        weights, norms = train(plugin, how)
        expected, expected_norms = reference(0.5 if how in ("max_norm", "torch_clip") else None)
        assert_same(weights, expected, {"bf16": 1e-2, "fp16": 1e-3}.get(how, 1e-6), how)
        if how in ("max_norm", "watched"):
            assert norms == pytest.approx(expected_norms, rel=1e-5)


@pytest.mark.slow_except(r"^(ddp|zero3|deepspeed:stage=2|hybrid:zero_stage=0)$")
@pytest.mark.parametrize("plugin", PLUGINS)
def test_the_step_is_that_of_the_weighted_mean(plugin):
    run(2, train_every_way, plugin)


def uneven_passes(plugin):
    """Under no_sync, a rank may make more passes than another."""
    booster, model, optimizer = boosted(plugin)
    for step in range(3):
        *early, last = [[0], [1, 2, 3, 4, 5]][rank()]
        for part in early:
            with booster.no_sync(model):
                weighted_pass(booster, model, optimizer, step, part)
        weighted_pass(booster, model, optimizer, step, last)
        optimizer.step()
        optimizer.zero_grad()
    assert_same(values_of(model)["weights"], reference()[0], 1e-6)


@pytest.mark.parametrize("plugin", ["ddp", DEEPSPEED[0]])
def test_ranks_may_accumulate_unevenly_under_no_sync(plugin):
    run(2, uneven_passes, plugin)


def two_optimizers(plugin):
    warnings.filterwarnings("error", "Weighted passes")
    booster = Booster("cpu", plugin=plugin)

    def boost(model):
        return booster.boost(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))[:2]

    # One loss trains two halves of a model, beside a model with a loss and passes of its own.
    (trunk, first), (head, second), (other, third) = boost(mlp()[:2]), boost(mlp()[2:]), boost(mlp())
    for step in range(3):
        for part in range(rank(), 6, 2):
            weighted_pass(booster, lambda x: head(trunk(x)), first, step, part)
            weighted_pass(booster, other, third, step, 5 - part)
        for optimizer in (first, second, third):
            optimizer.step()
            optimizer.zero_grad()
    assert_same(values_of(trunk)["weights"] | values_of(head)["weights"], reference()[0], 1e-6)
    assert_same(values_of(other)["weights"], reference()[0], 1e-6)

    if "deepspeed" not in plugin:  # There, a weight is divided out only at the step.
        for optimizer in (first, second, first):
            weighted_pass(booster, lambda x: head(trunk(x)), optimizer, 0, 1)
        with pytest.warns(UserWarning, match="accumulated in the same parameters"):
            first.step()


@pytest.mark.parametrize("plugin", ["ddp", "zero3", DEEPSPEED[1]])
def test_several_optimizers(plugin):
    run(2, two_optimizers, plugin)


def mistakes(plugin):
    booster, model, optimizer = boosted(plugin)

    def loss():
        return masked_loss(model, 2, 0)[0]

    for bad in (-1, float("nan"), torch.ones(2), "3"):
        with pytest.raises(ValueError, match="on rank 1 was left out: weight must be one finite number"):
            booster.backward(loss(), optimizer, weight=bad if rank() else 1)
            optimizer.step()
        optimizer.zero_grad()
    for first, second in ((None, 1), (1, None)):
        booster.backward(loss(), optimizer, weight=first)
        with pytest.raises(ValueError, match="Only some of this step's backward passes have a weight"):
            booster.backward(loss(), optimizer, weight=second)
        optimizer.zero_grad()
    if "deepspeed" in plugin:
        booster.backward(loss(), optimizer, weight=3)
        loss().backward()
        with pytest.raises(ValueError, match="Only some"):
            optimizer.step()
        optimizer.zero_grad()
    assert_same(values_of(model)["weights"], mlp().state_dict())


@pytest.mark.parametrize("plugin", ["ddp", DEEPSPEED[1]])
def test_mistakes_raise_on_all_ranks_and_change_nothing(plugin):
    run(2, mistakes, plugin)


def test_lbfgs_refuses_weights():
    booster, model = Booster("cpu"), mlp()
    model, optimizer = booster.boost(model, torch.optim.LBFGS(model.parameters()))[:2]
    with pytest.raises(ValueError, match="LBFGS searches along the loss"):
        optimizer.step(lambda: weighted_pass(booster, model, optimizer, 0, 0) or 1.0)


def last_batch(plugin):
    booster, model, optimizer = boosted(plugin)
    samples = torch.randn(19, 4, generator=torch.Generator().manual_seed(0))
    for inputs in booster.plugin.prepare_dataloader(samples, 4):
        booster.backward(model(inputs).square().mean(), optimizer, weight=len(inputs))
        optimizer.step()
        optimizer.zero_grad()
    plain = mlp()
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    for inputs in DataLoader(samples, 8):
        plain(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(values_of(model)["weights"], plain.state_dict(), 1e-6)


def test_the_loaders_uneven_last_batch():
    run(2, last_batch, "ddp")


def padded(step):
    """Of the 8 rows, the odd ones are much shorter, and in the second step they have no labels at all."""
    ids = torch.randint(VOCABULARY, (8, 9), generator=torch.Generator().manual_seed(step))
    lengths = torch.tensor([[9, 2, 8, 3, 9, 2, 5, 4], [9, 1, 4, 1, 7, 1, 3, 1]][step])
    mask = torch.arange(9) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def train_padded(plugin, folder):
    for how in ("one call", "weight", "num_items_in_batch"):
        trained = job(plugin, "llama")
        booster, size = trained.booster, trained.booster.plugin.dp_size
        for step in range(2):
            whole = padded(step)
            own = {key: value[booster.plugin.dp_rank :: size] for key, value in whole.items()}
            for rows in [slice(None)] if how == "one call" else [slice(1), slice(1, None)]:
                batch = {key: value[rows] for key, value in own.items()}
                options = {"weight": (batch["labels"][:, 1:] != -100).sum()} if how == "weight" else {}
                if how == "num_items_in_batch":
                    batch[how] = (whole["labels"][:, 1:] != -100).sum() / size
                booster.execute_pipeline(iter([batch]), trained.model, loss_of, trained.optimizer, **options)
            trained.optimizer.step()
            trained.optimizer.zero_grad()
        trained.save(folder / how)


@pytest.mark.slow_except(r"ddp|pp_size")
@pytest.mark.parametrize(
    ("plugin", "ranks"),
    [
        ("single", 1),
        ("ddp", 2),
        ("zero3", 2),
        (DEEPSPEED[2], 2),
        ("hybrid:num_microbatches=2", 2),
        ("hybrid:tp_size=2", 4),
        ("hybrid:pp_size=2,zero_stage=1", 4),
    ],
)
def test_execute_pipeline_weights_the_replicas(tmp_path, plugin, ranks):
    run(ranks, train_padded, plugin, tmp_path)
    plain = job(None, "llama")
    for step in range(2):
        plain.plain_loss(padded(step)).backward()
        plain.optimizer.step()
        plain.optimizer.zero_grad()
    for folder in tmp_path.iterdir():
        assert_same(stored_values(folder, "llama"), values_of(plain.model, plain.optimizer), 1e-5, folder.name)


def by_samples():
    booster, model, optimizer = boosted("ddp", "loss_weighting=samples")
    inputs, plain = torch.randn(5, 4, generator=torch.Generator().manual_seed(0)), mlp()
    labels = torch.tensor([[0, 0], [0, -100], [0, -100], [0, 0], [0, 0]])

    def criterion(outputs, _):
        return F.softplus(outputs).mean()

    booster.execute_pipeline(iter([(inputs[rank() :: 2], labels[rank() :: 2])]), model, criterion, optimizer)
    criterion(plain(inputs), None).backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()], 1e-6)


def test_loss_weighting_by_samples():
    run(2, by_samples)
