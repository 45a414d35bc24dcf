"""A step that goes as usual sends no control message, and ranks that part ways late still get a clear error."""

import time
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from booster import Booster, CheckpointError, CheckpointManager
from booster.checkpoint_io.distributed.optimistic import OptimisticChannel
from booster.plugins import control
from tests.ranks import run
from tests.splitting import job
from tests.training import DEEPSPEED, EVERY_ENGINE, Block, assert_same, rank, start, values_of, with_options


def exchanges():
    """Every control message that a rank waits for goes through this."""
    return mock.patch.object(OptimisticChannel, "_exchange", autospec=True, side_effect=OptimisticChannel._exchange)


def steady_steps(plugins, folder):
    found = {}
    for plugin in plugins:
        trained = start(plugin, "adamw", "max_norm=1", batchnorm=True)
        with CheckpointManager(trained.booster, folder / str(len(found)), trained.state, every_seconds=3600) as manager:
            for step in range(1, 9):
                with exchanges() as exchange:
                    trained.train(1, micros=2)
                    with torch.no_grad():
                        trained.model(trained.batch()[0])
                    manager.maybe_save(step)
                    manager.should_stop()
        found[plugin] = [call.args[2] for call in exchange.call_args_list]
    return found


def test_a_steady_step_waits_for_no_control_message(tmp_path):
    plugins = [
        *EVERY_ENGINE[:-1],
        "gemini",
        "hybrid",
        "hybrid:zero_stage=1",
        "zero1:reduce_to_owner",
        "hybrid:zero_stage=3",
    ]
    assert run(2, steady_steps, plugins, tmp_path) == [{plugin: [] for plugin in plugins}] * 2


def split_steps(plugin, name, depths):
    """What a rank waits for in the last of some steps, for models of different depths."""
    found = []
    for depth in depths:
        trained = job(plugin, name, num_hidden_layers=depth)
        for _ in range(4):
            trained.step = 0  # A batch of a new shape is compared between the ranks that share it.
            with exchanges() as exchange:
                trained.train(1)
        found.append([call.args[2] for call in exchange.call_args_list])
    return found


@pytest.mark.slow_except("sequence")
@pytest.mark.parametrize(
    ("plugin", "name", "expected"),
    [
        # Tensor peers share a seed for dropout.
        ("hybrid:tp_size=2,enable_sequence_parallelism,activation_checkpointing,num_microbatches=3", "llama", 1),
        ("hybrid:pp_size=2,num_microbatches=4", "llama", 0),
        ("moe:ep_size=2", "mixtral", 0),
    ],
)
def test_a_split_models_messages_grow_with_neither_layers_nor_microbatches(plugin, name, expected):
    assert run(2, split_steps, plugin, name, [2, 4]) == [[["a broadcast"] * expected] * 2] * 2


def sequences_of_two_lengths_in_one_backward_pass(plugin):
    trained = job(plugin, "llama")
    batches = [torch.arange(2 * length).view(2, length) for length in (8, 7)]  # Rank 0 has 4 tokens of both.
    loss = sum(trained.model(input_ids=each, labels=each).loss for each in batches)
    trained.booster.backward(loss, trained.optimizer)
    return float(trained.optimizer.clip_grad_by_norm(1e9))


def test_recomputation_knows_the_length_of_each_forward_pass():
    plugin = "hybrid:tp_size=2,enable_sequence_parallelism,activation_checkpointing"
    expected = sequences_of_two_lengths_in_one_backward_pass("single")
    assert run(2, sequences_of_two_lengths_in_one_backward_pass, plugin) == [pytest.approx(expected, rel=1e-5)] * 2


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(0.0) for _ in range(3))
        self.rare = nn.Parameter(torch.ones(10))

    def forward(self, x, skip=None, rare=False, pause=0):
        for number, block in enumerate(self.blocks):
            time.sleep(pause * (number == 1))
            x = x if number == skip else block(x)
        return (x * self.rare if rare else x).square().mean()


def branching(plugin):
    torch.manual_seed(0)
    model = Branching()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    booster = Booster("cpu", plugin=plugin and with_options(plugin))
    return booster, *booster.boost(model, optimizer)[:2]


def step(booster, model, optimizer, **path):
    booster.backward(model(torch.linspace(-1, 1, 40).view(4, 10), **path), optimizer)
    optimizer.step()
    optimizer.zero_grad()


