"""Gradients are averaged during the backward pass, in one order on all ranks, with the results of one process."""

import contextlib
from dataclasses import replace
from itertools import groupby
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from booster import Booster
from booster.plugins import distributed
from tests import accelerator
from tests.ranks import run
from tests.splitting import POLICY, job, stored_values
from tests.training import assert_same, rank, start, values_of

OWNERS = "zero1:reduce_to_owner"
REDUCERS = ["hybrid", OWNERS]


def watch_collectives(events):
    """Use small buckets, and note each launch. Each also blocks, which is the worst that NCCL may do: ranks that launch
    collectives in different orders then hang."""
    distributed._BUCKET_BYTES = 600

    def watch(name):
        original = getattr(dist, name)

        def call(tensor, *args, **kwargs):
            events.append(("bucket" if kwargs.get("async_op") and name != "broadcast" else name, tensor.nbytes))
            if work := original(tensor, *args, **kwargs):
                work.wait()
            return work

        setattr(dist, name, call)

    for name in ("all_reduce", "reduce", "broadcast", "all_to_all_single"):
        watch(name)


def watch_gradients(model, events):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _: events.append(("gradient", 0)))


def share_launched_in_pass(events):
    """The share of the buckets' bytes that were under way before the last gradient was there."""
    last = max(number for number, (kind, _) in enumerate(events) if kind == "gradient")
    sizes = [(number < last, size) for number, (kind, size) in enumerate(events) if kind == "bucket"]
    return sum(size for early, size in sizes if early) / sum(size for _, size in sizes)


class Chain(nn.Module):
    """`spare` is never used. `rare` is used for the samples whose first input is positive."""

    def __init__(self, reentrant=None, shared=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(12, 12) for _ in range(8))
        self.rare, self.spare, self.reentrant = nn.Linear(12, 12), nn.Linear(12, 12), reentrant
        self.order = [*range(8), *[7] * shared]

    def forward(self, x):
        chosen, x = x[:, :1] > 0, x.detach().requires_grad_()
        for layer in (self.layers[number] for number in self.order):
            x = x + (layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)).tanh()
        return x + self.rare(x) * chosen if chosen.any() else x


class Loop:
    """Rank 1's rows use `rare` in odd steps, and no other rows ever do."""

    def __init__(self, plugin, precision=None, **options):
        torch.manual_seed(0)
        self.model, self.booster, self.step = Chain(**options), None, 0
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)
        if plugin is not None:
            self.booster = Booster("cpu", precision, plugin)
            self.model, self.optimizer, *_ = self.booster.boost(self.model, self.optimizer)

    def loss(self, micro=0):
        x = torch.randn(6, 12, generator=torch.Generator().manual_seed(10 * self.step + micro))
        x[:, 0] = -1
        x[3, 0] = self.step % 2
        return self.model(x.chunk(dist.get_world_size())[rank()] if self.booster else x).square().mean()

    def train(self, steps, how="booster", passes=1):
        for _ in range(steps):
            for micro in range(passes):
                defer = self.booster and "no_sync" in how and micro == 1
                with self.booster.no_sync(self.model) if defer else contextlib.nullcontext():
                    self.backward(self.loss(micro), how, micro + 1, passes * (passes + 1) / 2)
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none="keep" not in how)
            self.step += 1
        return self

    def backward(self, loss, how, weight, total):
        if self.booster and "weights" in how:
            self.booster.backward(loss, self.optimizer, weight=weight)
        elif self.booster and "plain" not in how:
            self.booster.backward(loss * weight / total, self.optimizer)
        else:
            (loss * weight / total).backward()

    def weights(self):
        return values_of(self.model)["weights"]


def one_step_of_events(plugin, how, **options):
    watch_collectives(events := [])
    loop = Loop(plugin, **options).train(2, how)
    watch_gradients(loop.model, events)
    events.clear()
    loop.train(1, how)
    return events


