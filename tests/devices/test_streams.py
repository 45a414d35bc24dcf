"""Copies between the host and a device use lasting streams and threads, pinned memory, and events."""

import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from booster import Booster, CheckpointManager, read_tensors
from booster.checkpoint_io.core import thread_pool
from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.torch_internals import local_tensor
from booster.checkpoint_io.save import pipeline
from booster.checkpoint_io.save.overlapped_staging import OverlappedSnapshot
from booster.plugins import distributed
from booster.plugins.torch_internals import run_first_after_accumulation
from tests import accelerator
from tests.devices.jobs import ON_DEVICE
from tests.ranks import run
from tests.training import assert_same, rank, start, values_of


def on_devices(function, *args):
    return run(min(2, accelerator.device_count()), function, *args, gpu=True)


def assert_within_budget(counts):
    """The pool of chunks may still grow, when more threads are busy at once than ever before."""
    assert not counts.syncs["device"] and not counts.streams, str(counts)
    assert {report.amount for report in counts.of("pin")} <= {CHUNK_BYTES}, str(counts)
    assert not counts.of("freed in use"), str(counts)
    assert accelerator.contexts().keys() <= {rank()}, accelerator.contexts()


def build(plugin):
    """Weights of 256 KiB, which an overlapping save copies late, and biases, which it clones."""
    torch.manual_seed(0)
    booster, model = Booster(plugin=plugin), nn.Sequential(*(nn.Linear(256, 256) for _ in range(3)))
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    return booster, {"model": model, "optimizer": optimizer}


def step(booster, state):
    booster.backward(state["model"](torch.ones(2, 256, device=booster.device)).square().mean(), state["optimizer"])
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def saves_and_loads(folder):
    """The script trains on a stream of its own, and nothing waits for a step before the save does."""
    booster, state = build("zero3")
    torch.accelerator.synchronize()
    torch.accelerator.set_stream(torch.Stream())
    for use_async in (False, True, "overlap"):
        for _ in range(3):
            step(booster, state)
            with accelerator.counting() as counts:
                booster.save_checkpoint(folder / "run", state, use_async=use_async)
                booster.wait()
            expected = values_of(*state.values())
            step(booster, state)
            with accelerator.counting() as load_counts:
                booster.load_checkpoint(folder / "run", state)
            assert_same(values_of(*state.values()), expected)
        for each in (counts, load_counts):
            assert_within_budget(each)
            assert each.pageable_copies <= 3, str(each)  # Only samples of the values travel that way.
    return [report for report in counts.of("sync") if report.thread == "MainThread"]


@pytest.mark.gpu
def test_saves_and_loads_wait_for_the_scripts_stream_alone(tmp_path):
    for waits_in_overlapping_call in on_devices(saves_and_loads, tmp_path):
        assert not waits_in_overlapping_call


def overlapped_copy(folder):
    booster, state = build("zero3")
    step(booster, state)
    booster.save_checkpoint(folder, state, use_async="overlap")
    booster.wait()
    step(booster, state)
    expected, gate = values_of(state["model"])["weights"], threading.Event()
    landing, seen = torch.zeros(4, pin_memory=True), []
    plan, verify = pipeline.exchange_plan, OverlappedSnapshot.verify

    def held_back(*args):
        gate.wait()
        return plan(*args)

    def after_the_write(snapshot):
        seen.append(landing.clone())
        verify(snapshot)

    with (
        mock.patch.object(pipeline, "exchange_plan", held_back),
        mock.patch.object(OverlappedSnapshot, "verify", after_the_write),
    ):
        booster.save_checkpoint(folder, state, use_async="overlap")
        landing.copy_(torch.ones(4, device=booster.device), non_blocking=True)
        gate.set()
        booster.wait()
    assert_same(read_tensors(folder, part="model"), expected)
    return accelerator.is_simulated() and bool(seen[0].eq(1).any())


@pytest.mark.gpu
def test_an_overlapped_copy_does_not_wait_for_what_is_queued_after_the_call(tmp_path):
    """On the simulation, a copy lands only when the host waits for it."""
    assert not any(on_devices(overlapped_copy, tmp_path))


