"""Killing all ranks in the middle of a save."""

import os
import signal
import time

import torch.distributed as dist

from booster.checkpoint_io.core.torch_internals import default_store


def die_while_writing(folder_name=""):
    """From now on, the job dies once every rank has written to a shard whose path has this text in it."""
    write, store, rank = os.pwrite, default_store(), dist.get_rank()
    keys = [f"dying{each}" for each in range(dist.get_world_size())]

    def write_and_die(descriptor, *args):
        written, path = write(descriptor, *args), os.readlink(f"/proc/self/fd/{descriptor}")
        if ".safetensors" in path and folder_name in path:
            store.set(keys[rank], str(os.getpid()))
            while rank or not store.check(keys):
                time.sleep(0.01)
            pids = [int(store.get(key)) for key in reversed(keys)]
            for pid in pids[:-1]:  # No rank may live to see that another has died.
                os.kill(pid, signal.SIGSTOP)
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
        return written

    os.pwrite = write_and_die
