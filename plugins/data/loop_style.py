"""How a script drives a loader, which decides where a resumed run goes on.

A `for` loop over `zip(range(3), loader)` and one that is left by `break` look the same to an iterator: it is dropped.
But the first may have been a whole epoch, and the second was interrupted. Only the current instruction tells.
"""

import dis
from types import FrameType


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def is_advancing_a_for_loop(frame: FrameType | None) -> bool:
    """An iterator that is dropped at this moment belonged to a loop that has run out."""
    return frame is not None and _instruction(frame) == "FOR_ITER"


def is_calling_next(frame: FrameType | None) -> bool:
    return frame is not None and "next" in frame.f_code.co_names and not is_advancing_a_for_loop(frame)
