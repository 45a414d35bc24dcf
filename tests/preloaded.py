"""What the forkserver imports once, so that no rank pays seconds for it."""

import gc
import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
from deepspeed.ops.op_builder import builder

builder._cpu_info()  # cached, and two seconds of subprocesses for each rank otherwise
gc.freeze()  # else each full collection in a rank walks, and so copies, all of this
