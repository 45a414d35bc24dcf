"""What a case consists of, how a seed decides it, and which cases are one feature simpler."""

import random
from dataclasses import dataclass, fields, replace

from tests.differential.model import EMBEDDINGS, OUTPUTS, TERMS
from tests.differential.optimizers import GROUPS, OPTIMIZERS, SCHEDULERS
from tests.differential.parts import PARTS
from tests.training import EVERY_ENGINE

PLUGINS = [*EVERY_ENGINE, *(f"hybrid:zero_stage={stage}" for stage in range(4))]


@dataclass(frozen=True, repr=False)
class Case:
    """The defaults are the simplest choices. Beyond these fields, the seed decides the weights and the data."""

    seed: int
    plugin: str
    ranks: int = 2
    block_classes: bool = False
    width: int = 6
    embedding: str = EMBEDDINGS[0]
    parts: tuple = ()
    output: str = "tensor"
    loss_method: bool = False
    terms: tuple = ()
    optimizer: str = "sgd"
    groups: str = GROUPS[0]
    weight_decay: bool = False
    scheduler: str | None = None
    passes: int = 1
    no_sync: bool = False
    backward: str = "booster"
    clip: str | None = None
    model_zero_grad: bool = False
    keep_grads: bool = False
    evaluate: str | None = None
    evaluate_before_step: bool = False
    resume_under: str | None = None

    def features(self):
        """The fields that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def __repr__(self):
        return repr(self.features())


def draw(seed):
    """Consecutive seeds take the plugins in turn, so that a short range covers them all."""
    generator = random.Random(seed)

    def chance(probability):
        return generator.random() < probability

    def maybe(probability, choices, otherwise=None):
        return generator.choice(list(choices)) if chance(probability) else otherwise

    return Case(
        seed=seed,
        plugin=PLUGINS[seed % len(PLUGINS)],
        ranks=3 if chance(0.25) else 2,
        block_classes=chance(0.6),
        width=generator.choice([5, 6, 7]),
        embedding=generator.choice(EMBEDDINGS),
        parts=tuple(generator.choices(list(PARTS), k=generator.randint(1, 4))),
        output=maybe(0.6, OUTPUTS, "tensor"),
        loss_method=chance(0.06),
        terms=tuple(term for term in TERMS if chance(0.08)),
        optimizer=generator.choice(list(OPTIMIZERS)),
        groups=generator.choice(GROUPS),
        weight_decay=chance(0.6),
        scheduler=maybe(0.4, SCHEDULERS),
        passes=generator.choice([1, 1, 2, 3]),
        no_sync=chance(0.5),
        backward=generator.choice(["booster", "bare", "weighted"]),
        clip=maybe(0.5, ["max_norm", "by_norm", "by_value", "torch_clip"]),
        model_zero_grad=chance(0.3),
        keep_grads=chance(0.3),
        evaluate=maybe(0.4, ["no_grad", "inference_mode", "enable_grad"]),
        evaluate_before_step=chance(0.3),
        resume_under=maybe(0.25, PLUGINS),
    )


def without(case, names):
    """Switch features off, each named by its field, such as "clip", or by its value, such as "Tied"."""
    changes = {}
    for field in fields(case)[2:]:
        value = getattr(case, field.name)
        if field.name in names or value in names:
            changes[field.name] = field.default
        elif isinstance(value, tuple):
            changes[field.name] = tuple(member for member in value if member not in names)
    return replace(case, **changes)


def simpler(case):
    """The cases that have one feature less."""
    if case.resume_under:
        yield replace(case, plugin=case.resume_under, resume_under=None)
    for field in reversed(fields(case)[2:]):
        value = getattr(case, field.name)
        if value != field.default:
            yield replace(case, **{field.name: field.default})
        if isinstance(value, tuple) and len(value) > 1:
            yield from (replace(case, **{field.name: value[:n] + value[n + 1 :]}) for n in range(len(value)))
