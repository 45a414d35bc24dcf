"""The process from which restarted workers are forked, and the launcher's connection to it.

They exchange lines of JSON on a socket. The server's process id changes as it imports, but its process group does not.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from booster.launcher import imports, processes
from booster.launcher.preloader import Preloader, set_environment, with_changes

_SOCKET = 3
"""Its file descriptor in the server."""
_JOURNAL_POLL_SECONDS = 0.25
_FORK_SECONDS = 60.0


class WorkerSetup(NamedTuple):
    command: list[str]
    """What torchrun would run. For a script, it starts with the interpreter and -u."""
    environment: dict[str, str]
    outputs: list[str]
    """The files for stdout and stderr, where an empty name means the launcher's."""
    cpus: list[int] | None


class ForkServer:
    """If the server has died, the methods raise an OSError."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], journal: str, rank_variables: set[str]
    ) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_FORK_SECONDS)
        self._is_asked = False
        shared = {name: value for name, value in environment.items() if name not in rank_variables}
        with theirs:
            self.group = processes.spawn(command, shared, {_SOCKET: theirs.fileno()})
        _send(self._socket, [os.getpid(), journal, sorted(rank_variables)])

    def fileno(self) -> int:
        return self._socket.fileno()

    def caught_up(self) -> list[str] | None:
        """None while it is still importing. Then what it has newly found unsafe to preload, as sentences."""
        if not self._is_asked:
            _send(self._socket, None)
            self._is_asked = True
        if not select.select([self._socket], [], [], 0)[0]:
            return None
        self._is_asked = False
        return list(_receive(self._socket))

    def fork(self, setups: list[WorkerSetup]) -> list[int]:
        """Start workers as children of this process. Call it after `caught_up` has answered."""
        _send(self._socket, setups)
        return list(_receive(self._socket))

    def close(self) -> None:
        processes.send_to_group(self.group, signal.SIGKILL)
        self._socket.close()


def serve() -> tuple[list[str], imports.Preloaded]:
    """Returns only in a new worker, with the script and its arguments."""
    # A scheduler may signal every process of the job.
    stops = [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    processes.set_name("booster:server")
    gc.disable()
    connection = socket.socket(fileno=_SOCKET)
    connection.set_inheritable(False)
    console = [os.dup(1), os.dup(2)]
    for stream in (1, 2):  # The workers have already printed whatever the imports print.
        _redirect(stream, open_output(os.devnull))
    try:
        launcher, journal, rank_variables = _receive(connection)
        preloader = Preloader(journal, set(rank_variables))
        setup = _answer_requests(connection, preloader)
    except OSError:  # The launcher is gone. The libraries' exit handlers are for workers only.
        os._exit(1)
    connection.close()
    for stream, file, original in zip((1, 2), setup.outputs, console, strict=True):
        _redirect(stream, original)
        if file:
            _redirect(stream, open_output(file))
    _become_worker(setup, preloader, launcher)
    gc.enable()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return setup.command[2:], preloader.preloaded


def _answer_requests(connection: socket.socket, preloader: Preloader) -> WorkerSetup:
    while True:
        if not select.select([connection], [], [], _JOURNAL_POLL_SECONDS)[0]:
            preloader.catch_up()
        elif (setups := _receive(connection)) is None:
            preloader.catch_up()
            _send(connection, preloader.skipped)
            preloader.skipped = []
        elif (setup := _fork_workers(connection, setups)) is not None:
            return setup


def _fork_workers(connection: socket.socket, setups: list[Any]) -> WorkerSetup | None:
    """A process in between forks the workers and exits, so that the launcher adopts them."""
    gc.freeze()  # Otherwise a worker's first full collection would walk, and so copy, all that is imported.
    if between := os.fork():
        if os.waitpid(between, 0)[1] != 0:
            raise ChildProcessError
        return None
    pids = []
    for setup in setups:
        if (pid := os.fork()) == 0:
            return WorkerSetup(*setup)
        pids.append(pid)
    _send(connection, pids)
    os._exit(0)


def _become_worker(setup: WorkerSetup, preloader: Preloader, launcher: int) -> None:
    os.setsid()
    set_environment(with_changes(setup.environment, preloader.library_changes))
    sys.path += [each for each in preloader.library_paths if each not in sys.path]
    if setup.cpus is not None:
        os.sched_setaffinity(0, setup.cpus)
    # In a new interpreter, these would have drawn their own seeds. Python reseeds `random` by itself.
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    deadline = time.monotonic() + _FORK_SECONDS
    while os.getppid() != launcher:
        if time.monotonic() > deadline or not os.path.exists(f"/proc/{launcher}"):
            os._exit(1)
        time.sleep(0.001)


def open_output(file: str) -> int:
    return os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def _redirect(stream: int, file: int) -> None:
    os.dup2(file, stream)
    os.close(file)


def _send(connection: socket.socket, message: object) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> Any:
    """Reads one line, and leaves any that follows it in the socket."""
    data = b""
    while not data.endswith(b"\n"):
        if not (waiting := connection.recv(1 << 16, socket.MSG_PEEK)):
            raise ConnectionResetError("the other process has ended")
        data += connection.recv(waiting.find(b"\n") + 1 or len(waiting))
    return json.loads(data)
