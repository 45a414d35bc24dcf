"""A worker's side of preloading: it notes what it imports, and checks that preloaded libraries fit its environment.

Scripts set variables such as HF_HOME before their imports. So the journal has the script's changes to the environment
at each import, and the fork server repeats them. A forked worker then makes sure that its script makes the same ones.
"""

import builtins
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

Changes = dict[str, str | None]
"""Environment variables with their new values, where None means removed."""

RANK_VARIABLES = frozenset(
    "RANK LOCAL_RANK GROUP_RANK ROLE_RANK WORLD_SIZE GROUP_WORLD_SIZE ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT "
    "TORCHELASTIC_RESTART_COUNT TORCHELASTIC_ERROR_FILE TORCHELASTIC_TIMER_FILE".split()
)
"""They differ between ranks or between attempts."""

READ_UNSEEN = re.compile(
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|DNNL|ONEDNN|ATEN|CUDA|HIP|ROCR|ZE|PYTORCH|TORCH(?!_GLOO)|GLOG|TF|XLA|ARROW|FSSPEC)_"
)
"""Variables that libraries read where `os.environ` does not show it, mostly in native code."""

_PYTHON_AND_BOOSTER = (os.path.dirname(os.__file__) + "/", os.path.dirname(os.path.dirname(__file__)) + "/")


class Entry(NamedTuple):
    """A line of the journal. One without a module says that a new worker has started."""

    module: str
    changes: Changes
    path: list[str]
    is_direct: bool
    """Whether it is an import statement in the user's code for a whole package, which a forked worker can check."""
    patched: str | None
    """A name in a library that the script has replaced by now. What is imported later may copy the replacement."""


class Preloaded(NamedTuple):
    changes: dict[str, Changes]
    """For each package that the user's code imports directly, the script's changes under which it was preloaded."""
    variables_read: set[str]


def is_installed(file: str) -> bool:
    """Whether it is part of Python, of Booster or of an installed package. An editable install is the user's code."""
    return file.startswith(_PYTHON_AND_BOOSTER) or "/site-packages/" in file or "/dist-packages/" in file


def changes_between(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    names = {name for name, _ in before.items() ^ after.items()} - RANK_VARIABLES
    return {name: after.get(name) for name in sorted(names)}


def importing_frame(finder: FrameType) -> FrameType | None:
    """The code for which a finder was called, or None if that only asks whether the module exists."""
    frame = finder.f_back
    while frame is not None and frame.f_code.co_name in ("find_spec", "_find_spec"):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "_find_and_load_unlocked":
        return None
    while frame.f_back is not None and (frame.f_code.co_filename.startswith("<frozen") or frame.f_globals is globals()):
        frame = frame.f_back
    return frame


def _users_instruction(frame: FrameType | None) -> tuple[int, int] | None:
    """The place in the user's code that led here. None within a library's import, where the user's code has not run."""
    while frame is not None:
        code = frame.f_code
        if not code.co_filename.startswith("<") and not is_installed(code.co_filename):
            return id(frame), frame.f_lasti
        if code.co_name == "<module>":
            break
        frame = frame.f_back
    return None


class _PatchFinder:
    """Finds a function or class of the user's among the names of an installed package's modules."""

    def __init__(self) -> None:
        self._seen: dict[str, int] = {}
        self._instruction: object = None

    def find(self, instruction: object) -> str | None:
        """It looks only if the user's code has gone on to another `instruction`, as that takes some 20 ms."""
        if instruction is None or instruction == self._instruction:
            return None
        self._instruction = instruction
        for name, module in list(sys.modules.items()):
            if not issubclass(type(module), ModuleType) or name.partition(".")[0] in sys.stdlib_module_names:
                continue
            names = object.__getattribute__(module, "__dict__").copy()  # A lazy module would load on any other look.
            if self._seen.get(name) == (fingerprint := sum(map(id, names.values()))):
                continue
            self._seen[name] = fingerprint
            if is_installed(str(names.get("__file__"))):
                for attribute, value in names.items():
                    if _is_users(value):
                        return f"{name}.{attribute}"
        return None


def _is_users(value: Any) -> bool:
    if type(value) is FunctionType:
        file = value.__code__.co_filename
    elif issubclass(type(value), type):
        module = sys.modules.get(str(type.__getattribute__(value, "__dict__").get("__module__")))
        file = str(vars(module).get("__file__")) if type(module) is ModuleType else ""
    else:
        return False
    return file.startswith("/") and not is_installed(file) and os.path.exists(file)


class ImportWatcher:
    def __init__(self, journal: str | None, preloaded: Preloaded | None, give_up: Callable[[str], NoReturn]) -> None:
        """Only one worker of a host keeps the journal. `give_up` gets the name of a variable that does not fit."""
        self._journal, self._give_up, self._pid = journal, give_up, os.getpid()
        self._unchecked, self._variables_read = preloaded or Preloaded({}, set())
        self._environment = dict(os.environ)
        self._import = builtins.__import__
        self._noted: set[str] = set()
        self._patches = _PatchFinder() if preloaded is None else None  # Restarts are spared the time that it takes.
        self._patched: str | None = None

    def start(self) -> None:
        if self._journal is not None:
            self._note("", is_direct=False)
            sys.meta_path.insert(0, self)
        if self._unchecked:
            builtins.__import__ = self._checked_import

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As one of Python's finders, it hears of every module that is not yet imported. It finds none."""
        if name.partition(".")[0] in sys.stdlib_module_names or name in self._noted:
            return
        if (importer := importing_frame(sys._getframe())) is None:
            return
        if self._patches is not None and self._patched is None:
            self._patched = self._patches.find(_users_instruction(importer))
        self._note(name, is_direct="." not in name and not is_installed(importer.f_code.co_filename))

    def _note(self, module: str, *, is_direct: bool) -> None:
        if self._journal is None or os.getpid() != self._pid:
            return
        self._noted.add(module)
        with suppress(OSError, KeyError):  # Another thread may remove a variable meanwhile.
            changes = changes_between(self._environment, dict(os.environ))
            line = json.dumps(Entry(module, changes, list(map(str, sys.path)), is_direct, self._patched))
            with open(self._journal, "ab", buffering=0) as file:
                file.write(f"{line}\n".encode())

    def _checked_import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        package = name.partition(".")[0]
        if level == 0 and package in self._unchecked:
            self._check(self._unchecked.pop(package))
            self._note(package, is_direct=True)
            if not self._unchecked and builtins.__import__ == self._checked_import:
                builtins.__import__ = self._import
        return self._import(name, globals, locals, fromlist, level)

    def _check(self, expected: Changes) -> None:
        for name in {*expected, *changes_between(self._environment, dict(os.environ))}:
            matters = name in self._variables_read or READ_UNSEEN.match(name)
            if matters and os.environ.get(name) != expected.get(name, self._environment.get(name)):
                self._give_up(name)
