"""What a step and `boost` may cost on a device. docs/devices.md has the same figures."""

from functools import partial

import pytest
import torch
from torch import nn

from booster import Booster
from tests import accelerator
from tests.devices.jobs import HOST_GEMINI, ON_DEVICE, boost_measured, every_family, needs_counters, on_devices, ranks
from tests.training import DEEPSPEED, start, with_options

pytestmark = pytest.mark.gpu
DS2_OFFLOADED, DS3_OFFLOADED = f"{DEEPSPEED[1]},offload_optimizer", f"{DEEPSPEED[2]},offload_optimizer,offload_param"

SYNCS = {
    "zero2:cpu_offload,pin_memory=False": (1, 13),
    "zero3:cpu_offload": (2, 13),
    "hybrid:zero_stage=3,cpu_offload": (2, 13),
    HOST_GEMINI: (2, 12),
    DEEPSPEED[0]: (0, 3),
    DEEPSPEED[1]: (0, 3),
    DEEPSPEED[2]: (0, 5),
    DS2_OFFLOADED: (3, 15),
    DS3_OFFLOADED: (3, 20),
}
"""How often Booster's code, and that of torch or DeepSpeed, make a step wait for the device. Other plugins never do."""


def steady_step(plugin, precision=None):
    """What the fourth step costs, with clipping. The batch is on the device already."""
    training = start(plugin, "adamw", "max_norm=1", booster={**ON_DEVICE, "mixed_precision": precision}).train(3)
    batch = training.batch()
    training.batch = lambda *_: batch
    with accelerator.counting() as counts:
        training.train(1)
    return counts


def blocking(counts):
    """The waits of the threads that train, apart for Booster's lines and for other libraries'. Gemini's own threads
    also wait for each copy of offloaded state, which does not count."""
    waits = [report for report in counts.of("sync") if not report.thread.startswith("booster")]
    ours = sum(report.line.startswith("booster.") for report in waits)
    return ours, len(waits) - ours


@needs_counters
@every_family
def test_synchronisations_in_a_step(plugins):
    for plugin, counts in zip(plugins, on_devices(*(partial(steady_step, each) for each in plugins)), strict=True):
        ours, theirs = SYNCS.get(plugin, (0, 0))
        assert blocking(counts)[0] <= ours and blocking(counts)[1] <= theirs, f"{plugin}:\n{counts}"
        assert not counts.streams and ("deepspeed" in plugin or not counts.syncs["device"]), f"{plugin}:\n{counts}"


def step_from_a_loader(plugin, precision):
    """With BatchNorm, whose buffers the ranks share after each step."""
    booster, model = Booster(None, precision, plugin), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model, optimizer = booster.boost(model, torch.optim.AdamW(model.parameters()))[:2]
    batches = iter(booster.plugin.prepare_dataloader(torch.randn(200, 4), 4, pin_memory=True))
    for _ in range(4):
        with accelerator.counting() as counts:
            booster.backward(model(next(batches)).square().mean() / 1000, optimizer)
            optimizer.step()
            optimizer.zero_grad()
    return counts


@needs_counters
def test_a_loader_and_bf16_add_no_synchronisation_and_fp16_one():
    cases = [
        partial(step_from_a_loader, plugin, precision) for plugin in ("ddp", "zero3") for precision in ("bf16", "fp16")
    ]
    for case, counts in zip(cases, on_devices(*cases), strict=True):
        assert counts.syncs.total() == (case.args[1] == "fp16") and not counts.pageable_copies, (
            f"{case.args}:\n{counts}"
        )


class Block(nn.Linear):
    def __init__(self):
        super().__init__(512, 512)


def peak_at_boost(plugin, precision=None):
    model = nn.Sequential(*(Block() for _ in range(32)))
    booster = Booster(None, precision, with_options(plugin))
    return boost_measured(booster, model, torch.optim.AdamW(model.parameters()))[2]


def allowed_peak(plugin, shard):
    """In units of the fp32 model, of which `shard` is one rank's part."""
    if "cpu_offload" in plugin:
        return 0
    return {
        "ddp": 2,  # The weights, and the buckets for the gradients.
        "zero1": 2,
        "hybrid:zero_stage=0": 1,
        "hybrid:zero_stage=1": 1,
        HOST_GEMINI: shard / 2,
        DEEPSPEED[0]: 2,  # It copies the weights into a flat tensor.
        DEEPSPEED[1]: 2,
        DS2_OFFLOADED: 2,
        DEEPSPEED[2]: 1 + 3 * shard,  # A bucket for gradients, here as large as the model, and three flat tensors.
        DS3_OFFLOADED: 1,
    }.get(plugin, shard)


@every_family
def test_peak_memory_at_boost(plugins):
    """The margin is for one block that is whole while it is sharded, and for the trial of the optimizer."""
    for plugin, peak in zip(plugins, on_devices(*(partial(peak_at_boost, each) for each in plugins)), strict=True):
        assert peak <= allowed_peak(plugin, 1 / ranks()) + 0.15, plugin
