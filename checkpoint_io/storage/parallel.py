"""Requests side by side, so that their round trips overlap."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

REQUESTS = 16


def in_parallel(function: Callable[[T], U], items: Iterable[T], threads: int = REQUESTS) -> list[U]:
    """Like `map`. After an error no further item is begun, and that of the earliest item is raised."""
    waiting = deque(enumerate(items))
    if len(waiting) < 2 or threads < 2:
        return [function(item) for _, item in waiting]
    results: dict[int, U] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while not errors:
            try:
                number, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[number] = function(item)
            except BaseException as error:
                errors[number] = error

    # No executor: it takes no work once the interpreter is exiting, when a background save may still run.
    pool = [threading.Thread(target=work, name="booster-io", daemon=True) for _ in range(min(threads, len(waiting)))]
    for thread in pool:
        thread.start()
    try:
        for thread in pool:
            thread.join()
    finally:
        waiting.clear()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(results))]