def all_change_their_path(plugin):
    booster, model, optimizer = branching(plugin)
    for skip in (None, None, None, None, 1, None, 2, 2, 0, None):
        time.sleep(0.02 * (rank() == skip))
        step(booster, model, optimizer, skip=skip)
    return values_of(model)


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("plugin", ["zero3", *DEEPSPEED[1:]])
def test_ranks_that_change_their_path_together_train_on(plugin):
    assert_same(run(3, all_change_their_path, plugin)[0], all_change_their_path("single"), 1e-6)


def one_rank_uses_a_rare_parameter(plugin):
    booster, model, optimizer = branching(plugin)
    for number in range(8):
        step(booster, model, optimizer, rare=(number, rank()) == (6, 1))
    return values_of(model)["weights"]["rare"]


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("plugin", ["zero3", "hybrid", DEEPSPEED[0]])
def test_a_parameter_that_one_rank_first_uses_late_gets_its_step(plugin):
    expected = run(2, one_rank_uses_a_rare_parameter, "ddp")[0]
    assert not expected.equal(torch.ones(10))
    assert_same(run(2, one_rank_uses_a_rare_parameter, plugin), [expected] * 2, 1e-6)


def reentrant_block_left_out_once(plugin):
    booster, model, optimizer = branching(plugin)
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=plugin != "ddp")
    for number in range(8):
        inputs = torch.linspace(-1, 1, 40).view(4, 10).requires_grad_()
        time.sleep(0.1 * rank() * (number >= 5))
        with mock.patch("booster.plugins.distributed._BUCKET_BYTES", 1):
            booster.backward(model(inputs, skip=0 if (number, rank()) == (5, 1) else None, rare=True), optimizer)
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model)


def test_one_rank_may_leave_out_a_checkpointed_block_late_in_a_run():
    assert_same(run(2, reentrant_block_left_out_once, "hybrid"), run(2, reentrant_block_left_out_once, "ddp"), 1e-6)


def layer_applied_twice_on_one_rank(plugin):
    booster, model, optimizer = branching(plugin)
    for number in range(7):
        with mock.patch("booster.plugins.distributed._BUCKET_BYTES", 1):
            x = torch.linspace(-1, 1, 40).view(4, 10).requires_grad_() * model.module.rare
            for block in [model.blocks[2]] * ((number, rank()) == (5, 1)) + list(model.blocks):
                x = checkpoint(block, x, use_reentrant=plugin != "ddp")
            time.sleep(0.1 * rank() * (number == 5))
            booster.backward(x.square().mean(), optimizer)
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model)


def test_a_checkpointed_gradient_may_come_late_on_one_rank_late_in_a_run():
    expected = run(2, layer_applied_twice_on_one_rank, "ddp")
    assert_same(run(2, layer_applied_twice_on_one_rank, "hybrid"), expected, 1e-6)


def part_late(plugin, late_rank, folder):
    """The late rank is either the one that strays, so that the others are in a collective by then, or another."""
    booster, model, optimizer = branching(plugin)
    for _ in range(5):
        step(booster, model, optimizer)
    with pytest.raises(RuntimeError, match="Ranks take different paths through the model") as caught:
        step(booster, model, optimizer, skip=1 if rank() == 2 else None, pause=0.5 * (rank() == late_rank))
    if late_rank == 2:
        with pytest.raises(CheckpointError, match="parted ways"):
            booster.save_model(model, folder, shard=True)
    return str(caught.value)


@pytest.mark.slow_except("2-zero3")
@pytest.mark.parametrize("plugin", ["zero3", *DEEPSPEED[1:], "hybrid:zero_stage=3,block_classes=Block"])
@pytest.mark.parametrize("late_rank", [2, 0])
def test_ranks_that_part_ways_late_all_get_the_reason(tmp_path, plugin, late_rank):
    assert len(set(run(3, part_late, plugin, late_rank, tmp_path))) == 1


def penalty_on_one_rank(first_step):
    booster, model, optimizer = branching("ddp")
    for number in range(first_step + 2):
        booster.backward(model(torch.ones(4, 10), rare=True), optimizer)
        if number >= first_step and rank() == 1:
            time.sleep(0.2)
            model.rare.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model)


