"""Running a trial so that it and the script do not notice each other."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from booster.checkpoint_io.core.rng import fork_host_rng, seed_host

T = TypeVar("T")


def isolated(trial: Callable[[], T]) -> T:
    """Autocast, `no_grad`, a default device and tensor modes all belong to a thread, so a new one has none of them."""

    def run() -> T:
        with fork_host_rng(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            seed_host(0)
            return trial()

    with ThreadPoolExecutor(1, "booster-trial") as thread:
        return thread.submit(run).result()
