"""Turn a job's events into figures. Steps and phases are timed on rank 0."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import mean

from benchmarks.recovery.events import PHASES, Event

WARM_UP_STEPS = 3


@dataclass
class Recovery:
    """What one kill cost. Times are in seconds."""

    to_first_step: float
    to_failed_step: float
    """The failed step is the one after the last that was finished."""
    repeated_steps: int
    """Those that were finished, and had to be done again."""
    phases: dict[str, float]
    """The time of each part of the restart. That of "created" runs from the kill until the new process exists."""


@dataclass
class Figures:
    recoveries: list[Recovery]
    new_steps: int
    elapsed: float
    """From the beginning of the first step to the end of the last."""
    plain_step: float
    """The mean time of a step in a job without checkpoints or kills."""
    step: float
    """The mean time of a step in this job, with its checkpoint."""
    checkpoint: float
    """The part of `step` in which training waited for the checkpoint."""
    share: float
    """The part of `elapsed` that the new steps would take as plain steps."""


def select(events: list[Event], kind: str) -> list[Event]:
    return [event for event in events if event.kind == kind and event.rank == 0]


def highest_step(events: list[Event]) -> int:
    """The highest that any attempt has finished."""
    return max((event.step for event in select(events, "end")), default=0)


def plain_step_seconds(events: list[Event]) -> float:
    return mean(later.time - earlier.time for earlier, later in pairwise(select(events, "begin")[WARM_UP_STEPS:]))


def split_at(events: list[Event], kill: Event) -> tuple[list[Event], list[Event]]:
    """The events of the workers from before a kill, which may outlive it for a moment, and those of later workers."""
    old = {event.pid for event in events if event.time <= kill.time}
    return [event for event in events if event.pid in old], [event for event in events if event.pid not in old]


def has_recovered(events: list[Event]) -> bool:
    """Whether the job has finished a new step since the last kill, or any step if there was no kill."""
    kills = [event for event in events if event.kind == "kill"]
    before, after = split_at(events, kills[-1]) if kills else ([], events)
    return highest_step(after) > highest_step(before)


def measure_recovery(events: list[Event], kill: Event) -> Recovery:
    before, after = split_at(events, kill)
    failed_step = highest_step(before) + 1
    first = select(after, "begin")[0]
    again = next(event for event in select(after, "begin") if event.step >= failed_step)
    times = {event.kind: event.time for event in after if event.pid == first.pid}
    spans = pairwise([kill.time, *(times[phase] for phase in PHASES)])
    phases = {phase: end - start for phase, (start, end) in zip(PHASES, spans, strict=True)}
    return Recovery(first.time - kill.time, again.time - kill.time, failed_step - first.step, phases)


def measure(events: list[Event], plain_step: float) -> Figures:
    begins, ends = select(events, "begin"), select(events, "end")
    began = {(event.pid, event.step): event.time for event in begins}
    followed = [end for end in ends if (end.pid, end.step + 1) in began]
    new_steps, elapsed = highest_step(events), ends[-1].time - begins[0].time
    return Figures(
        recoveries=[measure_recovery(events, event) for event in events if event.kind == "kill"],
        new_steps=new_steps,
        elapsed=elapsed,
        plain_step=plain_step,
        step=mean(began[end.pid, end.step + 1] - began[end.pid, end.step] for end in followed),
        checkpoint=mean(began[end.pid, end.step + 1] - end.time for end in followed),
        share=new_steps * plain_step / elapsed,
    )
