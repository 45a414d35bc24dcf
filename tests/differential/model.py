"""A case's model, what its forward pass returns, and the loss."""

from dataclasses import dataclass
from operator import attrgetter, itemgetter

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

from tests.differential import parts

VOCABULARY = 11


@dataclass
class Record:
    logits: torch.Tensor
    absent: None = None


class Opaque:
    def __init__(self, logits):
        self.logits = logits


# Each entry has a function that wraps the logits, and one that gets them back.
OUTPUTS = {
    "tensor": (lambda logits: logits, lambda outputs: outputs),
    "tuple": (lambda logits: (logits, logits.argmax(-1), None), itemgetter(0)),
    "dict": (lambda logits: {"all": [logits], "rows": len(logits)}, lambda outputs: outputs["all"][0]),
    "dataclass": (Record, attrgetter("logits")),
    "object": (Opaque, attrgetter("logits")),
    "distribution": (lambda logits: Categorical(logits=logits), attrgetter("logits")),
    "view": (lambda logits: logits[:, None], lambda outputs: outputs.mul_(0.9)[:, 0]),
    "spare_output": (lambda logits: logits, itemgetter(0)),  # The model adds an output that the loss ignores.
}
EMBEDDINGS = ["plain_embedding", "tied_embedding", "frozen_embedding", "padded_embedding"]
TERMS = ["stashed", "hooked", "penalty", "method", "submodule", "second_forward"]


class Router(nn.Module):
    """Keeps an auxiliary loss, which alone trains its gate."""

    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, 3)

    def forward(self, x):
        self.auxiliary = self.gate(x).square().mean()
        return x


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        width, self.output = case.width, case.output
        self.embed = nn.Embedding(VOCABULARY, width, padding_idx=0 if case.embedding == "padded_embedding" else None)
        self.embed.weight.data /= 2
        self.embed.requires_grad_(case.embedding != "frozen_embedding")
        self.parts = nn.ModuleList(parts.PARTS[name](width) for name in case.parts)
        self.router = Router(width) if "stashed" in case.terms else nn.Identity()
        self.neck = nn.Linear(width, width)
        self.head = nn.Linear(width, VOCABULARY)
        if case.embedding == "tied_embedding":
            self.head.weight = self.embed.weight
        for part in self.parts:
            if isinstance(part, parts.TiedToHead):
                part.inner.weight = self.neck.weight
        if case.output == "spare_output":
            self.spare = nn.Linear(width, 1)
        if "method" in case.terms:
            self.scorer = nn.Linear(width, 1)
        if "submodule" in case.terms:
            self.probe = nn.Linear(VOCABULARY, 1)
        self.collected = []
        if "hooked" in case.terms:
            self.neck.register_forward_hook(lambda module, args, output: self.collected.append(output.square().mean()))

    def forward(self, tokens, cue):
        self.collected.clear()
        x = self.embed(tokens)
        for part in self.parts:
            x = parts.call(part, x, cue)
        x = torch.tanh(self.neck(self.router(x)))
        outputs = OUTPUTS[self.output][0](self.head(x))
        return (outputs, self.spare(x)) if self.output == "spare_output" else outputs

    def loss(self, tokens, targets, cue):
        return F.cross_entropy(OUTPUTS[self.output][1](self(tokens, cue)), targets)

    def score(self, tokens):
        return self.scorer(self.embed(tokens)).square().mean()


def logits_of(case, model, tokens, cue):
    return OUTPUTS[case.output][1](model(tokens, cue))


def loss_of(case, model, tokens, targets, cue):
    """Every term is a mean over rows or does not depend on them, so the ranks' weighted mean is the global loss."""
    if case.loss_method:
        loss = model.loss(tokens, targets, cue)
    else:
        loss = F.cross_entropy(logits_of(case, model, tokens, cue), targets)
    if "stashed" in case.terms:
        loss = loss + 0.3 * model.router.auxiliary
    if "hooked" in case.terms:
        loss = loss + 0.3 * sum(model.collected)
    if "penalty" in case.terms:
        loss = loss + 0.02 * sum(p.float().square().sum() for p in model.parameters() if p.requires_grad)
    if "method" in case.terms:
        loss = loss + 0.3 * model.score(tokens)
    if "submodule" in case.terms:
        loss = loss + 0.3 * model.probe(F.one_hot(targets, VOCABULARY).float()).square().mean()
    if "second_forward" in case.terms:
        loss = loss + 0.5 * F.cross_entropy(logits_of(case, model, targets, cue), tokens)
    return loss
