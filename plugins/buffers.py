"""Finding a model's persistent buffers, and checking that one rank's fit into the others' before they are sent."""

import zlib
from collections.abc import Mapping

import torch
from torch import nn

from booster.plugins import distributed
from booster.plugins.checks import Routine
from booster.plugins.groups import ParallelGroup
from booster.plugins.torch_internals import is_persistent, own_buffers

Outline = tuple[tuple[str, tuple[int, ...], torch.dtype], ...]


def persistent_buffers(root: nn.Module) -> dict[str, torch.Tensor | None]:
    """A buffer that was registered as None is listed too, since some ranks may fill it."""
    return {
        f"{prefix}.{name}" if prefix else name: buffer
        for prefix, module in root.named_modules()
        for name, buffer in own_buffers(module).items()
        if is_persistent(module, name)
    }


class SizeCheck:
    """A broadcast between buffers of unequal sizes aborts the process."""

    def __init__(self) -> None:
        self._routine = Routine(_difference)

    def problem(self, buffers: Mapping[str, torch.Tensor | None], peers: ParallelGroup) -> str | None:
        """All peers call it, and get the same answer."""
        self._routine.restart("the sharing of buffers")
        outline = tuple((name, tuple(each.shape), each.dtype) for name, each in buffers.items() if each is not None)
        return self._routine.compare(peers, outline)


def _difference(outlines: dict[Outline, str]) -> str:
    one, another = ({name: f"{list(shape)} ({dtype})" for name, shape, dtype in each} for each in outlines)
    one_holder, another_holder = outlines.values()
    name = next((name for name in (*one, *another) if one.get(name) != another.get(name)), None)
    if name is None:
        return "The ranks have registered their buffers in different orders. Register them before boost()."
    return (
        f"The buffer '{name}' is {one.get(name)} on {one_holder} and {another.get(name)} on {another_holder}, so the "
        "ranks cannot share it after a step. If it is a cache, register it with persistent=False. Otherwise give it "
        "the same size on all ranks."
    )


_NO_CHECKSUM = -(2**32)


def check_same_sizes(buffers: Mapping[str, torch.Tensor | None], stage: int = 0, stages: int = 1) -> None:
    """All ranks call it, and those of a pipeline stage compare. A broadcast of unequal sizes aborts the process."""
    outline = {name: f"{list(each.shape)} ({each.dtype})" for name, each in buffers.items() if each is not None}
    checksum = zlib.crc32(repr(outline).encode())
    values = [_NO_CHECKSUM] * (2 * stages)
    values[2 * stage : 2 * stage + 2] = checksum, -checksum
    extremes = distributed.all_reduce_max(values)
    if extremes[::2] == [-value for value in extremes[1::2]]:
        return
    firsts: dict[int, tuple[int, dict[str, str]]] = {}
    for rank, (their_stage, theirs) in enumerate(distributed.all_gather_object((stage, outline))):
        first_rank, first = firsts.setdefault(their_stage, (rank, theirs))
        for name in (*first, *theirs):
            if first.get(name) != theirs.get(name):
                raise RuntimeError(
                    f"The buffer '{name}' is {first.get(name)} on rank {first_rank} and {theirs.get(name)} on rank "
                    f"{rank}, so the ranks cannot share it after a step. If it is a cache, register it with "
                    "persistent=False. Otherwise give it the same size on all ranks."
                )