@pytest.mark.parametrize(
    ("plugin", "how", "reentrant"),
    [("hybrid", "booster", None), ("hybrid", "plain", False), ("hybrid", "booster", True), (OWNERS, "plain", None)],
)
def test_buckets_leave_while_gradients_are_still_computed(plugin, how, reentrant):
    for events in run(2, one_step_of_events, plugin, how, reentrant=reentrant):
        assert "all_reduce" not in dict(events)  # Nothing had to be averaged again.
        assert share_launched_in_pass(events) > 0.8


VARIANTS = [
    ("booster", 1, {}),
    ("plain,keep", 2, {}),
    ("no_sync", 3, {"reentrant": False}),
    ("weights,no_sync", 3, {"reentrant": True, "shared": True}),
]


def all_variants(plugin):
    if plugin is not None:
        watch_collectives([])
    return [Loop(plugin, **options).train(4, how, passes).weights() for how, passes, options in VARIANTS]


@pytest.mark.parametrize("plugin", REDUCERS)
def test_unused_parameters_accumulation_and_checkpointing_train_as_in_one_process(plugin):
    expected = all_variants(None)
    assert_same(expected[0]["spare.weight"], Loop(None).weights()["spare.weight"])
    assert_same(run(3, all_variants, plugin), [expected] * 3, 1e-6)


def in_fp16(plugin):
    watch_collectives([])
    return Loop(f"{plugin}{',' if ':' in plugin else ':'}initial_scale=64", "fp16").train(3, "no_sync", 3).weights()


@pytest.mark.parametrize("plugin", REDUCERS)
def test_fp16_is_that_of_ddp(plugin):
    assert_same(run(2, in_fp16, plugin), run(2, in_fp16, "ddp"), 1e-5)


def freezing(plugin):
    """Rank 0 alone freezes a layer that it does not use. Later, all freeze another for a while."""
    events = []
    if plugin is not None:
        watch_collectives(events)
    loop = Loop(plugin)
    loop.model.rare.requires_grad_(plugin is None or rank() == 1)
    loop.train(2).model.layers[3].requires_grad_(False)
    loop.train(1)
    events.clear()
    loop.train(1)
    traffic = sum(size for kind, size in events if kind == "bucket")
    loop.model.layers[3].requires_grad_(True)
    return loop.train(2).weights(), traffic


def test_ranks_may_freeze_different_layers_and_frozen_ones_are_not_sent():
    for weights, traffic in run(2, freezing, "hybrid"):
        assert_same(weights, freezing(None)[0], 1e-6)
        assert traffic == 9 * 13 * 12 * 4


def after_a_failed_pass(plugin):
    def fail(_):
        raise MemoryError

    def failed_pass(layer):
        with loop.model.layers[layer].bias.register_hook(fail), pytest.raises(MemoryError):
            loop.booster.backward(loop.loss() * 100, loop.optimizer)

    distributed._BUCKET_BYTES = 600
    loop = Loop(plugin).train(3)
    failed_pass(1 + 3 * rank())
    loop.optimizer.zero_grad()
    weights = loop.train(2).weights()
    loop.step = 6
    failed_pass(1)
    for parameter in loop.model.parameters():
        parameter.grad = None
    with pytest.raises(RuntimeError, match=r"call optimizer\.zero_grad\(\) on all ranks"):
        loop.train(1)
    return weights


@pytest.mark.parametrize("plugin", REDUCERS)
def test_the_gradients_of_a_failed_pass_never_reach_a_step(plugin):
    assert_same(run(2, after_a_failed_pass, plugin), [Loop(None).train(5).weights()] * 2, 1e-6)


