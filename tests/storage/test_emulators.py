"""Google Cloud Storage and Azure, through their real clients and emulators on loopback."""

import base64
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
import torch

from booster import Booster, CheckpointDamagedError, CheckpointError, CheckpointManager
from booster.checkpoint_io.storage import lease
from tests.ranks import run
from tests.storage.test_s3 import large
from tests.training import assert_same, start, values_of

pytestmark = pytest.mark.slow

AZURITE = Path(sys.prefix, "azurite/node_modules/.bin/azurite-blob")
GCS = (
    "import sys; from gcp_storage_emulator.server import create_server; "
    "create_server('127.0.0.1', int(sys.argv[1]), in_memory=True, default_bucket='bucket').run()"
)


@contextmanager
def serving(command, folder, **environment):
    """Runs the command with a free port as its last argument, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    process = subprocess.Popen(
        [*command, str(port)], cwd=folder, env=os.environ | environment, stdout=subprocess.DEVNULL
    )
    try:
        for _ in range(600):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module", params=["gcs", "azure"])
def store(request, tmp_path_factory):
    """A bucket's URL, and its storage options."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "gcs":
        with serving([sys.executable, "-c", GCS], folder) as endpoint:
            yield "gs://bucket", {"token": "anon", "project": "test", "endpoint_url": endpoint}
        return
    if not AZURITE.exists():
        pytest.skip("needs Azurite, which `make test-slow` installs with npm")
    key = base64.b64encode(b"a key for tests").decode()
    flags = "--disableTelemetry --inMemoryPersistence --skipApiVersionCheck --silent --blobHost 127.0.0.1 --blobPort"
    with serving([AZURITE, *flags.split()], folder, AZURITE_ACCOUNTS=f"tests:{key}") as endpoint:
        account = f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={key};BlobEndpoint={endpoint}/tests"
        fsspec.filesystem("az", connection_string=account).mkdir("bucket")
        yield "az://bucket", {"connection_string": account}


def managed(url, options, plugin, steps):
    trained = start(plugin)
    with CheckpointManager(trained.booster, url, trained.state, keep_last=2, storage_options=options) as manager:
        resumed = manager.resume()
        before = values_of(trained.state["model"])
        for step in steps:
            trained.train(1)
            manager.save(step)
    return resumed, manager.steps(), before, values_of(trained.state["model"])


def test_a_run_is_pruned_overwritten_and_resumed_in_another_layout(store):
    url, options = store
    (_, steps, _, saved), _ = run(2, managed, f"{url}/run", options, "zero3", [1, 2, 3, 3])
    resumed, _, loaded, _ = managed(f"{url}/run", options, "single", [])
    assert (steps, resumed) == ([2, 3], 3)
    assert_same(loaded, saved)
    system, root = fsspec.core.url_to_fs(f"{url}/run", **options)
    system.invalidate_cache()
    assert not [name for name in system.find(root) if "/." in name or "step-000000001" in name]


@pytest.mark.parametrize("name", ["sharded", "m.safetensors"])
def test_large_files_are_replaced_and_verified(store, name):
    url, options = store
    booster, path = Booster("cpu", storage_options=options), f"{url}/large/{name}"
    for seed in (1, 2):
        booster.save_model(large(seed), path, shard=name == "sharded")
    booster.load_model(loaded := large(3), path)
    assert_same(values_of(loaded), values_of(large(2)))

    system, root = fsspec.core.url_to_fs(path, **options)
    system.invalidate_cache()
    (file,) = [each for each in system.find(root) if each.endswith(".safetensors")]
    data = bytearray(system.cat_file(file))
    data[-100] ^= 1
    system.pipe_file(file, bytes(data))
    with pytest.raises(CheckpointDamagedError, match="checksum"):
        booster.load_model(loaded, path)


def test_a_second_job_is_refused(store, monkeypatch):
    url, options = store
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.5)
    first, second = (CheckpointManager(Booster("cpu"), f"{url}/busy", {}, storage_options=options) for _ in range(2))
    with first, pytest.raises(CheckpointError, match="Another live job"):
        second.save(1)


def test_a_bucket_that_does_not_exist(store):
    url, options = store
    with pytest.raises(CheckpointError, match="nowhere"):
        Booster("cpu").save_model(torch.nn.Linear(2, 2), url.replace("bucket", "nowhere/m"), storage_options=options)
