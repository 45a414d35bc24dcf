"""Checking a manager's options when it is made, and not at its first save, which may be hours away."""

from numbers import Integral, Real


def check_counts(**counts: object) -> None:
    for name, value in counts.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
            raise ValueError(f"{name} must be a positive integer or None, not {value!r}.")


def check_interval(every_seconds: object) -> None:
    if every_seconds is not None and not (isinstance(every_seconds, Real) and float(every_seconds) > 0):
        raise ValueError(f"every_seconds must be a positive number or None, not {every_seconds!r}.")


def check_best(keep_best: int | None, best_metric: str | None, best_mode: str) -> None:
    if best_mode not in ("min", "max"):
        raise ValueError(f"best_mode must be 'min' or 'max', not {best_mode!r}.")
    if keep_best is not None and not best_metric:
        raise ValueError("keep_best needs best_metric, the name of a value in save(metrics=...).")


def check_mirror(mirror: object, mirror_every: int | None, mirror_keep_last: int | None) -> None:
    if mirror is None and (mirror_every or mirror_keep_last):
        raise ValueError("mirror_every and mirror_keep_last need mirror, the URL or folder to copy to.")
    check_counts(mirror_every=mirror_every, mirror_keep_last=mirror_keep_last)


def check_memory(memory_every: int | None, memory_replicas: object) -> None:
    check_counts(memory_every=memory_every)
    if not (isinstance(memory_replicas, Integral) and int(memory_replicas) >= 0):
        raise ValueError(f"memory_replicas must be an integer of 0 or more, not {memory_replicas!r}.")
    if memory_replicas and memory_every is None:
        raise ValueError("memory_replicas needs memory_every, the steps from one state in memory to the next.")
