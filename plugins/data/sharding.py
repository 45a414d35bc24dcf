"""How the samples of an epoch's order are dealt to ranks, step by step."""

from collections.abc import Iterator


def step_size(remaining: int, batch_size: int, ranks: int, drop_last: bool) -> int:
    """How many samples all ranks take in the next step. Only what remains decides, so a resume is exact."""
    full = batch_size * ranks
    if remaining < full:
        return 0 if drop_last else remaining
    if not drop_last and batch_size > 1 and 0 < remaining - full < ranks:
        return remaining - ranks  # leave one sample for each rank, as all must take part in the last step
    return full


def shard_indices(
    count: int, start: int, batch_size: int, rank: int, ranks: int, drop_last: bool
) -> Iterator[tuple[range, int]]:
    """For each step from `start` on: this rank's places in the order, and how many samples are consumed after it.

    A sample is repeated only if a rank would otherwise have nothing for the last step.
    """
    while size := step_size(count - start, batch_size, ranks, drop_last):
        spare = (start + rank) % count
        yield range(start + rank, start + size, ranks) or range(spare, spare + 1), start + size
        start += size
