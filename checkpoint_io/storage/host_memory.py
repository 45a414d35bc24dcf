"""How much memory is free on this host, and under the limits of this process's cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from booster.checkpoint_io.storage.posix import host_id

PROC = Path("/proc")


def kibibytes(file: str, field: str) -> int:
    """A size in one of the files of /proc, in bytes."""
    lines = (PROC / file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10


def pools() -> list[object]:
    """Names for the host and for each cgroup that this process draws on. Those who share one have the same name."""
    return [host_id(), *map(_identity, _cgroups())]


def free_bytes() -> dict[object, int]:
    """What is free in each of the pools that has a limit."""
    free: dict[object, int] = {host_id(): kibibytes("meminfo", "MemAvailable")}
    for group in _cgroups():
        with suppress(OSError, KeyError, ValueError):  # This group has no limit.
            free[_identity(group)] = _free_in(group)
    return free


def _identity(group: Path) -> tuple[str, int]:
    """Containers see different groups under one path, so the folder's inode names it."""
    return host_id(), group.stat().st_ino


def _free_in(group: Path) -> int:
    """Cached files count as free, since the kernel drops them at the limit."""
    usage = {name: int(size) for name, size in map(str.split, (group / "memory.stat").read_text().splitlines())}
    if (version1_limit := group / "memory.limit_in_bytes").exists():
        return int(version1_limit.read_text()) - usage["total_rss"] - usage.get("total_shmem", 0)
    return int((group / "memory.max").read_text()) - usage["anon"] - usage["shmem"]


def _cgroups() -> Iterator[Path]:
    """The folders of this process's memory cgroup and its ancestors. Slurm limits the job's, not the task's."""
    with suppress(OSError):
        memberships = [line.split(":", 2) for line in (PROC / "self/cgroup").read_text().splitlines()]
        paths = {controller: Path(path) for _, names, path in memberships for controller in names.split(",")}
        in_version1 = "memory" in paths
        own = paths.get("memory" if in_version1 else "", Path())
        for fields in map(str.split, (PROC / "self/mountinfo").read_text().splitlines()):
            root, mount, kind, options = Path(fields[3]), Path(fields[4]), fields[-3], fields[-1].split(",")
            controls_memory = (kind == "cgroup" and "memory" in options) if in_version1 else kind == "cgroup2"
            if controls_memory and own.is_relative_to(root):  # A container mounts only its own part of the tree.
                inner = own.relative_to(root)
                yield from filter(Path.is_dir, (mount / part for part in (inner, *inner.parents)))
                return
