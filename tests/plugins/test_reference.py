"""Every plugin trains as one plain PyTorch process does on the same global batch."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from booster import Booster
from tests.ranks import run
from tests.training import DEEPSPEED, EVERY_ENGINE, GEMINI, PARALLEL, Block, Net, assert_same, rank, start, values_of

TOLERANCE = 1e-5
LAYOUTS = [("single", 1), *((plugin, ranks) for plugin in PARALLEL for ranks in (1, 2, 3))]
LAYOUTS += [(plugin, 3) for plugin in (*DEEPSPEED, GEMINI)]


def train(plugin, kind, *options, net=None, **how):
    return start(plugin, kind, *options, **(net or {})).train(5, **how).values()


def assert_all_match(results, expected):
    for result in results:
        assert_same(result, expected, TOLERANCE)


@pytest.mark.slow_except("(single-1|-2|stage=.-3|03-3)-adamw")
@pytest.mark.parametrize("kind", ["adamw", "sgd"])
@pytest.mark.parametrize(("plugin", "ranks"), LAYOUTS)
def test_matches_plain_pytorch(plugin, ranks, kind):
    expected = train(None, kind)
    assert not torch.equal(expected["weights"]["gain"], start(None).model.gain)
    assert_all_match(run(ranks, train, plugin, kind), expected)


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("no_sync", [False, True])
@pytest.mark.parametrize(("plugin", "ranks"), [("single", 1), *((plugin, 2) for plugin in EVERY_ENGINE)])
def test_accumulation(plugin, ranks, no_sync):
    assert_all_match(run(ranks, train, plugin, "sgd", micros=4, no_sync=no_sync), train(None, "sgd"))


def clipped(plugin):
    trained = start(plugin, "sgd", "max_norm=0.05").train(5)
    return trained.values(), trained.optimizer.get_grad_norm()


@pytest.mark.slow_except("single|ddp|zero1|zero3|stage=2|gemini")
@pytest.mark.parametrize(("plugin", "ranks"), [("single", 1), *((plugin, 3) for plugin in EVERY_ENGINE)])
def test_clipping_that_always_bites(plugin, ranks):
    reference = start(None, "sgd").train(5, clip=0.05)
    assert reference.norm > 0.05
    for values, norm in run(ranks, clipped, plugin):
        assert_same(values, reference.values(), TOLERANCE)
        assert norm == pytest.approx(reference.norm, rel=1e-5)


def clip_by_hand(plugin):
    trained = start(plugin, "sgd")
    inputs, targets = trained.batch()
    F.cross_entropy(trained.model(inputs), targets).backward()
    if plugin is None:
        nn.utils.clip_grad_value_(trained.model.parameters(), 0.02)
        norms = [nn.utils.clip_grad_norm_(trained.model.parameters(), 0.01, kind) for kind in ("inf", 1.0)]
    else:
        trained.optimizer.clip_grad_by_value(0.02)
        norms = [trained.optimizer.clip_grad_by_norm(0.01, kind) for kind in ("inf", 1.0)]
    trained.optimizer.step()
    return norms, trained.values()


@pytest.mark.parametrize("plugin", ["zero1", "zero3", *DEEPSPEED])
def test_clipping_by_hand(plugin):
    assert_all_match(run(3, clip_by_hand, plugin), clip_by_hand(None))


OPTIMIZERS = {
    "foreach": partial(torch.optim.AdamW, foreach=True),
    "fused": partial(torch.optim.AdamW, fused=True),
    "adagrad": partial(torch.optim.Adagrad, initial_accumulator_value=0.1),  # has state before boost
    "nadam": torch.optim.NAdam,
    "rmsprop": partial(torch.optim.RMSprop, lr=1e-3, momentum=0.5),
}


@pytest.mark.slow_except("foreach-zero1|fused-zero3|adagrad-deepspeed|nadam-gemini|rmsprop-zero1")
@pytest.mark.parametrize("plugin", ["zero1", "zero3", DEEPSPEED[1], GEMINI])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_other_optimizers(plugin, name):
    assert_all_match(run(2, train, plugin, OPTIMIZERS[name]), train(None, OPTIMIZERS[name]))


def muon(groups):
    return torch.optim.Muon(groups[0]["params"], ns_steps=1)


def whole_tensor_optimizer(plugin, kind):
    trained = start(plugin, kind)
    for _ in range(3):  # the same gradients everywhere: Muon rounds to bf16, which magnifies a reordered sum
        for number, parameter in enumerate(trained.optimizer.param_groups[0]["params"]):
            parameter.grad = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(number))
        trained.optimizer.step()
    return trained.values()


@pytest.mark.parametrize("kind", [muon, torch.optim.Adafactor])
def test_whole_tensor_optimizers_are_exact_or_refused(kind):
    assert_all_match(run(2, whole_tensor_optimizer, "zero1", kind), whole_tensor_optimizer(None, kind))
    for plugin in ("deepspeed", "gemini"):
        run(2, refused, plugin, kind, "'zero3', 'zero1' or 'ddp'")


def refused(plugin, kind, words):
    with pytest.raises(ValueError, match=words):
        start(plugin, kind)


def lbfgs(groups):
    return torch.optim.LBFGS(groups[0]["params"], max_iter=3, line_search_fn="strong_wolfe")


def line_search(plugin):
    trained = start(plugin, lbfgs)

    def closure():
        trained.model.zero_grad()
        inputs, targets = trained.batch()
        loss = F.cross_entropy(trained.model(inputs), targets)
        loss.backward()
        return loss

    trained.optimizer.step(closure)
    return values_of(trained.model)


def test_lbfgs_is_exact_under_ddp_and_refused_elsewhere():
    for result in run(2, line_search, "ddp"):
        assert_same(result, line_search(None), 1e-4)
    run(2, refused, "zero1", lbfgs, "Use the plugin 'ddp'")


def scheduler_after_boost(plugin):
    trained = start(plugin, "sgd")
    trained.scheduler = torch.optim.lr_scheduler.OneCycleLR(trained.optimizer, 0.2, total_steps=8)
    return values_of(trained.train(5).model, trained.optimizer)


@pytest.mark.slow_except("zero1|zero3|stage=2")
@pytest.mark.parametrize("plugin", EVERY_ENGINE)
def test_scheduler_built_after_boost(plugin):
    assert_all_match(run(2, scheduler_after_boost, plugin), scheduler_after_boost(None))


class Routed(nn.Module):
    """Even samples go to one expert and odd ones to another; a third is never used."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(10, 10)
        self.experts = nn.ModuleList(Block(0.0) for _ in range(3))

    def forward(self, x, routes):
        x = self.stem(x)
        return sum(self.experts[route](x[routes == route]).square().sum() for route in routes.unique().tolist()) / len(
            x
        )


