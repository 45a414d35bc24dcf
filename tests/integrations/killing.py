"""Killing all ranks in the middle of a save."""

import os
import signal
import time

import torch.distributed as dist

from booster.checkpoint_io.core.torch_internals import default_store


def die_while_writing():
    """From now on, a rank dies after its first write to a shard, once all others have come as far."""
    write, store, everyone = os.pwrite, default_store(), [f"dying{rank}" for rank in range(dist.get_world_size())]
    own = everyone[dist.get_rank()]

    def write_and_die(descriptor, *args):
        written = write(descriptor, *args)
        if ".safetensors" in os.readlink(f"/proc/self/fd/{descriptor}"):
            store.set(own, "")
            while not store.check(everyone):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    os.pwrite = write_and_die
