"""What the forkserver imports once, so that no rank pays seconds for it."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
