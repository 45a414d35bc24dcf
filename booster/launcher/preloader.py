"""Importing, in the fork server, those modules of a worker's journal that are safe to share between workers.

An import cannot be undone. So each runs in a fork of the server, which becomes the server if all went well, and
otherwise exits and leaves the old one to go on without that module.
"""

import importlib
import importlib.util
import json
import os
import select
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any, NoReturn

from booster.launcher import imports
from booster.launcher.imports import Changes, Entry

_IMPORT_SECONDS = 300.0
_HARMLESS_FILES = ("/dev/null", "/dev/urandom", "/dev/random")
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
"""pyarrow's allocator starts this one, and does without it in a forked child."""


class Preloader:
    def __init__(self, journal: str, rank_variables: set[str]) -> None:
        self._journal, self._offset = journal, 0
        self._rank_variables = rank_variables
        self._environment, self._path = dict(os.environ), list(sys.path)
        self._checked_changes: Changes = {}
        self._is_finished = False
        self._unsafe: dict[str, str] = {}
        """The modules that each worker must import by itself, with the reason."""
        self.skipped: list[str] = []
        """Sentences about the installed ones among them."""
        self.preloaded = imports.Preloaded({}, set())
        self.library_changes: Changes = {}
        self.library_paths: list[str] = []

    def catch_up(self) -> None:
        """Import what the journal has gained. This may return in another process."""
        while (entry := self._next_entry()) is not None:
            if entry.patched is not None and not self._is_finished:
                self._is_finished = True
                self.skipped.append(f"What the script imports after it replaces {entry.patched} is not preloaded.")
            if self._is_finished:
                continue
            if entry.is_direct or not entry.module:
                self._checked_changes = entry.changes
            if entry.module and entry.module not in sys.modules and self._may_try(entry):
                self._import_in_fork(entry)
            if entry.is_direct:
                self.preloaded.changes.setdefault(entry.module, entry.changes)

    def _next_entry(self) -> Entry | None:
        with open(self._journal, "rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                with suppress(ValueError):  # A worker was killed as it wrote the line.
                    return Entry(*json.loads(line))
        return None

    def _may_try(self, entry: Entry) -> bool:
        """A few tests that spare a fork."""
        parts = entry.module.split(".")
        if any(".".join(parts[: count + 1]) in self._unsafe for count in range(len(parts))):
            return False
        if parts[0] in sys.modules:
            return True
        sys.path[:] = entry.path
        try:
            spec = importlib.util.find_spec(parts[0])
        finally:
            sys.path[:] = self._path
        return spec is not None and _is_installed(spec)

    def _import_in_fork(self, entry: Entry) -> None:
        answer, answering = os.pipe()
        if (pid := os.fork()) == 0:
            os.close(answer)
            self._import(entry, answering)
            return
        os.close(answering)
        is_ready = select.select([answer], [], [], _IMPORT_SECONDS)[0]
        text = os.read(answer, 1 << 16) if is_ready else b""
        if text == b"imported":
            os._exit(0)
        os.close(answer)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        modules, reason = json.loads(text) if text else ([], "its import crashes or hangs")
        if reason and not any(reason == each for each in self._unsafe.values()):
            self.skipped.append(f"{entry.module} is not preloaded, as {reason}.")
        self._unsafe |= dict.fromkeys([entry.module, *modules], reason)

    def _import(self, entry: Entry, answering: int) -> None:
        """It returns only if the module is safe."""
        environment = with_changes(with_changes(self._environment, self.library_changes), self._checked_changes)
        unchecked = set(imports.changes_between(environment, with_changes(environment, entry.changes)))
        set_environment(environment)
        sys.path[:] = entry.path
        guard = _Guard(answering, self._rank_variables, unchecked, self._unsafe)
        guard.import_module(entry.module)
        self.preloaded.variables_read.update(guard.variables_read)
        self.library_changes |= imports.changes_between(environment, dict(os.environ))
        self.library_paths += [each for each in sys.path if each not in entry.path + self.library_paths]
        sys.path[:] = self._path
        os.write(answering, b"imported")
        os.close(answering)


class _Guard:
    """Watches one import, and ends the process if a worker that made the same import would differ."""

    def __init__(self, answering: int, per_rank: set[str], unchecked: set[str], unsafe: Mapping[str, str]) -> None:
        """`unchecked` has the variables that the script changed where a forked worker cannot check it."""
        self._answering, self._per_rank, self._unchecked, self._unsafe = answering, per_rank, unchecked, unsafe
        self.variables_read: set[str] = set()

    def import_module(self, module: str) -> None:
        guard, plain, files = self, type(os.environ), _open_files()

        class WatchedEnvironment(plain):  # type: ignore[valid-type, misc]
            def __getitem__(self, name: str) -> Any:
                guard._note_read(name)
                return super().__getitem__(name)

        os.environ.__class__ = WatchedEnvironment
        sys.meta_path.insert(0, self)
        try:
            importlib.import_module(module)
        except BaseException:  # Libraries try optional modules. If it matters, the worker raises the same error.
            self._reject("")
        sys.meta_path.remove(self)
        os.environ.__class__ = plain
        if opened := [file for _, file in _open_files() - files if file not in _HARMLESS_FILES]:
            self._reject(f"importing {module.partition('.')[0]} opens {opened[0]}")  # A device's driver, for one.
        if _has_other_threads():
            self._reject(f"importing {module.partition('.')[0]} starts a thread")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if imports.importing_frame(sys._getframe()) is None:
            return None
        if self._unsafe.get(name):
            self._reject(self._unsafe[name])
        found = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec = next(filter(None, found), None)
        if spec is None:
            return None
        if "." not in name and not _is_installed(spec):
            self._reject(f"it imports {name}, which is not an installed package")
        for variable in filter(imports.READ_UNSEEN.match, sorted(self._unchecked)):
            is_native = isinstance(spec.loader, ExtensionFileLoader) and "TORCH_" not in variable
            if is_native or f"{name.upper()}_" in variable:
                self._reject(f"it may read {variable}, which the script changes")
        return spec

    def _note_read(self, name: str) -> None:
        self.variables_read.add(name)
        if name in self._per_rank or name in self._unchecked:
            self._reject(f"{_modules_being_imported()[0]} reads {name} when it is imported")

    def _reject(self, reason: str) -> NoReturn:
        os.write(self._answering, json.dumps([_modules_being_imported()[:50], reason]).encode())
        os._exit(1)


def set_environment(environment: Mapping[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})


def with_changes(environment: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**environment, **changes}.items() if value is not None}


def _is_installed(spec: ModuleSpec) -> bool:
    files = [spec.origin] if spec.has_location and spec.origin else spec.submodule_search_locations or []
    return all(map(imports.is_installed, files))


def _modules_being_imported() -> list[str]:
    """The innermost comes first."""
    names, frame = [], sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            names.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return names


def _open_files() -> set[tuple[str, str]]:
    files = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            files.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return files


def _has_other_threads() -> bool:
    if _thread_count() == 1:
        return False
    # Some libraries, such as OpenBLAS, end their threads before a fork, and start them again when they need them.
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return _thread_count() > 1


def _thread_count() -> int:
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            count += (task / "comm").read_text().strip() not in _FORK_SAFE_THREADS
    return count