def late_penalty():
    with pytest.raises(RuntimeError, match="'rare' has a gradient on rank 1 from a backward pass"):
        penalty_on_one_rank(5)


def test_a_backward_pass_on_one_rank_alone_is_averaged_if_it_starts_early_and_refused_if_late():
    first, second = run(2, penalty_on_one_rank, 0)
    assert_same(first, second)
    run(2, late_penalty)


def evaluation_on_one_rank():
    """Both have the usual answer to each check, so only the watchdog can tell that they are at different ones."""
    booster, model, optimizer = branching("zero3")
    for _ in range(3):
        with torch.no_grad():
            model(torch.ones(4, 10))
        step(booster, model, optimizer, rare=True)
    with pytest.raises(RuntimeError, match=r"parted ways: one is at .* and another at"):
        if rank() == 0:
            with torch.no_grad():
                model(torch.ones(4, 10), pause=0.5)
        step(booster, model, optimizer, rare=True, pause=0.5)


def test_the_watchdog_finds_a_rank_that_evaluates_alone():
    run(3, evaluation_on_one_rank)


def step_skipped_on_one_rank():
    booster, model, optimizer = branching("ddp")
    with pytest.raises(RuntimeError, match=r"parted ways.* at a backward pass"):
        for number in range(200):
            booster.backward(model(torch.ones(4, 10), pause=0.05), optimizer)
            if (number, rank()) != (5, 1):
                optimizer.step()


def test_the_watchdog_finds_a_rank_that_skips_a_step():
    run(2, step_skipped_on_one_rank)


def one_rank_is_elsewhere():
    booster, model, optimizer = branching("ddp")
    with mock.patch.object(control, "_STALL_SECONDS", 0.1), mock.patch.object(control.logger, "warning") as warning:
        for number in range(5):
            while (number, rank()) == (4, 1) and not warning.called:
                time.sleep(0.1)
            step(booster, model, optimizer)
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


def test_a_rank_that_the_others_wait_for_says_where_it_is():
    first, (second,) = run(2, one_rank_is_elsewhere)
    assert not first and "waiting for rank 1" in second and "in one_rank_is_elsewhere" in second


def warnings_of_a_default_run(plugin):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        booster, model, optimizer = branching(plugin)
        step(booster, model, optimizer, rare=True)
    return [str(each.message) for each in caught if "unused" in str(each.message)]


def test_torch_advises_against_looking_for_unused_parameters_only_if_the_script_asked_for_it():
    assert run(2, warnings_of_a_default_run, "ddp") == [[], []]
    assert all(run(2, warnings_of_a_default_run, "ddp:find_unused_parameters"))


def sparse_outside_the_model(plugin):
    booster, model, _ = branching(plugin)
    table = nn.Embedding(6, 10, sparse=True)
    optimizer = booster.boost(model, torch.optim.SparseAdam(table.parameters(), 0.1))[1]
    rows = torch.tensor([0, 1, 1, 4]).chunk(booster.plugin.dp_size)[booster.plugin.dp_rank]
    booster.backward(table(rows).square().mean(), optimizer)
    optimizer.step()
    return table.weight.detach()


def test_sparse_gradients_outside_the_model_stay_sparse():
    assert_same(run(2, sparse_outside_the_model, "ddp"), [sparse_outside_the_model("single")] * 2, 1e-6)


def skip_a_failed_backward_pass(plugin):
    """The error comes when the later blocks have their gradients, as running out of memory may."""
    booster, model, optimizer = branching(plugin)
    for number in range(6):
        if number == 3:
            inputs = torch.ones(4, 10, requires_grad=True).clone()
            inputs.register_hook(mock.Mock(side_effect=MemoryError, __name__="fail"))
            with pytest.raises(MemoryError):
                booster.backward(model(inputs), optimizer)
            if plugin != "single":
                with pytest.raises(RuntimeError, match="backward pass has failed"):
                    optimizer.step()
            optimizer.zero_grad()
        step(booster, model, optimizer)
    return values_of(model)


@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="this FSDP cannot go on after an error")
@pytest.mark.parametrize("plugin", ["zero2", "zero3"])
def test_sharded_training_goes_on_after_a_failed_backward_pass_only_without_its_gradients(plugin):
    assert_same(run(2, skip_a_failed_backward_pass, plugin)[0], skip_a_failed_backward_pass("single"), 1e-6)
