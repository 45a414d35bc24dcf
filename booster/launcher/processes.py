"""Starting, ending and collecting processes on Linux."""

import ctypes
import os
import signal
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_TRACKER = "from multiprocessing.resource_tracker import main"


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent exits, and so learn its exit status."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def set_name(name: str) -> None:
    """The name that `ps` and `top` show. A fork's command line stays that of the fork server."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def spawn(command: Sequence[str], environment: Mapping[str, str], files: Mapping[int, int]) -> int:
    """Start a program in a session of its own. `files` maps its file descriptors to those of this process."""
    return os.posix_spawnp(
        command[0],
        list(command),
        environment,
        file_actions=[(os.POSIX_SPAWN_DUP2, source, target) for target, source in files.items()],
        setsid=True,
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these, and other programs do not expect that.
    )


def send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def send_to_group(leader: int, number: int) -> None:
    send(-leader, number)


def kill_groups_but_trackers(leaders: Collection[int]) -> None:
    """multiprocessing's resource tracker removes a dead process's semaphores from /dev/shm, and then exits."""
    import psutil  # Workers import this module too, before the script has set its environment.

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) in leaders and _TRACKER not in " ".join(process.cmdline()):
                process.kill()


def send_to_main_thread(pid: int, number: int) -> None:
    """A stopped process hands a signal to whichever thread wakes first, and its main thread would meanwhile run on."""
    if hasattr(libc := ctypes.CDLL(None), "tgkill"):  # It came with glibc 2.30.
        libc.tgkill(pid, pid, number)
    else:
        send(pid, number)


def group_exists(leader: int) -> bool:
    try:
        os.killpg(leader, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def collect_exits() -> dict[int, int]:
    """The exit codes of the children that have ended since the last call. A signal gives a negative one."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def is_stopped(pid: int) -> bool:
    """Whether a signal has stopped it. One that a debugger holds does not count."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T"
    except OSError:
        return False


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
