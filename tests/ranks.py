"""Run a function as the ranks of a real job, forked from a server that has torch loaded."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

MODELS = "bert gpt2 llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe"
PRELOAD = [
    "torch._dynamo",
    *(f"booster.{name}" for name in "booster cli.commands launchers checkpoint_io.manager.manager".split()),
    *(f"booster.plugins.{name}" for name in "ddp deepspeed fsdp gemini hybrid single zero".split()),
    "pytest",
    "torchdata.stateful_dataloader",
    *(f"transformers.models.{name}.modeling_{name}" for name in MODELS.split()),
    "transformers.models.auto.modeling_auto",
    "peft",
    "s3fs",
    *(f"booster.integrations.{name}" for name in "accelerate fabric lightning transformers".split()),
    "booster.dcp",
    "hypothesis",
    *(f"tests.{name}" for name in "faults splitting training checkpoint_io.test_huggingface preloaded".split()),
]
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(PRELOAD)


def _rank_main(call, environment, result):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a process from torchrun
    torch.set_num_threads(1)
    try:
        from booster import launch_from_torch

        launch_from_torch(seed=1000 + int(environment["RANK"]), verbose=False)
        function, args, kwargs = pickle.loads(call)
        outcome = (True, function(*args, **kwargs))
    except BaseException:
        outcome = (False, traceback.format_exc())
    result.write_bytes(pickle.dumps(outcome))
    os._exit(0 if outcome[0] else 1)


def run(world_size, function, *args, gpu=False, may_die=False, limit=150, **kwargs):
    """Each rank's result. With `may_die`, a rank that is killed gives None and the others go on."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun's agent holds it
    context = multiprocessing.get_context("spawn") if gpu else FORKSERVER
    shared = {
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        **({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}),
    }
    call = pickle.dumps((function, args, kwargs))  # by value: multiprocessing would pass a descriptor for each tensor
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(world_size)]
        processes = [
            context.Process(target=_rank_main, args=(call, {**shared, "RANK": str(r), "LOCAL_RANK": str(r)}, file))
            for r, file in enumerate(files)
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
