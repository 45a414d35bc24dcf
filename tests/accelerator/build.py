"""Compiles the backend on first use, and keeps it in the user's cache folder."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

SOURCES = Path(__file__).with_name("backend")
TORCH = Path(torch.__file__).parent
# Optimising would double the time of the build. The kernels are torch's own, which are optimised.
FLAGS = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", "-fvisibility-inlines-hidden"]


def compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


@functools.cache
def library():
    """The path of the built backend. Of several processes that need it at once, one builds it and the others wait."""
    inputs = [torch.__version__, torch.version.git_version, *FLAGS, *map(Path.read_text, sorted(SOURCES.iterdir()))]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "booster-tests")
    path = folder / f"accelerator-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    folder.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(unfinished := path.with_suffix(".partial"))
            unfinished.rename(path)
    return path


def _compile(target):
    # It needs no path to torch's libraries, as it is only loaded into processes that have loaded them.
    command = [compiler(), *FLAGS, SOURCES / "backend.cpp", "-o", target, f"-I{TORCH / 'include'}"]
    command.append(f"-I{Path(sys.prefix, 'include')}")  # where conda puts torch's headers
    result = subprocess.run([*command, f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(
            f"The simulated accelerator does not compile with {compiler()} and torch {torch.__version__}. It needs "
            f"C++20: name another compiler in CXX.\n{result.stderr[-6000:]}"
        )
