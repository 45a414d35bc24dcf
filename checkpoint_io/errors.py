"""What a save or load raises."""

from collections.abc import Iterable


class CheckpointError(RuntimeError):
    """Base of every checkpoint failure. It is raised on all ranks, whichever rank it started on."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))  # It may quote names from a checkpoint.


class CheckpointMissingError(CheckpointError):
    """There is no checkpoint at the path."""


class CheckpointDamagedError(CheckpointError):
    """A file of the checkpoint is absent, truncated, malformed or fails its checksum."""

    file: str | None = None
    """The damaged file, if this rank found the damage and it lies in one file."""
    reason: str | None = None
    """What is wrong with that file."""


class CheckpointMismatchError(CheckpointError):
    """The checkpoint is intact but does not fit the object that it was to be loaded into."""


class CheckpointTimeoutError(CheckpointError):
    """A rank did not take part in time."""


class AccessDeniedError(CheckpointError):
    """Remote storage does not accept the credentials for this request."""


def damaged(path: object, reason: str) -> CheckpointDamagedError:
    error = CheckpointDamagedError(f"{path} is damaged ({reason}). Load an earlier checkpoint, or restore the file.")
    error.file, error.reason = str(path), reason
    return error


def mismatched(path: object, target: str, problems: Iterable[str], fix: str) -> CheckpointMismatchError:
    lines = "".join(f"\n  - {problem}" for problem in problems)
    return CheckpointMismatchError(f"{path} does not fit this {target}, so nothing was loaded:{lines}\n{fix}")


def join_truncated(items: Iterable[object], limit: int = 20) -> str:
    """Join items for a message, cutting a long list short."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def printable(text: str) -> str:
    """Text from a checkpoint, with escapes in place of the characters that a terminal would act on."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {join_truncated(numbers)}"
