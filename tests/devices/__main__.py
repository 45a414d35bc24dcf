"""Runs the device tests with whatever this Python has installed, and says on what. Arguments go to pytest."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

if __name__ == "__main__":
    count = torch.cuda.device_count()
    where = f"{count} x {torch.cuda.get_device_name(0)}" if count else "the SIMULATED accelerator, as there is no GPU"
    print(f"Testing torch {torch.__version__} on {where}.", flush=True)
    # On CUDA most of the time goes to starting ranks, so several tests share the devices.
    workers = [f"--numprocesses={min(4, os.cpu_count())}"] if importlib.util.find_spec("xdist") else []
    status = pytest.main([str(Path(__file__).parent), "-q", "-rsf", *workers, *sys.argv[1:]])
    print(f"That was on {where}.")
    sys.exit(status)
