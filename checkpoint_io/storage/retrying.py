"""Trying a request again, with exponential backoff."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

ATTEMPTS, FIRST_PAUSE, LONGEST_PAUSE = 12, 0.1, 10.0
"""About 40 seconds in all."""

_JITTER = random.SystemRandom()  # the global generator is part of the training state


def retrying(
    request: Callable[[], T], is_passing: Callable[[Exception], bool], explain: Callable[[Exception], Exception]
) -> T:
    """The last error is raised as `explain` words it, and without its cause, which may quote a credential."""
    attempt = 0
    while True:
        try:
            return request()
        except Exception as error:
            attempt += 1
            failure = None if attempt < ATTEMPTS and is_passing(error) else explain(error)
        if failure is not None:
            raise failure from None
        time.sleep(min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** (attempt - 1)) * _JITTER.uniform(0.5, 1))