def routed(plugin):
    torch.manual_seed(0)
    model = Routed()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.5)
    x, routes = torch.randn(8, 10), torch.arange(8) % 2
    if plugin is not None:
        model, optimizer, *_ = Booster("cpu", plugin=plugin).boost(model, optimizer)
        x, routes = x[rank() :: 2], routes[rank() :: 2]
    for step in range(4):
        model(x, routes if step != 2 else routes * 0).backward()
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model, optimizer)


@pytest.mark.parametrize("plugin", [*PARALLEL, DEEPSPEED[0], "gemini:offload_disk_frac=1"])
def test_experts_that_only_some_ranks_use(plugin):
    assert_all_match(run(2, routed, plugin), routed(None))


def routed_blocks():
    with pytest.raises(RuntimeError, match=r"different paths.*'experts.0'.*'experts.1'.*block_classes"):
        routed("zero3:block_classes=Block")


def test_ranks_that_enter_different_blocks_get_an_error():
    run(2, routed_blocks)


def several_models(plugin):
    """Two models, an optimizer over both and a loss with a parameter, and a second optimizer on the first model."""
    torch.manual_seed(rank())
    first, second, temperature = Block(0.0), Block(0.0), nn.Parameter(torch.rand(1) + 1)
    joint = torch.optim.SGD([*first.up.parameters(), *second.parameters(), temperature], lr=0.1, momentum=0.9)
    other = torch.optim.AdamW([*first.down.parameters(), *first.norm.parameters()], lr=0.01)
    x = torch.randn(8, 10, generator=torch.Generator().manual_seed(5))
    if plugin is not None:
        booster = Booster("cpu", plugin=plugin)
        first, joint, *_ = booster.boost(first, joint)
        second, joint, *_ = booster.boost(second, joint)
        first, other, *_ = booster.boost(first, other)
        x = x[rank() :: 2]
    for _ in range(3):
        (second(first(x)) / temperature).square().mean().backward()
        for optimizer in (joint, other):
            optimizer.step()
            optimizer.zero_grad()
    return values_of(first), values_of(second), temperature.detach()