def two_models_and_three_optimizers(plugin):
    loop, second = Loop(None), Chain()
    models = [loop.model, second]
    parts = [loop.model.layers[:4], nn.ModuleList([*loop.model.layers[4:], loop.model.rare]), second]
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in parts]
    if plugin is not None:
        watch_collectives([])
        loop.booster = Booster("cpu", plugin=plugin)
        for number, which in enumerate((0, 0, 1)):
            models[which], optimizers[number], *_ = loop.booster.boost(models[which], optimizers[number])
    loop.model = lambda x: models[0](x) + models[1](x)
    for loop.step in range(4):
        if plugin is not None and loop.step < 2:
            loop.booster.backward(loop.loss(), optimizers[1])
        else:
            loop.loss().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [values_of(model) for model in models]


@pytest.mark.parametrize("plugin", REDUCERS)
def test_one_loss_for_several_models_and_optimizers(plugin):
    assert_same(run(2, two_models_and_three_optimizers, plugin), [two_models_and_three_optimizers(None)] * 2, 1e-6)


def sparse(plugin):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1))
    optimizers = [torch.optim.SparseAdam(model[0].parameters()), torch.optim.SGD(model[1].parameters(), 0.1)]
    if plugin is not None:
        booster = Booster("cpu", plugin=plugin)
        optimizers = [booster.boost(model, optimizer)[1] for optimizer in optimizers]
        model = booster.boost(model)[0]
    for step in range(3):
        tokens = torch.arange(4) + step
        model(tokens.chunk(2)[rank()] if plugin else tokens).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return values_of(model)


@pytest.mark.parametrize("plugin", REDUCERS)
def test_sparse_gradients_stay_sparse(plugin):
    assert_same(run(2, sparse, plugin), [sparse(None)] * 2, 1e-6)


def split_job(plugin, name, folder, **arguments):
    watch_collectives(events := [])
    trained = job(plugin, name, **arguments)
    watch_gradients(trained.model, events)
    trained.train(2)
    events.clear()
    trained.train(1)
    seen = list(events)
    trained.save(folder)
    return seen


def assert_trains_as_plain(folder, name, **config):
    reference = job(None, name, **config)
    reference.train(3)
    assert_same(stored_values(folder, name, **config), values_of(reference.model, reference.optimizer), 1e-5)


@pytest.mark.slow_except("interleaved")
@pytest.mark.parametrize(
    "options",
    [
        "tp_size=2,num_microbatches=2",
        "pp_size=2,microbatch_size=1",
        "pp_size=2,pp_style=interleaved,microbatch_size=1",  # The replicas have 4 and 3 rows.
    ],
)
def test_split_models_overlap_in_their_last_microbatch(tmp_path, options):
    for events in run(4, split_job, f"hybrid:{options}", "llama", tmp_path, rows=7):
        assert share_launched_in_pass(events) > 0.4
        sizes = [size for kind, size in events if kind == "bucket"]
        assert sum(sizes) < 0.6 * sum(p.nbytes for p in job(None, "llama").model.parameters())  # Each goes once.
    assert_trains_as_plain(tmp_path, "llama", rows=7)


@pytest.mark.slow_except("-4")
@pytest.mark.parametrize(("options", "ranks"), [("", 4), ("activation_checkpointing", 2)])
def test_buckets_and_expert_exchanges_have_one_order_though_some_experts_are_idle(tmp_path, options, ranks):
    config = {"experts": 4, "favourites": 1}
    policy = {"custom_policy": replace(POLICY, experts="blocks.*.experts")}
    results = run(ranks, split_job, f"moe:ep_size=2,{options}", "own", tmp_path, options=policy, **config)
    orders = [[kind for kind, _ in events if kind != "gradient"] for events in results]
    assert all(order == orders[0] for order in orders)
    assert [kind for kind, _ in groupby(orders[0])].count("bucket") >= 2  # with exchanges between
    assert "all_reduce" not in orders[0][orders[0].index("bucket") :]
    assert_trains_as_plain(tmp_path, "own", **config)


