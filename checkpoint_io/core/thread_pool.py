"""The thread pool behind all parallel I/O.

It is not a `ThreadPoolExecutor`, which takes no work once the interpreter is exiting. A background save may still be
running then. Its threads last as long as the process, and it has as many as were ever busy at once.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

MAX_REQUESTS = 16
"""How many small requests to remote storage are in flight at once."""


_Inbox = SimpleQueue[tuple[Callable[[], None], threading.Event]]
_IDLE_NAME = "booster-idle"
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def _start(task: Callable[[], None]) -> threading.Event:
    """Run a task that raises nothing on an idle thread, or on a new one. The event is set when it has ended."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name=_IDLE_NAME, daemon=True).start()
    ended = threading.Event()
    inbox.put((task, ended))
    return ended


def _serve(inbox: _Inbox) -> None:
    thread = threading.current_thread()
    while True:
        task, ended = inbox.get()
        thread.name = "booster-io"
        task()
        del task  # An idle thread must keep no tensors alive.
        thread.name = _IDLE_NAME
        _idle.append(inbox)
        ended.set()


def run_workers(
    worker: Callable[[Iterator[T]], None],
    queues: Iterable[Sequence[T]],
    threads: int,
    on_interrupt: Callable[[], None] = lambda: None,
) -> list[BaseException]:
    """Run up to `threads` workers for each queue. Each gets an iterator that takes the queue's items in order.

    After an error, no further item is handed out. Returns the errors in the order in which they were raised.
    If the call is interrupted, it still waits for the items under way. `on_interrupt` may cut those short.
    """
    errors: list[BaseException] = []
    working: set[threading.Thread] = set()

    def take(queue: deque[T]) -> Iterator[T]:
        while not errors:
            try:
                item = queue.popleft()
            except IndexError:
                return
            yield item

    def run(queue: deque[T]) -> None:
        working.add(threading.current_thread())
        try:
            if not errors:
                worker(take(queue))
        except BaseException as error:
            errors.append(error)
        finally:
            working.discard(threading.current_thread())

    tasks = [partial(run, queue) for queue in map(deque, queues) for _ in range(min(threads, len(queue)))]
    try:
        for ended in list(map(_start, tasks)):
            ended.wait()
    except BaseException as interrupt:
        errors.append(interrupt)
        on_interrupt()
        # The workers write into memory that the caller may free. A thread that starts only now sees the error first.
        while working:
            with suppress(KeyboardInterrupt):
                time.sleep(0.001)
        raise
    return errors


def parallel_map(function: Callable[[T], U], items: Iterable[T], threads: int = MAX_REQUESTS) -> list[U]:
    """Like `map`, on threads. If several items fail, the error of the first in the list is raised."""
    numbered = list(enumerate(items))
    if len(numbered) < 2 or threads < 2:
        return [function(item) for _, item in numbered]
    results: dict[int, U] = {}
    errors: dict[int, BaseException] = {}

    def work(queue: Iterator[tuple[int, T]]) -> None:
        for number, item in queue:
            try:
                results[number] = function(item)
            except BaseException as error:
                errors[number] = error
                raise

    if run_workers(work, [numbered], threads):
        raise errors[min(errors)]
    return [results[number] for number in range(len(numbered))]