@pytest.mark.parametrize("plugin", [*PARALLEL, GEMINI])
def test_several_models_and_optimizers(plugin):
    assert_all_match(run(2, several_models, plugin), several_models(None))


def unfreeze(plugin):
    trained = start(plugin, "sgd").train(2)
    trained.model.frozen.requires_grad_(True)
    return trained.train(3).values()


@pytest.mark.parametrize("plugin", [*PARALLEL, GEMINI])
def test_unfreezing_after_boost(plugin):
    assert_all_match(run(2, unfreeze, plugin), unfreeze(None))


class Recomputed(Net):
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


@pytest.mark.parametrize("plugin", ["ddp", "zero3", *DEEPSPEED[1:]])
def test_activation_checkpointing(plugin):
    net = {"model": Recomputed}
    assert_all_match(run(2, train, plugin, "sgd", net=net), train(None, "sgd", net=net))


def in_place_on_views(plugin):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(inplace=True), nn.Linear(256, 256), nn.ReLU(inplace=True))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(4, 3, 256)
    if plugin is not None:
        model, optimizer, *_ = Booster("cpu", plugin=plugin).boost(model, optimizer)
        x = x[rank() :: 2]
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            model(x)
    return values_of(model)


def test_in_place_activations_after_a_block():
    assert_all_match(run(2, in_place_on_views, "zero3"), in_place_on_views(None))


@pytest.mark.slow_except("ddp|zero3|stage=2")
@pytest.mark.parametrize("plugin", EVERY_ENGINE)
def test_sync_batchnorm(plugin):
    net = {"batchnorm": True}
    expected = train(None, "sgd", net=net)
    assert_all_match(run(2, train, plugin, "sgd", "sync_batchnorm", net=net), expected)
    first, second = run(2, train, plugin, "sgd", net=net)
    assert_same(first, second)
    assert not torch.allclose(first["weights"]["batchnorm.running_var"], expected["weights"]["batchnorm.running_var"])


def one_loop(plugin):
    trained = start(plugin, "sgd")
    booster, model, optimizer = trained.booster, trained.model, trained.optimizer
    for step in range(5):
        inputs, targets = trained.batch()
        batch = {"tokens": inputs, "targets": targets} if step % 2 else (inputs, targets)
        key = "targets" if step % 2 else 1

        def criterion(outputs, batch, key=key):
            return F.cross_entropy(outputs, batch[key])

        evaluated = booster.execute_pipeline(iter([batch]), model, criterion, return_outputs=True)
        assert all(parameter.grad is None for parameter in model.parameters())
        result = booster.execute_pipeline(iter([batch]), model, criterion, optimizer)
        assert result["outputs"] is None and evaluated["outputs"].shape == (len(inputs), 33)
        torch.testing.assert_close(result["loss"], evaluated["loss"])
        optimizer.step()
        trained.scheduler.step()
        optimizer.zero_grad()
        trained.step += 1
    return trained.values()


@pytest.mark.slow_except("single|ddp|zero3|stage=2")
@pytest.mark.parametrize(("plugin", "ranks"), [("single", 1), *((plugin, 2) for plugin in EVERY_ENGINE)])
def test_execute_pipeline_without_stages(plugin, ranks):
    assert_all_match(run(ranks, one_loop, plugin), train(None, "sgd"))


