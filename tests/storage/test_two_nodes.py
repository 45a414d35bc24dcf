"""Two torchrun nodes on loopback, each with its own folder, and a bucket as the mirror."""

import contextlib
import json
import os
import shutil
import signal

import pytest

from tests.ranks import run
from tests.storage.node import train
from tests.test_demo import finish, launch


def start_nodes(folders, bucket, port, seed, stall_at=None):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    settings = [
        [str(each), f"{bucket.url}/run", bucket.options, seed, node and stall_at] for node, each in enumerate(folders)
    ]
    return [
        launch(*torchrun, f"--node-rank={node}", "-m", "tests.storage.node", json.dumps(each))
        for node, each in enumerate(settings)
    ]


def as_nodes(folders, mirror, options):
    """Without torchrun's seconds of start-up."""
    os.environ["GROUP_RANK"] = node = os.environ["RANK"]
    return json.loads(json.dumps(train(folders[int(node)], mirror, options)))


@pytest.mark.slow
def test_kill_a_node_in_mid_save_and_then_wipe_its_disk(bucket, tmp_path, reserve_port):
    straight = [history for _, history in run(2, as_nodes, [tmp_path / "straight"] * 2, tmp_path / "mirror", None)]
    a, b = tmp_path / "a", tmp_path / "b"

    def assert_exact(outcomes, step):
        assert outcomes == [[step, {key: value for key, value in each.items() if int(key) > step}] for each in straight]

    first, second = start_nodes([a, b], bucket, reserve_port(), seed=1000, stall_at=8)
    try:
        worker = next(int(line.split()[1]) for line in second.stdout if line.startswith("stalled"))
    finally:
        second.kill()
    os.kill(worker, signal.SIGKILL)
    first.communicate(timeout=100)
    assert first.returncode
    assert list(b.glob("step-000000008/*/*.safetensors")) and not list(
        tmp_path.glob("?/step-000000008/checkpoint.json")
    )

    with contextlib.ExitStack() as stack:
        nodes = start_nodes([b, a], bucket, reserve_port(), seed=7)  # the hosts come back in the other order
        for node in nodes:
            stack.callback(node.terminate)
        list(map(finish, nodes))
    assert_exact([json.loads(folder.with_suffix(".json").read_text()) for folder in (b, a)], 7)

    shutil.rmtree(a)
    assert_exact(run(2, as_nodes, [a, b], f"{bucket.url}/run", bucket.options), 10)
