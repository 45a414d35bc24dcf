"""Starting workers: as new interpreters the first time, and after that as forks of the fork server."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from booster.checkpoint_io.core import heartbeat
from booster.launcher import entry, imports, processes, script
from booster.launcher.arguments import Options
from booster.launcher.fork_server import ForkServer, WorkerSetup, open_output
from booster.launcher.janitor import Janitor
from booster.launcher.workers import Workers

logger = logging.getLogger("booster.run")


class Starter:
    def __init__(self, options: Options, folder: Path, janitor: Janitor) -> None:
        self._options, self._janitor = options, janitor
        self._journal = folder / "imports"
        self._journal.touch()
        self._preloads = options.preloads
        self.server: ForkServer | None = None
        self.skipped: list[str] = []
        """Sentences about libraries that are not preloaded, for the caller to log and remove."""

    def is_ready(self) -> bool:
        """False while the fork server is importing. Waiting for it is cheaper than the same imports in each worker."""
        if self.server is None:
            return True
        try:
            skipped = self.server.caught_up()
        except OSError as error:
            self._lose_server(error)
            return True
        self.skipped += skipped or []
        return skipped is not None

    def start(self, workers: Workers, setups: list[WorkerSetup]) -> None:
        plain = dict(setups[0].environment)
        for worker, setup in zip(workers.all, setups, strict=True):
            setup.environment[heartbeat.FOLDER_VARIABLE] = str(worker.folder)
            if self._options.runs_own_python:
                setup.environment[script.FOLDER_VARIABLE] = str(worker.folder)
        if self._preloads:
            setups[0].environment[script.JOURNAL_VARIABLE] = str(self._journal)
        if self.server is not None:
            try:
                workers.started(self.server.fork(setups))
                return
            except OSError as error:
                self._lose_server(error)
        if self._preloads:
            self._start_server(_through_entry(setups[0].command, "fork-server"), plain)
        if self._options.runs_own_python:
            setups = [setup._replace(command=_through_entry(setup.command, "worker")) for setup in setups]
        workers.started(map(_spawn, setups))

    def stop_preloading(self) -> None:
        self._preloads = False
        self._close_server()

    def _start_server(self, command: list[str], environment: Mapping[str, str]) -> None:
        per_rank = set(imports.RANK_VARIABLES)
        if self._options.config.virtual_local_rank:
            per_rank.add("CUDA_VISIBLE_DEVICES")
        self.server = ForkServer(command, environment, str(self._journal), per_rank)
        self._janitor.add(self.server.group)

    def _lose_server(self, error: OSError) -> None:
        logger.warning("The fork server is gone (%s), so this restart imports everything again.", error)
        self._close_server()

    def _close_server(self) -> None:
        if self.server is not None:
            self.server.close()
            self._janitor.remove(self.server.group)
            self.server = None


def _through_entry(command: list[str], role: str) -> list[str]:
    python, unbuffered, *script_and_arguments = command
    return [python, unbuffered, entry.__file__, role, *script_and_arguments]


def _spawn(setup: WorkerSetup) -> int:
    with ExitStack() as cleanup:
        files = {target: open_output(file) for target, file in enumerate(setup.outputs, 1) if file}
        for each in files.values():
            cleanup.callback(os.close, each)
        if setup.cpus is not None:  # The child inherits this thread's.
            cleanup.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, setup.cpus)
        return processes.spawn(setup.command, setup.environment, files)
