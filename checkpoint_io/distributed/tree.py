"""The binomial tree along which control messages travel. Rank 0 is its root, and no path down is over log2(size) hops.

A rank's subtree is a run of consecutive ranks that starts with its own.
"""


def parent_of(rank: int) -> int | None:
    return rank & (rank - 1) if rank else None


def children_of(rank: int, size: int) -> list[int]:
    """In ascending order, which is also that of the sizes of their subtrees."""
    subtree = rank & -rank or size
    return [rank + (1 << level) for level in range((subtree - 1).bit_length()) if rank + (1 << level) < size]


def neighbours_of(rank: int, size: int) -> list[int]:
    parent = parent_of(rank)
    return children_of(rank, size) + ([] if parent is None else [parent])
