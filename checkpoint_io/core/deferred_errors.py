"""Errors that must wait, because other ranks depend on this one to go on exchanging messages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class DeferredErrors:
    def __init__(self) -> None:
        self.errors: list[Exception] = []

    @contextmanager
    def deferring(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors.append(error)

    def attempt(self, action: Callable[[], object]) -> bool:
        """Run an action, unless one has failed already. Returns whether it ran and succeeded."""
        if not self.errors:
            with self.deferring():
                action()
                return True
        return False

    def raise_first(self) -> None:
        if self.errors:
            raise self.errors[0]
