"""Whether what a case did is right."""

import dis
import traceback
from dataclasses import dataclass

import torch

from booster import CheckpointError, read_tensors
from tests.differential.cases import Case
from tests.differential.loop import train_plainly

TOLERANCE, HALF_TOLERANCE = 1e-3, 0.1
"""The error that is allowed, as a share of how far training moves a tensor."""


@dataclass
class Failure:
    """An exception on one rank."""

    deliberate: bool
    summary: str
    trace: str

    @property
    def is_consequence(self):
        """Whether this rank has only lost its connection to one that failed."""
        return "gloo" in self.summary or "Lost contact" in self.summary

    @classmethod
    def of(cls, error):
        last = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        module, code = last.tb_frame.f_globals["__name__"], last.tb_frame.f_code
        # A KeyError that merely happens in Booster is no refusal. Nor may a checkpoint of its own be refused.
        raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        deliberate = (
            raised and module.startswith("booster.") and not isinstance(error, AssertionError | CheckpointError)
        )
        message = str(error).strip().partition("\n")[0][:200]
        summary = f"{type(error).__name__} in {module}.{code.co_name}: {message}"
        return cls(deliberate, summary, "".join(traceback.format_exception(error)))


@dataclass
class Verdict:
    case: Case
    kind: str
    """"same" and "refused" are right. "different", "error", "hang" and "crash" are findings."""
    summary: str = ""
    details: str = ""

    @property
    def right(self):
        return self.kind in ("same", "refused")

    @property
    def symptom(self):
        """What stays the same while a case shrinks."""
        return self.kind, self.summary.partition(":")[0] if self.kind in ("error", "refused") else ""

    def __str__(self):
        return f'seed {self.case.seed}, {self.kind}: {self.summary}\n  --case "{self.case}"'


def judge(case, outcomes, folder):
    """An outcome is a rank's final logits or its `Failure`."""
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    if not failures:
        return compare(case, read_tensors(folder / "final"), outcomes)
    # These never enter Booster, so torch's own error is what refuses them. docs/training.md lists both.
    bare_penalty = case.backward == "bare" and "penalty" in case.terms
    clips_mixed_types = case.clip == "torch_clip" and {"Half", "Double"} & set(case.parts)
    if bare_penalty or clips_mixed_types:
        for failure in failures:
            failure.deliberate |= any(text in failure.summary for text in ("Tensor and DTensor", "got [0]"))
    if len(failures) == case.ranks and all(failure.deliberate for failure in failures):
        return Verdict(case, "refused", failures[0].summary, failures[0].trace)
    # The ranks that lose their connection to the first one that failed say nothing of the cause.
    cause = min(failures, key=lambda failure: (failure.is_consequence, failure.deliberate))
    return Verdict(case, "error", cause.summary + " (not on every rank)" * cause.deliberate, cause.trace)


def compare(case, weights, logits):
    before, after = train_plainly(case)
    if names := weights.keys() ^ (after.keys() - {"logits"}):
        return Verdict(case, "different", f"only one side has {sorted(names)}")
    movements = {name: (after[name].double() - before[name].double()).norm() for name in after}
    # A tensor whose gradients nearly cancel has as much rounding noise as the others, but hardly moves.
    floor = 0.1 * movements["head.weight"]
    tolerance = HALF_TOLERANCE if {"Half", "FrozenHalf"} & set(case.parts) else TOLERANCE
    excesses = []
    for name, actual in [*weights.items(), *(("logits", each) for each in logits)]:
        expected = after[name]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return Verdict(case, "different", f"'{name}' is {actual.dtype} of shape {list(actual.shape)}")
        rounding = torch.finfo(expected.dtype).eps * expected.double().norm() if expected.is_floating_point() else 0
        error = (actual.double() - expected.double()).norm().nan_to_num(torch.inf)
        excesses.append((float(error / (tolerance * (movements[name] + floor) + rounding)), name))
    worst, name = max(excesses)
    off = ", ".join(f"{name} {excess:.3g}" for excess, name in excesses if excess > 1)
    return Verdict(case, "same" if worst <= 1 else "different", f"'{name}' is at {worst:.3g} times the tolerance", off)
