"""Ctrl-C at any point of a call leaves no thread, handler or lock behind, and the next call works."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from booster import Booster, CheckpointError, CheckpointManager
from tests import faults
from tests.ranks import run
from tests.training import from_all, rank

STRIDE = int(os.environ.get("INTERRUPT_STRIDE", 0))
"""The longer runs try only some of the points. Set this to 1 for all."""


@contextlib.contextmanager
def interrupted(visited, stride):
    """Raise at the first call of a function, by or from Booster, that is not yet in `visited`. Yields that place.

    With a `stride`, it passes over all but every nth such place.
    """
    place = []

    def trace(frame, event, _):
        caller = frame.f_back
        ours = caller is not None and "booster.checkpoint_io" in caller.f_globals["__name__"]
        key = (caller and caller.f_code.co_filename, caller and caller.f_lineno, frame.f_code.co_name)
        is_generator = frame.f_code.co_flags & 0x20
        ours = ours and caller.f_code.co_name != "__del__"
        # A `with` block whose own exit is interrupted cannot clean up, in Python itself too.
        if ours and not place and key not in visited and not is_generator and key[2] not in ("__exit__", "__del__"):
            visited.add(key)
            if len(visited) % stride == 0:
                place.append(key)
                raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        yield place
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)


def passing_threads():
    """The threads of the job's network, and idle workers, last as long as the job."""
    lasting = ("MainThread", "booster-link", "booster-watchdog", "booster-idle")
    return [thread for thread in threading.enumerate() if thread.name not in lasting]


def leftovers():
    deadline = time.monotonic() + 5
    while passing_threads() and time.monotonic() < deadline:
        time.sleep(0.001)
    # Only the main thread can remove a handler. One whose manager ended on another thread just passes signals on.
    handler = signal.getsignal(signal.SIGTERM)
    while getattr(handler, "listener", True) is None:
        handler = handler.previous
    names = sorted(thread.name for thread in threading.enumerate() if thread.name != "booster-idle")
    return names, handler, gc.isenabled()


def interrupt_everywhere(folder, call, stride):
    warnings.simplefilter("ignore")
    booster = Booster("cpu", plugin="ddp", checkpoint_timeout=1)
    model = booster.boost(nn.Linear(70, 70))[0]
    state, visited = {"model": model}, set()

    def managed():
        with CheckpointManager(booster, folder / "run", state, keep_last=1) as manager:
            manager.save(manager.resume() + 1)

    calls = {
        "load": lambda: booster.load_checkpoint(folder / "one", state),
        "manager": managed,
        **{
            mode: lambda mode=mode: booster.save_checkpoint(folder / "one", state, use_async=mode)
            for mode in (False, True, "overlap")
        },
    }
    calls[False]()
    calls[call]()
    booster.wait()
    clean = leftovers()
    for count in itertools.count():
        interruption = interrupted(visited, stride) if rank() == 0 else contextlib.nullcontext([])
        with interruption as place, contextlib.suppress(CheckpointError):
            calls[call]()
        with contextlib.suppress(CheckpointError):
            booster.wait()
        if not (place := from_all(place)[0]):
            return count
        if leftovers() != clean:
            gc.collect()  # A manager whose closing was interrupted gives things up when it is collected.
        assert leftovers() == clean, place
        dist.barrier()
        try:
            calls[call]()
            booster.wait()
            calls["load"]()
        except CheckpointError as error:
            raise AssertionError(place) from error


@pytest.mark.slow_except("load")
@pytest.mark.parametrize("call", ["load", False, True, "overlap", "manager"])
def test_an_interrupt_at_each_point(tmp_path, call):
    assert run(1, interrupt_everywhere, tmp_path, call, STRIDE or (3 if call in (False, "manager") else 1))[0] > 50


@pytest.mark.slow
@pytest.mark.parametrize("call", ["load", True])
def test_an_interrupt_of_one_of_two_ranks_at_each_point(tmp_path, call):
    assert run(2, interrupt_everywhere, tmp_path, call, STRIDE or 7, limit=280)[0] > 20


def test_nothing_is_written_after_an_interrupted_load_has_raised(tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    booster, model = Booster("cpu"), nn.Linear(2048, 2048)
    booster.save_model(model, tmp_path / "model.safetensors")
    first = threading.Lock()

    def slow_read(*_):
        if first.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1.2 if threading.current_thread().name == "booster-io" and not reads else 0)
        reads.append(time.monotonic())

    reads = []
    with faults.before(["preadv"], slow_read), pytest.raises(KeyboardInterrupt):
        booster.load_model(model, tmp_path / "model.safetensors")
    with torch.no_grad():
        model.weight.zero_()
    while any(thread.name == "booster-io" for thread in threading.enumerate()):
        time.sleep(0.01)
    assert reads and not model.weight.any()
