"""Finding NaN and infinite weights in the chunks that a save is writing, while they are in the processor's cache."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from itertools import groupby

import numpy as np
import torch

from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.planning.rank_plan import FileEntry, FilePlan

_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
_STEP = 256 << 10
"""Each stretch of this many bytes is read twice, so it should fit the fastest large cache."""


class NonFiniteCheck:
    def __init__(self, plan: FilePlan, names: Collection[str]) -> None:
        """It looks at the file's tensors that have these names."""
        self.found: set[str] = set()
        self._chunk_bytes = plan.chunk_bytes
        self._runs: dict[int, list[list[FileEntry]]] = defaultdict(list)
        """For each chunk, the runs of adjacent tensors of one type that reach into it."""

        def checked_type(entry: FileEntry) -> str | None:
            return entry.dtype if entry.name in names and DTYPES[entry.dtype] in _CHECKED else None

        for dtype, entries in groupby(plan.entries if names else (), checked_type):
            if dtype is not None:
                run = list(entries)
                start, stop = max(0, run[0].start), min(plan.size, run[-1].start + run[-1].nbytes)
                for number in range(start // plan.chunk_bytes, -(-stop // plan.chunk_bytes)):
                    self._runs[number].append(run)

    def check(self, number: int, chunk: memoryview) -> None:
        origin = number * self._chunk_bytes

        def is_finite(first: FileEntry, last: FileEntry) -> bool:
            data = chunk[max(0, first.start - origin) : max(0, last.start + last.nbytes - origin)]
            return all(_finite_stretches(data, DTYPES[first.dtype].to_real()))

        for run in self._runs.get(number, ()):
            if not is_finite(run[0], run[-1]):
                self.found.add(next(entry.name for entry in run if not is_finite(entry, entry)))


def _finite_stretches(data: memoryview, dtype: torch.dtype) -> Iterator[bool]:
    """It compares bit patterns, because NumPy has no bfloat16, and torch would start more threads for each of ours."""
    positive, negative = _infinities(dtype)
    signed, unsigned = (np.frombuffer(data, f"{kind}{dtype.itemsize}") for kind in "iu")
    step = _STEP // dtype.itemsize
    for at in range(0, len(signed), step):
        yield signed[at : at + step].max() < positive and unsigned[at : at + step].max() < negative


@cache
def _infinities(dtype: torch.dtype) -> list[int]:
    """The bits of both infinities. Those of each NaN are above the infinity with the same sign."""
    values = torch.tensor([torch.inf, -torch.inf], dtype=dtype, device="cpu")
    bits: list[int] = values.view(torch.uint8).numpy().view(f"u{dtype.itemsize}").tolist()
    return bits
