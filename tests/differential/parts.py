"""The layers that models are drawn from. Each keeps its input's width, and a row's result is the same in any batch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint


class Cue(NamedTuple):
    """What a part may base its choice of path on."""

    step: int
    micro: int
    marked: torch.Tensor


class Plain(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 2)  # It has fewer rows than there may be ranks.
        self.down = nn.Linear(2, width)
        self.inner = nn.Linear(width, width)
        self.prepare(width)

    def prepare(self, width):
        pass

    def middle(self, x, cue):
        return self.inner(x)

    def forward(self, x, cue):
        return x + self.down(torch.tanh(self.up(x))) + torch.tanh(self.middle(x, cue))


class Tied(Plain):
    def prepare(self, width):
        self.twin = nn.Linear(width, width)
        self.twin.weight = self.inner.weight

    def middle(self, x, cue):
        return self.twin(torch.tanh(self.inner(x)))


class Twice(Plain):
    def middle(self, x, cue):
        return self.inner(torch.tanh(self.inner(x)))


class Aliased(Plain):
    def prepare(self, width):
        self.alias = self.inner

    def middle(self, x, cue):
        return self.alias(torch.tanh(self.inner(x)))


class Functional(Plain):
    """Reads a layer's parameters without calling it."""

    def middle(self, x, cue):
        return F.linear(x, self.inner.weight.T, self.inner.bias)


class Frozen(Plain):
    def prepare(self, width):
        self.requires_grad_(False)


class FrozenWeight(Plain):
    def prepare(self, width):
        self.inner.weight.requires_grad_(False)


class FrozenBias(Plain):
    def prepare(self, width):
        self.inner.bias.requires_grad_(False)


class UnusedLayer(Plain):
    def middle(self, x, cue):
        return x


class UnusedParameter(Plain):
    def prepare(self, width):
        self.inner.spare = nn.Parameter(torch.randn(3))


class SomeSteps(Plain):
    def middle(self, x, cue):
        return self.inner(x) if cue.step % 3 == 1 else x


class FirstPass(Plain):
    def middle(self, x, cue):
        return self.inner(x) if cue.micro == 0 else x


class SomeRows(Plain):
    """Like an expert, its layer runs only on the ranks that have a row for it."""

    def middle(self, x, cue):
        return torch.where(cue.marked[:, None], self.inner(x), x) if cue.marked.any() else x


class WeightNorm(Plain):
    def prepare(self, width):
        parametrizations.weight_norm(self.inner)


class SpectralNorm(Plain):
    def prepare(self, width):
        parametrizations.spectral_norm(self.inner)


class LowRankUpdate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.vector = nn.Parameter(torch.randn(width) / 3)

    def forward(self, weight):
        return weight + torch.outer(self.vector, self.vector)


class Parametrized(Plain):
    def prepare(self, width):
        parametrize.register_parametrization(self.inner, "weight", LowRankUpdate(width))


class Double(Plain):
    dtype = torch.float64

    def prepare(self, width):
        self.inner.to(self.dtype)

    def middle(self, x, cue):
        return self.inner(x.to(self.dtype)).float()


class Half(Double):
    dtype = torch.bfloat16


class FrozenHalf(Half):
    def prepare(self, width):
        self.inner.to(self.dtype).requires_grad_(False)


class Scalar(Plain):
    def prepare(self, width):
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.shift = nn.Parameter(torch.tensor([0.1]))

    def middle(self, x, cue):
        return self.inner(x) * self.gain + self.shift


class Strided(Plain):
    def prepare(self, width):
        self.inner.weight = nn.Parameter(self.inner.weight.detach().T)


class Buffers(Plain):
    def prepare(self, width):
        self.register_buffer("offset", torch.randn(width))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("ramp", torch.linspace(0.5, 1, width), persistent=False)

    def middle(self, x, cue):
        self.calls += self.training
        return self.inner(x) * self.ramp + self.offset / (1 + int(self.calls))


class LayerNorm(Plain):
    def prepare(self, width):
        self.norm = nn.LayerNorm(width)

    def middle(self, x, cue):
        return self.inner(self.norm(x))


class BatchNorm(LayerNorm):
    """The one part whose rows affect each other, so it needs the option `sync_batchnorm`."""

    def prepare(self, width):
        self.norm = nn.BatchNorm1d(width, eps=0.1)  # A batch may have two nearly equal rows.


class Attention(Plain):
    def prepare(self, width):
        self.attention = nn.MultiheadAttention(width, 1, batch_first=True)

    def middle(self, x, cue):
        pair = torch.stack([x, self.inner(x)], 1)
        return self.attention(pair, pair, pair, need_weights=False)[0][:, 0]


class Checkpointed(Plain):
    reentrant = False

    def middle(self, x, cue):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


class Skipped(Plain):
    """The model never calls it."""


class SkippedOnSomeSteps(Plain):
    """The model calls it on every other step."""


class Repeated(Plain):
    """The model calls it twice."""


class Recomputed(Plain):
    """The model calls it under activation checkpointing."""


class TiedToHead(Plain):
    """The model gives it a weight that lies outside the parts too."""


def call(part, x, cue):
    if isinstance(part, Skipped) or (isinstance(part, SkippedOnSomeSteps) and cue.step % 2):
        return x
    if isinstance(part, Recomputed):
        return checkpoint(part, x, cue, use_reentrant=False)
    return part(part(x, cue) if isinstance(part, Repeated) else x, cue)


PARTS = {name: kind for name, kind in list(globals().items()) if isinstance(kind, type) and issubclass(kind, Plain)}
