"""The simulated accelerator keeps the rules that the other tests rely on it to enforce."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import accelerator
from tests.devices.jobs import needs_counters, needs_two
from tests.ranks import run

pytestmark = [pytest.mark.gpu, needs_counters, needs_two]


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def late_copies():
    values, side = torch.arange(4.0, device="sim"), torch.Stream()
    first, second = torch.zeros(2, 4, pin_memory=True)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        first.copy_(values, non_blocking=True)
        copied = side.record_event()
        second.copy_(values, non_blocking=True)
    torch.accelerator.current_stream().synchronize()
    assert first.isnan().all() and not copied.query()
    copied.synchronize()
    assert first.tolist() == [0, 1, 2, 3] and second.isnan().all() and copied.query()
    torch.accelerator.current_stream().wait_stream(side)
    assert second.isnan().all()
    values.sum().item()
    assert second.tolist() == [0, 1, 2, 3]

    values.copy_(first, non_blocking=True)
    first.fill_(7)  # too early
    assert values.tolist() == [7] * 4
    first.copy_(values + 1, non_blocking=True)
    while not torch.accelerator.current_stream().query():
        pass
    assert first.tolist() == [8] * 4


def races():
    matrix, side, main = torch.zeros(4, 4, device="sim"), torch.Stream(), torch.accelerator.current_stream()
    with side, pytest.raises(RuntimeError, match=r"Race between streams: .* reads memory that aten::zero_"):
        matrix.sum()
    side.wait_stream(main)
    with side:
        matrix[:, :2].add_(1)
    matrix[:, 2:].add_(2)
    with pytest.raises(RuntimeError, match="Race between streams"):
        matrix[:, 1:3].add_(2)
    main.wait_stream(side)
    assert matrix.tolist() == [[1, 1, 2, 2]] * 4

    for records in (False, True):
        temporary = torch.ones(4, device="sim")
        side.wait_stream(main)
        with side:
            temporary.sum()
        if records:
            temporary.record_stream(side)
        with accelerator.counting() as counts:
            del temporary
            torch.ones(4, device="sim")
        assert len(counts.of("freed in use")) == (not records)


def collectives():
    values = torch.ones(4, 2, device="sim")
    work = dist.all_reduce(values, async_op=True)
    with pytest.raises(RuntimeError, match="Race between streams"):
        values.sum()
    work.wait()
    assert dist.all_reduce(values, async_op=True).get_future().wait()[0].tolist() == [[4, 4]] * 4
    for refused in (values[:, 0], values.to_sparse(), values.short()):
        with pytest.raises(RuntimeError, match="NCCL"):
            dist.all_reduce(refused)
    with pytest.raises(RuntimeError, match="NCCL"):
        dist.all_gather([values.cpu(), values.cpu()], values)


def placement():
    values = torch.ones(2, device="sim")
    assert (values * torch.tensor(3)).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([values, torch.ones(2)])


def counters():
    torch.accelerator.reset_peak_memory_stats()
    before, pinned_before = torch.accelerator.memory_allocated(), accelerator.pinned_bytes()
    with accelerator.counting() as counts:
        values = torch.ones(250).to("sim", non_blocking=True)
        (values * 2).cpu(), values[0].item(), values.nonzero(), torch.Stream()
        pinned = values.to("cpu", non_blocking=True)
    assert counts.syncs == {"copy to host": 1, "item": 1, "aten::nonzero": 1} and f"item at {__name__}:" in str(counts)
    assert (counts.streams, counts.pageable_copies, counts.bytes("pinned copy")) == (1, 2, 1000)
    assert accelerator.pinned_bytes() - pinned_before == pinned.nbytes
    assert torch.accelerator.memory_allocated() - before == 1000
    assert torch.accelerator.max_memory_allocated() - before == 3000


def random_numbers():
    host, device = torch.get_rng_state(), torch.sim.get_rng_state()
    draws = [nn.functional.dropout(torch.rand(32, device="sim")).tolist() for _ in range(2)]
    torch.sim.set_rng_state(device)
    assert nn.functional.dropout(torch.rand(32, device="sim")).tolist() == draws[0] != draws[1]
    assert torch.get_rng_state().equal(host)


def autocast():
    layer, inputs = nn.Linear(2, 2, device="sim"), torch.ones(2, device="sim")
    with torch.autocast("sim", torch.float16):
        outputs = layer(inputs)
        assert (outputs.dtype, outputs.softmax(0).dtype, outputs.exp().dtype) == (torch.half, torch.float, torch.float)
    outputs.sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1]] * 2


def contexts():
    own = dist.get_rank()
    assert set(accelerator.contexts()) == {own}
    in_thread(lambda: torch.accelerator.synchronize(own))
    assert set(accelerator.contexts()) == {own, 0}


def check_all():
    for check in (late_copies, races, collectives, placement, counters, random_numbers, autocast, contexts):
        check()


def test_the_simulation_keeps_cudas_rules():
    run(2, check_all, gpu=True)
