"""Trying a request again, with exponential backoff."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

ATTEMPTS, FIRST_BACKOFF, MAX_BACKOFF = 12, 0.1, 10.0
"""About 40 seconds in all."""

_JITTER = random.SystemRandom()  # The global generator is part of the training state.


def with_retries(
    request: Callable[[], T], is_transient: Callable[[Exception], bool], explain: Callable[[Exception], Exception]
) -> T:
    """Raises `explain(last error)`. The original is not chained to it, because it may quote a credential."""
    attempt = 0
    while True:
        try:
            return request()
        except Exception as error:
            attempt += 1
            failure = None if attempt < ATTEMPTS and is_transient(error) else explain(error)
        if failure is not None:
            raise failure from None
        time.sleep(min(MAX_BACKOFF, FIRST_BACKOFF * 2 ** (attempt - 1)) * _JITTER.uniform(0.5, 1))
