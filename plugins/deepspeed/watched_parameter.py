"""Making changes through `.data` visible.

DeepSpeed's parameters are working copies, and Booster learns from a parameter's version counter that the script has
changed one. torch does not count changes through `.data`, so the next step would undo them without a word.
"""

import sys
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import increment_version

_PLAIN_DATA: Any = torch.Tensor.data


class WatchedParameter(nn.Parameter):
    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # Unlike `.data`, it shares the version counter.

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # DeepSpeed itself assigns whenever it gathers or frees the parameter, and `Module.to` assigns what is there.
        by_deepspeed = sys._getframe(1).f_globals.get("__name__", "").startswith("deepspeed.")
        if not by_deepspeed and value.untyped_storage() is not self.untyped_storage():
            increment_version(self)
        _PLAIN_DATA.__set__(self, value)


def watch(parameter: torch.Tensor) -> None:
    """The parameter stays the same object. One that has a class of its own keeps that, and is not watched."""
    if type(parameter) is nn.Parameter:
        parameter.__class__ = WatchedParameter
