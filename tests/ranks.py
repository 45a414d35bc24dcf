"""Run a function as the ranks of a real job, forked from a server that has torch loaded."""

import multiprocessing
import os
import pickle
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests import accelerator

FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["tests.preloaded"])


def _rank_main(call, environment, launch, result):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a process from torchrun
    torch.set_num_threads(1)
    try:
        from booster import launch_from_torch

        if "SIMULATED_DEVICES" in environment:
            accelerator.start()
        if launch:
            launch_from_torch(seed=1000 + int(environment["RANK"]), verbose=False)
        function, args, kwargs = pickle.loads(call)
        outcome = (True, function(*args, **kwargs))
    except BaseException:
        outcome = (False, traceback.format_exc())
    for thread in threading.enumerate():  # As Python does when it exits.
        if thread.name == "booster-abort":
            thread.join()
    result.write_bytes(pickle.dumps(outcome))
    os._exit(0 if outcome[0] else 1)


def _devices(gpu, rank):
    """The variables that decide which devices a rank sees."""
    if not gpu:
        return {"CUDA_VISIBLE_DEVICES": ""}
    indices = range(accelerator.device_count()) if gpu is True else gpu[rank]
    if not torch.cuda.is_available():
        return {"SIMULATED_DEVICES": ",".join(map(str, indices))}
    ours = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": ",".join(ours.split(",")[index] if ours else str(index) for index in indices)}


def run(world_size, function, *args, gpu=False, launch=True, may_die=False, limit=150, **kwargs):
    """Each rank's result. With `may_die`, a rank that is killed gives None and the others go on.

    With `gpu`, the ranks have CUDA's devices, or simulated ones if there are none. It may also list, for each rank, the
    indices of the devices that it sees. Without `launch`, joining the job is left to the function.
    """
    if gpu and not torch.cuda.is_available():
        accelerator.build.library()  # before the clock starts
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun's agent holds it
    context = multiprocessing.get_context("spawn") if gpu and torch.cuda.is_available() else FORKSERVER
    shared = {
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    environments = [{**shared, **_devices(gpu, r), "RANK": str(r), "LOCAL_RANK": str(r)} for r in range(world_size)]
    call = pickle.dumps((function, args, kwargs))  # by value: multiprocessing would pass a descriptor for each tensor
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(world_size)]
        processes = [
            context.Process(target=_rank_main, args=(call, environment, launch, file))
            for environment, file in zip(environments, files, strict=True)
        ]
        for process in processes:
            process.start()
        deadline, running = time.monotonic() + limit, list(processes)
        try:
            while running and time.monotonic() < deadline:
                wait([process.sentinel for process in running], 0.2)
                running = [process for process in running if process.exitcode is None]
                if any(p.exitcode == 1 or (p.exitcode and not may_die) for p in processes):
                    deadline = min(deadline, time.monotonic() + 1)
        finally:
            for process in running:
                process.kill()
                process.join()
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    failures = [f"rank {rank}:\n{outcome[1]}" for rank, outcome in enumerate(outcomes) if outcome and not outcome[0]]
    assert not failures, "\n".join(failures)
    assert not running, f"ranks {[processes.index(p) for p in running]} hung; exits: {[p.exitcode for p in processes]}"
    assert may_die or all(outcomes), f"exit codes: {[process.exitcode for process in processes]}"
    return [outcome and outcome[1] for outcome in outcomes]
