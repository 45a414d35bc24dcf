"""The channels for small messages between the ranks' hosts, and what happens when the ranks part ways.

The messages neither wait for a device nor interleave with an engine's collectives.
"""

import sys
import threading
import time
import traceback
import weakref
from contextlib import suppress

import torch.distributed as dist

from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.distributed.job import Absent, Membership, Ranks, membership
from booster.checkpoint_io.distributed.optimistic import OptimisticChannel
from booster.checkpoint_io.errors import name_ranks
from booster.plugins.torch_internals import abort, process_groups

TIMEOUT_SECONDS = 1800.0
_WATCH_SECONDS = 1.0
_ABORT_SECONDS = 5.0
_STALL_SECONDS = 300.0
"""Half of NCCL's default timeout, which ends the job without saying which rank is missing."""

_channels: weakref.WeakKeyDictionary[Membership, dict[str, OptimisticChannel]] = weakref.WeakKeyDictionary()


def channel(ranks: Ranks = None, name: str = "training") -> OptimisticChannel:
    """The first call waits for the others of these ranks, of which there must be some."""
    member = membership(ranks)
    if member is None:
        raise RuntimeError("This process has left its job, or has not joined one. Call booster.launch_from_torch().")
    channels = _channels.setdefault(member, {})
    if name not in channels:
        try:
            network = member.join(TIMEOUT_SECONDS).network
        except Absent as error:
            absent = name_ranks(error.ranks if ranks is None else [ranks[each] for each in error.ranks])
            raise TimeoutError(f"Waited {TIMEOUT_SECONDS:g} s for {absent}, which must make this call too.") from None
        is_main = member is membership() and name == "training"
        channels[name] = OptimisticChannel(network, name, _end_training if is_main else channel().part)
        if name == "training":
            arguments = (weakref.ref(channels[name]),)
            threading.Thread(target=_watch, args=arguments, name="booster-watchdog", daemon=True).start()
    return channels[name]


def parting() -> str | None:
    """Why the ranks cannot train together any more, if that is so. It sends nothing."""
    member = membership()
    main = None if member is None else _channels.get(member, {}).get("training")
    return None if main is None else main.parting


def lost_contact(topic: str, cause: Exception) -> str:
    return f"Lost contact with another rank while waiting at {topic}: {cause}. See the other ranks' logs."


def _watch(reference: weakref.ref[OptimisticChannel]) -> None:
    lag, since, warned = None, 0.0, False
    while (watched := reference()) is not None:
        watched.report_progress()
        if (now := watched.lag()) != lag:
            lag, since, warned = now, time.monotonic(), False
        del watched
        if lag is not None and not warned and time.monotonic() - since > _STALL_SECONDS:
            _warn_of_stall(lag[1])
            warned = True
        time.sleep(_WATCH_SECONDS)


def _warn_of_stall(topic: str) -> None:
    """It may be doing something long by itself, such as an evaluation, so this is no error."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    logger.warning(
        "Other ranks have been at %s for %g s, and are probably waiting for rank %d. If it has left the loop, or "
        "makes a call that they do not, the job hangs. It is here:\n%s",
        topic,
        _STALL_SECONDS,
        dist.get_rank() if dist.is_initialized() else 0,
        "".join(traceback.format_stack(frame)),
    )


def _end_training(message: str) -> None:
    """Some ranks may be blocked in a collective that the others will never join, where no exception can reach them."""
    logger.error("%s", message)
    with suppress(RuntimeError):  # Python is exiting, and starts no more threads.
        # It is no daemon, so this process stays until the others have heard why it ends.
        threading.Thread(target=_release_blocked_ranks, name="booster-abort", daemon=False).start()


def _release_blocked_ranks() -> None:
    time.sleep(_WATCH_SECONDS)
    # Aborting one group may wait until another is aborted.
    threads = [threading.Thread(target=abort, args=(group,), daemon=True) for group in process_groups()]
    with suppress(RuntimeError):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(_ABORT_SECONDS)
