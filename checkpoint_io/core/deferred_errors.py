"""Errors that must wait, because other ranks depend on this one to go on exchanging messages."""

from collections.abc import Callable


class DeferredErrors:
    def __init__(self) -> None:
        self.errors: list[Exception] = []

    def attempt(self, action: Callable[[], object]) -> bool:
        """Run an action, unless one has failed already. Returns whether it ran and succeeded."""
        if self.errors:
            return False
        try:
            action()
        except Exception as error:
            self.errors.append(error)
            return False
        return True

    def raise_first(self) -> None:
        if self.errors:
            raise self.errors[0]
