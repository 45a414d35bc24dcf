"""A tiny process that outlives a killed launcher, to end the process groups that it started and remove its folder."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


class Janitor:
    def __init__(self, folder: Path) -> None:
        command = [sys.executable, "-I", "-S", __file__, str(folder)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def add(self, leader: int) -> None:
        self._tell(leader)

    def remove(self, leader: int) -> None:
        self._tell(-leader)

    def close(self) -> None:
        self._process.communicate()

    def _tell(self, number: int) -> None:
        if self._process.stdin is not None:
            with suppress(BrokenPipeError):
                self._process.stdin.write(b"%d\n" % number)


def _clean_up_at_end_of_input(folder: str) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # A scheduler may signal every process of the job.
    leaders: set[int] = set()
    for leader in map(int, sys.stdin):
        leaders = leaders | {leader} if leader > 0 else leaders - {-leader}
    for leader in leaders:
        with suppress(OSError):
            os.killpg(leader, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_at_end_of_input(sys.argv[1])