def managed(folder):
    booster, state = build("ddp")
    step(booster, state)
    with CheckpointManager(booster, folder, state) as manager:
        for number in (1, 2):
            with accelerator.counting() as counts:
                manager.save(number)
                manager.wait()
        assert_within_budget(counts)
        held = accelerator.pinned_bytes() if accelerator.is_simulated() else None
    return None if held is None else held - accelerator.pinned_bytes()


@pytest.mark.gpu
def test_a_manager_pins_its_snapshot_once_and_frees_it_when_it_closes(tmp_path):
    for freed in on_devices(managed, tmp_path):
        assert freed is None or freed >= 1 << 20


def gemini_step(options):
    trained = start(f"gemini:chunk_size_m=0.00003,{options}", booster=ON_DEVICE).train(2)
    inputs, targets = trained.batch()
    trained.booster.backward(nn.functional.cross_entropy(trained.model(inputs), targets), trained.optimizer)
    exchanges = mock.patch.object(distributed, "all_reduce_max", wraps=distributed.all_reduce_max)
    before = set(threading.enumerate())
    with accelerator.counting() as counts, exchanges as exchange:
        trained.optimizer.step()
    assert {thread.name for thread in set(threading.enumerate()) - before} <= {"booster-idle"}
    assert {"booster-fetch_0", "booster-offload_0"} <= {thread.name for thread in before}
    assert_within_budget(counts)
    assert not counts.pageable_copies, str(counts)
    return values_of(trained.model), exchange.call_count


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "exchanges"),
    [("offload_optim_frac=1", 0), ("offload_optim_frac=1,offload_disk_frac=0.5,pin_memory,prefetch_chunks=2", 1)],
)
def test_geminis_step(options, exchanges):
    expected = values_of(start(None).train(3).model)
    for values, count in on_devices(gemini_step, options):
        assert_same(values, expected, 1e-4)
        assert count == exchanges


def test_workers_keep_their_threads_but_not_their_items():
    def threads_at_work():
        together, names = threading.Barrier(3), set()
        thread_pool.parallel_map(lambda _: (together.wait(), names.add(threading.current_thread())), [item] * 3)
        return names

    item = torch.ones(1)
    assert threads_at_work() == threads_at_work()
    reference, item = weakref.ref(item), None
    assert reference() is None


def offloaded(plugin):
    """Hooks and accumulation read gradients on the host. After a forward pass, a script may edit the weights there."""
    trained = start(plugin, "sgd", *["cpu_offload"] * bool(plugin), booster=ON_DEVICE).train(1)
    with accelerator.counting() as counts:
        trained.train(1)
    sums = []
    trained.model.embed.weight.register_post_accumulate_grad_hook(lambda p: sums.append(local_tensor(p.grad).sum()))
    trained.train(1, micros=2).train(1)
    assert all(each.isfinite() for each in sums) and len(sums) == 3
    values, tokens = values_of(trained.model), torch.arange(4, device=trained.batch().device)
    with torch.no_grad():
        outputs = trained.model(tokens)
        assert plugin is None or torch.accelerator.current_stream().query()
    assert counts.pageable_copies <= 1 and not counts.syncs["copy to host"], str(counts)  # The batch is pageable.
    return values, outputs.cpu()


@pytest.mark.gpu
@pytest.mark.parametrize("plugin", ["zero2", "zero3", "hybrid:zero_stage=3,block_classes=Block"])
def test_offloaded_shards_are_pinned_and_the_host_waits_before_it_uses_them(plugin):
    for result in on_devices(offloaded, plugin):
        assert_same(result, offloaded(None), 1e-4)


def test_the_wait_for_a_gradient_goes_before_the_scripts_hooks_and_only_where_there_are_some():
    watched, plain, calls = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    watched.register_post_accumulate_grad_hook(lambda _: calls.append("script"))

    def wait(_):
        calls.append("wait")

    for tensor in (watched, watched, plain):
        run_first_after_accumulation(tensor, wait)
    (watched + plain).backward()
    assert calls == ["wait", "script"]
