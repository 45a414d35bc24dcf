"""Loader workers that outlast a preemption notice.

torchrun and Slurm send the notice to every process of a job. If a worker died of it, its loader would raise in the
training process just when that tries to save.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable

_NOTICES = {signal.SIGTERM, signal.SIGUSR1}


def start_worker(initialise: Callable[[int], None] | None, number: int) -> None:
    """A worker still ends when its loader terminates it, and by itself when the training process is gone."""
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _NOTICES)
        threading.Thread(
            target=_obey_only, args=(parent.pid if (parent := multiprocessing.parent_process()) else None,), daemon=True
        ).start()
    if initialise is not None:
        initialise(number)


def _obey_only(parent: int | None) -> None:
    while True:
        notice = signal.sigwaitinfo(_NOTICES)
        if notice.si_signo == signal.SIGTERM and notice.si_pid == parent:
            os._exit(0)
