"""How an object with `state_dict` and `load_state_dict` tells a checkpoint more about its state."""

from abc import ABC, abstractmethod
from typing import Any


class ValidatedStateful(ABC):
    @property
    def per_rank(self) -> bool:
        """Whether each rank has a state of its own, rather than the same as all others."""
        return False

    @abstractmethod
    def state_dict(self) -> Any: ...

    @abstractmethod
    def load_state_dict(self, state: Any) -> None: ...

    def check_state(self, state: Any) -> str | None:
        """Returns why a saved state cannot be loaded, or None. It is called before a load changes anything."""
        return None


class PerRank:
    """Marks an object in a checkpoint's `state` as different on each rank: `{"replay": PerRank(buffer)}`.

    Every rank saves its own state and gets it back, which takes the same world size.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