def misuse(plugin):
    trained = start(plugin)
    with trained.booster.no_sync(trained.model):
        trained.booster.backward(trained.model(trained.batch()[0]).sum(), trained.optimizer)
    with pytest.raises(RuntimeError, match="outside no_sync") if plugin == "ddp" else contextlib.nullcontext():
        trained.optimizer.step()
    with pytest.raises(ValueError, match=r"rank 0 has 'weight' \[3, 3\].*rank 1 has 'weight' \[4, 3\]"):
        Booster("cpu", plugin=plugin).boost(nn.Linear(3, 3 + rank()))
    with pytest.raises(ValueError, match="each would train a model of its own"):
        Booster("cpu").boost(Net())


@pytest.mark.parametrize("plugin", ["ddp", "zero3"])
def test_misuse_is_an_error_on_every_rank(plugin):
    run(2, misuse, plugin)


def held_elements(plugin):
    trained = start(plugin).train(1)
    moments = [state["exp_avg"] for state in trained.optimizer.state.values()]
    return sum((moment.to_local() if hasattr(moment, "to_local") else moment).numel() for moment in moments)


@pytest.mark.parametrize("plugin", ["zero1", "zero2", "zero3"])
def test_optimizer_state_is_divided(plugin):
    held, total = run(2, held_elements, plugin), held_elements(None)
    assert all(0 < count < total * 0.75 for count in held)
    assert total <= sum(held) <= total + 1  # FSDP replicates the scalar


def through_the_plain_module(plugin):
    trained = start(plugin, "sgd")
    trained.model = trained.model.unwrap()
    return trained.train(5).values()


@pytest.mark.slow_except("ddp|zero3|stage=2")
@pytest.mark.parametrize("plugin", EVERY_ENGINE)
def test_calling_the_model_from_before_boost(plugin):
    assert_all_match(run(2, through_the_plain_module, plugin), train(None, "sgd"))


def side_doors(plugin):
    """A second backward pass that DDP does not see, and a batch that is thrown away."""
    trained = start(plugin, "sgd")
    model, optimizer = trained.model, trained.optimizer
    backward = torch.Tensor.backward if plugin is None else optimizer.backward
    for trained.step in range(3):
        inputs, targets = trained.batch()
        with contextlib.nullcontext() if plugin is None else model.no_sync():
            backward(model(inputs).sum() * float("nan"))
        optimizer.zero_grad()
        backward(F.cross_entropy(model(inputs), targets))
        if trained.step:
            (model if plugin is None else model.unwrap())(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return trained.values()


@pytest.mark.slow_except("ddp|zero3|stage=3")
@pytest.mark.parametrize("plugin", EVERY_ENGINE)
def test_side_doors(plugin):
    assert_all_match(run(2, side_doors, plugin), side_doors(None))


def looks_before_training(plugin):
    """Passes without a backward must leave nothing gathered that later edits or optimizers would miss."""
    trained = start(plugin, "sgd")
    with torch.inference_mode():
        trained.model(trained.batch()[0])
    trained.model(trained.batch()[0])
    with torch.no_grad():
        for parameter in trained.model.parameters():
            parameter.clamp_(-0.3, 0.3)
    return trained.train(2).values()


@pytest.mark.parametrize("plugin", ["zero2", "zero3", DEEPSPEED[1]])
def test_passes_without_backward(plugin):
    assert_all_match(run(2, looks_before_training, plugin), looks_before_training(None))


def one_loss_from_several_passes(plugin):
    trained = start(plugin, "sgd", model=Routed)
    loss = sum(trained.model(torch.ones(1, 10), torch.tensor([route])) for route in range(3))
    trained.booster.backward(loss, trained.optimizer) if plugin else loss.backward()
    trained.optimizer.step()
    return trained.values()


def test_one_loss_from_passes_that_use_different_parameters():
    assert_all_match(run(2, one_loss_from_several_passes, "ddp"), one_loss_from_several_passes(None))
