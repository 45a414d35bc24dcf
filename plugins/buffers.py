"""Finding a model's persistent buffers, and checking that one rank's fit into the others' before they are sent."""

from collections.abc import Mapping

import torch
from torch import nn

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
