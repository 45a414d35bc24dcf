"""Running a trial so that it and the script do not notice each other."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def isolated(trial: Callable[[], T]) -> T:
    """Autocast, `no_grad`, a default device and tensor modes all belong to a thread, so a new one has none of them."""

    def run() -> T:
        with torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            return trial()

    with ThreadPoolExecutor(1, "booster-trial") as thread:
        return thread.submit(run).result()
