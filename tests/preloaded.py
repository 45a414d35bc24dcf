"""What the forkserver imports once, so that no rank pays seconds for it."""

import contextlib
import gc
import importlib
import os

import pytest

# Ranks on CUDA are not forked from here. No library may start CUDA, which a forked process could not undo.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}

MODELS = "bert gpt2 llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe t5"
MODULES = [
    "torch._dynamo",
    *(f"booster.{name}" for name in "booster cli.commands launchers checkpoint_io.manager.manager".split()),
    *(f"booster.plugins.{name}" for name in "ddp deepspeed fsdp gemini hybrid single zero".split()),
    "torchdata.stateful_dataloader",
    *(f"transformers.models.{name}.modeling_{name}" for name in MODELS.split()),
    "transformers.models.auto.modeling_auto",
    "peft",
    "s3fs",
    *(f"booster.integrations.{name}" for name in "accelerate fabric lightning transformers".split()),
    "booster.dcp",
    "hypothesis",
    *(f"tests.{name}" for name in "faults splitting sweep training checkpoint_io.test_huggingface".split()),
    "deepspeed.runtime.zero.muon.muon_optimizer",
]

for module in MODULES:
    # A library may be missing or too old. A test that needs it will say so.
    with contextlib.suppress(Exception, pytest.skip.Exception):
        importlib.import_module(module)
with contextlib.suppress(ImportError):
    from deepspeed import ops
    from deepspeed.ops.op_builder import builder

    ops.__compatible_ops__["deepspeed_shm_comm"] = False  # An engine of a test's own would compile it, for minutes.
    builder._cpu_info()  # cached, and two seconds of subprocesses for each rank otherwise
gc.freeze()  # else each full collection in a rank walks, and so copies, all of this
