"""A loop's batches, and how many of them are certain to come."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from booster.plugins.data.history import BatchInfo

Item = tuple[Any, BatchInfo, Any]
"""A batch, what it holds, and the loader's position after it."""


class ReadAhead(Iterator[Item]):
    """It reads nothing early unless `count_up_to` is called, and never if it is given the length."""

    def __init__(self, items: Iterator[Item], length: int | None = None) -> None:
        self._items = items
        self._ready: deque[Item] = deque()
        self._error: Exception | None = None
        self.length = length
        """How many batches the loop has, if that is known yet."""
        self.taken = 0

    @property
    def unused(self) -> int:
        """How many batches were read and not yet taken."""
        return len(self._ready)

    def __next__(self) -> Item:
        if not self._ready and self._error is not None:
            raise self._error
        item = self._ready.popleft() if self._ready else next(self._items)
        self.taken += 1
        return item

    def count_up_to(self, wanted: int) -> int:
        """The loop's length, or `wanted` if it has at least that many batches and its length is not known."""
        while self.length is None and self._error is None and self.taken + len(self._ready) < wanted:
            try:
                self._ready.append(next(self._items))
            except StopIteration:
                self.length = self.taken + len(self._ready)
            except Exception as error:  # The script gets it when it asks for that batch.
                self._error = error
        return wanted if self.length is None else self.length

    def close(self) -> None:
        """Let go of the batches and of the workers."""
        self._items = iter(())
        self._ready.clear()
