"""The user's callbacks around saves and loads."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from booster.checkpoint_io.core.monitor import CheckpointReport
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.storage.remote import Location

Callback = Callable[[Any, dict[str, Any]], object]
"""Takes the path and the metadata. The path is a `Path`, or a `Url` on remote storage."""
ReportCallback = Callable[[CheckpointReport], object]

_OUTCOMES = {
    "before_save": "Nothing was saved",
    "after_commit": "The checkpoint is saved",
    "after_load": "The state is loaded",
}


class Callbacks:
    def __init__(self) -> None:
        self._registered: dict[object, Mapping[str, Callable[..., object] | None]] = {}

    def add(self, **callbacks: Callable[..., object] | None) -> Callable[[], None]:
        """Register callbacks by event. Returns a function that removes them."""
        for event, callback in callbacks.items():
            if callback is not None and not callable(callback):
                kind = type(callback).__name__
                takes = "report" if event == "on_report" else "path, metadata"
                raise TypeError(f"A checkpoint callback must be a function of ({takes}), and {event} is a {kind}.")
        handle = object()
        self._registered[handle] = callbacks

        def remove() -> None:
            self._registered.pop(handle, None)

        return remove

    def _for(self, event: str) -> list[Callable[..., object]]:
        return [callback for each in list(self._registered.values()) if (callback := each.get(event)) is not None]

    def run(self, event: str, comm: Communicator, path: Location, metadata: dict[str, Any]) -> None:
        for callback in self._for(event):
            try:
                with comm.keep_alive():
                    callback(path, metadata)
            except Exception as error:
                raise CheckpointError(
                    f"The {event} callback for {path} raised {type(error).__name__}: {error}. {_OUTCOMES[event]}."
                ) from error

    def report(self, report: CheckpointReport) -> None:
        """The operation is over by now, so a failing logger only warns, and cannot stop one rank alone."""
        for callback in self._for("on_report"):
            try:
                callback(report)
            except Exception as error:
                warnings.warn(
                    f"The on_report callback for {report.path} raised {type(error).__name__}: {error}", stacklevel=1
                )
