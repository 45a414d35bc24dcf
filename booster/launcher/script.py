"""Running the user's script in this process, as `python SCRIPT` or `python -m MODULE` would."""

import builtins
import json
import os
import pkgutil
import re
import runpy
import sys
import time
import traceback
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from booster.checkpoint_io.core import heartbeat
from booster.launcher import imports, processes
from booster.launcher.failures import STOPPED_STATUS, Kind

FOLDER_VARIABLE = "BOOSTER_SCRIPT_FOLDER"
JOURNAL_VARIABLE = "BOOSTER_IMPORT_JOURNAL"

_LOST_PEER = re.compile(
    r"gloo.*(reset by peer|closed by peer|broken pipe|connection refused)|DistNetworkError|ncclRemoteError|"
    r"communicator was aborted|lost contact with another rank|a rank died|cannot connect to rank",
    re.IGNORECASE | re.DOTALL,
)
_LOST_PEER_DELAY = 1.0


def prepare(command: list[str], has_script_folder: bool) -> None:
    """Set `__main__`, `sys.argv` and `sys.path`, which libraries may look at as they are imported."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    is_module = command[0] == "-m"
    _set_arguments(command)
    if not is_module and _is_archive(command[0]):
        sys.path.insert(0, os.path.abspath(command[0]))
    elif has_script_folder:
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0])))


def run(command: list[str], preloaded: imports.Preloaded | None) -> None:
    """When this returns or raises, Python ends as after any script: it joins threads, and runs the exit handlers."""
    processes.die_with_parent()
    processes.set_name(f"booster:{os.environ['RANK']}")
    _set_arguments(command)
    heartbeat.connect()
    pid, folder = os.getpid(), Path(os.environ.pop(FOLDER_VARIABLE))

    def record(kind: Kind, what: str, details: str = "", status: int = 1) -> None:
        """Tell the launcher at once, as this process may exit later than those that fail because of it."""
        if os.getpid() == pid:
            with suppress(OSError):
                (folder / "error.tmp").write_text(json.dumps([kind, what, details, status, time.time()]))
                (folder / "error.tmp").rename(folder / "error")

    def give_up(variable: str) -> NoReturn:
        record(
            Kind.STALE_IMPORTS, f"set {variable} to a value other than the one with which its libraries were preloaded"
        )
        os._exit(1)

    imports.ImportWatcher(os.environ.pop(JOURNAL_VARIABLE, None), preloaded, give_up).start()
    try:
        _execute(command)
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            record(Kind.ERROR, f"exited with the message: {request.code}")
        elif (status := (request.code or 0) % 256) not in (0, STOPPED_STATUS):
            record(Kind.ERROR, f"exited with status {status}", status=status)
        raise
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        while error.__traceback__ is not None and error.__traceback__.tb_frame.f_globals is globals():
            error.__traceback__ = error.__traceback__.tb_next
        details = "".join(traceback.format_exception(error))
        summary = "".join(traceback.format_exception_only(error))
        if isinstance(error, SyntaxError):
            summary = f"{type(error).__name__}: {error}"
        is_consequence = _LOST_PEER.search(summary) is not None
        record(Kind.CONSEQUENCE if is_consequence else Kind.ERROR, f"raised {summary}", details)
        if is_consequence:  # The launcher normally ends this rank meanwhile, so that only the first cause is printed.
            time.sleep(_LOST_PEER_DELAY)
        uncaught = error
    else:
        return
    sys.last_type, sys.last_value, sys.last_traceback = type(uncaught), uncaught, uncaught.__traceback__
    if sys.version_info >= (3, 12):
        sys.last_exc = uncaught
    sys.excepthook(type(uncaught), uncaught, uncaught.__traceback__)
    sys.exit(1)


def _set_arguments(command: list[str]) -> None:
    sys.argv[:] = ["-m", *command[2:]] if command[0] == "-m" else command
    sys.orig_argv = [sys.executable, "-u", *command]


def _is_archive(path: str) -> bool:
    """Python also runs a folder or a zip file that has a `__main__.py`."""
    return pkgutil.get_importer(path) is not None


def _execute(command: list[str]) -> None:
    # runpy's public functions put the old `__main__` back at the end, where threads and exit handlers still need it.
    if command[0] == "-m":
        runpy._run_module_as_main(command[1])  # type: ignore[attr-defined]
    elif _is_archive(command[0]):
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        path, names = os.path.join(os.getcwd(), command[0]), vars(sys.modules["__main__"])
        names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        with open(path, "rb") as file:
            code = pkgutil.read_code(file) if path.endswith(".pyc") else None
            code = code or compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, names)