def bytes_sent(plugin):
    """In units of the model's size, on a ring of many ranks, where an all-reduce sends each byte twice."""
    loop, sent = Loop(plugin).train(1), 0
    with contextlib.ExitStack() as stack:
        names = ("all_reduce", "reduce", "broadcast")
        spies = [stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names]
        loop.train(1)
    for spy, times in zip(spies, (2, 1, 1), strict=True):
        sent += times * sum(call.args[0].nbytes for call in spy.call_args_list)
    return sent / sum(parameter.nbytes for parameter in loop.model.parameters())


def test_reducing_to_owners_saves_a_third_of_the_traffic():
    # A tenth of the weights are unused, and so are not sent back.
    assert run(3, bytes_sent, OWNERS) == pytest.approx([1.9] * 3)
    assert run(3, bytes_sent, "hybrid:zero_stage=1") == pytest.approx([2.9] * 3)


def clipping(plugin):
    trained = start(plugin, "adamw")
    for _ in range(2):
        inputs, targets = trained.batch()
        F.cross_entropy(trained.model(inputs), targets).backward()
        parameters = [parameter for parameter in trained.model.parameters() if parameter.requires_grad]
        torch.autograd.grad(trained.model(inputs).sum(), parameters)
        nn.utils.clip_grad_value_(parameters, 0.02, foreach=False)
        if plugin is None:
            norms = [nn.utils.clip_grad_norm_(parameters, 0.01, kind) for kind in ("inf", 2.0)]
        else:
            with pytest.raises(RuntimeError, match="only the rank that updates a parameter has its gradient"):
                nn.utils.clip_grad_norm_(parameters, 0.01)
            norms = [trained.optimizer.clip_grad_by_norm(0.01, kind) for kind in ("inf", 2.0)]
        trained.optimizer.step()
        trained.model.zero_grad(set_to_none=False)
    return norms, values_of(trained.model)


def test_with_owners_boosters_clipping_is_exact_and_torchs_raises():
    assert_same(run(2, clipping, OWNERS), [clipping(None)] * 2, 1e-5)


class Forked(Chain):
    """Half of its layers run on a stream of their own."""

    def forward(self, x):
        main = torch.accelerator.current_stream()
        self.side = getattr(self, "side", None) or torch.Stream()
        self.side.wait_stream(main)
        with self.side:
            other = sum(layer(x) for layer in self.layers[::2])
        own = sum(layer(x) for layer in self.layers[1::2])
        main.wait_stream(self.side)
        return own * other


def on_devices(plugin):
    distributed._BUCKET_BYTES = 1300
    torch.manual_seed(0)
    model, booster = Forked(), Booster(plugin=plugin)
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), 0.01))
    for step in range(3):
        x = torch.randn(4, 12, generator=torch.Generator().manual_seed(step))
        x = x.chunk(dist.get_world_size())[rank()].to(booster.device)
        with accelerator.counting() as counts:
            booster.backward(model(x).square().mean(), optimizer)
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model), dict(counts.syncs)


@pytest.mark.gpu
@pytest.mark.parametrize("plugin", REDUCERS)
def test_buckets_follow_the_models_streams_and_the_host_does_not_wait(plugin):
    ((expected, _),) = run(1, on_devices, "single", gpu=True)
    for values, syncs in run(min(2, accelerator.device_count()), on_devices, plugin, gpu=True):
        assert_same(values, expected, 1e-5)
        assert not syncs


def waits_of_expert_layers():
    policy = {"custom_policy": replace(POLICY, experts="blocks.*.experts")}
    trained = job("moe:ep_size=2", "own", device=None, options=policy, experts=4)
    trained.train(1)
    with accelerator.counting() as counts:
        trained.train(1)
    return sum("hybrid.experts" in report.line for report in counts.of("sync")), accelerator.is_simulated()


@pytest.mark.gpu
def test_the_host_waits_once_for_each_layer_of_experts():
    if accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    for waits, counted in run(2, waits_of_expert_layers, gpu=True):
        assert waits == 3 * counted
