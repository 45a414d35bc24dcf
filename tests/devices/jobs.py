"""Running many cases in one job, since starting ranks on CUDA takes seconds."""

import gc
import importlib.util
from unittest import mock

import pytest
import torch

from booster.plugins import distributed
from tests import accelerator
from tests.ranks import run
from tests.training import DEEPSPEED, GEMINI

ON_DEVICE = {"device": None}
"""The options of a Booster that finds its own device."""

needs_counters = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the simulated accelerator's counters")
needs_two = pytest.mark.skipif(accelerator.device_count() < 2, reason="needs two devices")
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")

HOST_GEMINI = "gemini:offload_optim_frac=1,offload_param_frac=0.5,pin_memory"
FAMILIES = {
    "common": ["ddp", "zero3", HOST_GEMINI],
    "zero": ["zero1", "zero2", "zero2:cpu_offload,pin_memory=False", "zero3:cpu_offload"],
    "gemini": [GEMINI, "gemini_auto", "gemini_auto:memory_budget=1MB"],
    "hybrid": [*(f"hybrid:zero_stage={stage}" for stage in range(3)), "hybrid:zero_stage=3,cpu_offload"],
    "deepspeed": [*DEEPSPEED, f"{DEEPSPEED[1]},offload_optimizer", f"{DEEPSPEED[2]},offload_optimizer,offload_param"],
}
MARKS = {"common": [], "deepspeed": [pytest.mark.slow, needs_deepspeed]}
every_family = pytest.mark.parametrize(
    "plugins", [pytest.param(each, id=name, marks=MARKS.get(name, pytest.mark.slow)) for name, each in FAMILIES.items()]
)
"""Runs a test on all plugins and ways to offload, a few in each job. The quick suite has only the first few."""


def ranks():
    """Two simulated devices show all that more would. Of real ones, as many as divide the tests' batches."""
    return max(
        count for count in (1, 2, 4, 8) if count <= (torch.cuda.device_count() or min(2, accelerator.device_count()))
    )


def on_devices(*cases, world_size=None, **options):
    """Rank 0's result of each case, a function without arguments. None may touch another rank's device."""
    return run(world_size or ranks(), _run_cases, cases, **{"gpu": True, **options})[0]


def _run_cases(cases):
    results = []
    for case in cases:
        try:
            with accelerator.counting() as counts:
                results.append(case())
            assert_only_own_context()
            endangered = counts.of("freed in use")
            assert not endangered, f"Memory was reused while another stream may still use it: {endangered}"
        except BaseException as error:
            raise AssertionError(f"in the case {case!r:.300}") from error
        gc.collect()  # Its memory must not count for the next.
    return results


def boost_measured(booster, model, optimizer):
    """The boosted model and optimizer, and the most device memory that boosting took, in units of the model's size."""
    size = sum(parameter.nbytes for parameter in model.parameters())
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    with mock.patch.object(distributed, "_BUCKET_BYTES", size // 32):  # as small a part as of a real model
        model, optimizer = booster.boost(model, optimizer)[:2]
    return model, optimizer, (torch.accelerator.max_memory_allocated() - before) / size


def assert_only_own_context():
    if accelerator.is_simulated():
        opened = accelerator.contexts()
    else:
        opened = {
            index: "CUDA" for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)
        }
    own = torch.accelerator.current_device_index()
    assert opened.keys() <= {own}, f"The rank of device {own} has a context on another: {opened}"
