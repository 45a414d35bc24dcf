import contextlib
import os
import re
import socket

import pytest
import torch

from booster.checkpoint_io.storage import retry
from tests import s3
from tests.accelerator import build

with contextlib.suppress(ImportError):  # The device tests also run where it is not installed.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")
# No test may find real credentials, ask a cloud's metadata service for some, or fall back on a cloud's endpoint.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "FSSPEC_", "GCE_", "GOOGLE_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:0",
    "NO_GCE_CHECK": "true",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:0",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It would ask Google's gRPC service about each bucket.
}
torch.set_num_threads(1)
# Ranks inherit this. Without it, gloo's polling thread preempts the thread that it waits for, and spins.
with contextlib.suppress(OSError):  # A sandbox may not allow it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marker = item.get_closest_marker("slow_except")
        if marker and not re.search(marker.args[0], item.callspec.id):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available() and not build.compiler():
        pytest.skip("needs a CUDA device, or a C++ compiler (c++, or the one in CXX) to build the simulated one")


@pytest.fixture
def bucket():
    return s3.Bucket(s3.proxy())


@pytest.fixture
def impatient(monkeypatch):
    """Retries without their pauses."""
    monkeypatch.setattr(retry, "MAX_BACKOFF", 0.001)


@pytest.fixture
def reserve_port():
    """Gives ports for a job's store. Each stays bound, so that no other test gets it before the store listens."""
    with contextlib.ExitStack() as stack:

        def reserve():
            placeholder = stack.enter_context(socket.socket())
            placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            placeholder.bind(("127.0.0.1", 0))
            return placeholder.getsockname()[1]

        yield reserve
