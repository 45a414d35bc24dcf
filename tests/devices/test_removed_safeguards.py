"""The device tests fail if Booster loses one of its waits, or one of its choices of a device."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest

from tests.devices.jobs import needs_counters, needs_two, on_devices
from tests.devices.test_launching import trained
from tests.devices.test_saving import large_tensors

pytestmark = [pytest.mark.gpu, needs_counters]


def without(safeguard, case):
    with mock.patch(safeguard, lambda *_: nullcontext()):
        case()


@pytest.mark.parametrize(
    ("safeguard", "use_async", "symptom"),
    [
        ("buffers.CopyStream.flush", True, "Race between streams: aten::zero_ .* writes memory that copy to host"),
        ("streams.Fence.wait", False, "Race between streams: copy to .* that aten::.* on stream 0 may still be"),
    ],
    ids=["for the copy", "for the training stream"],
)
def test_a_missing_wait_fails(tmp_path, safeguard, use_async, symptom):
    saving = partial(large_tensors, "ddp", use_async, tmp_path)
    with pytest.raises(AssertionError, match=symptom):
        on_devices(partial(without, f"booster.checkpoint_io.core.{safeguard}", saving))


@needs_two
def test_a_rank_that_does_not_choose_its_device_fails():
    with pytest.raises(AssertionError, match="Expected all tensors to be on the same device"):
        on_devices(partial(without, "torch.accelerator.set_device_index", partial(trained, "zero3")), launch=False)


@needs_two
def test_a_thread_that_does_not_choose_its_device_fails(tmp_path):
    """The launcher has chosen the main thread's by then."""
    saving = partial(without, "torch.accelerator.device_index", partial(large_tensors, "ddp", "overlap", tmp_path))
    with pytest.raises(AssertionError, match=r"has a context on another: .*\(booster-"):
        on_devices(partial(without, "torch.accelerator.set_device_index", saving))
