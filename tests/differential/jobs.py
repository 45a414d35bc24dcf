"""Run many cases in each job, and go on in a new job after one that raises, hangs or dies."""

import faulthandler
import pickle
import tempfile
import time
import warnings
from pathlib import Path

from tests.differential.cases import simpler
from tests.differential.loop import train_boosted
from tests.differential.verdicts import Failure, Verdict, judge
from tests.ranks import run
from tests.training import rank

CASES_PER_JOB = 24
"""Process groups and their threads pile up within a job."""


def outcomes_in(folder):
    return [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("*.outcome"))]


def work(cases, root, train, patience):
    """Ranks report through files, since after an exception their collectives may be out of step."""
    warnings.simplefilter("ignore")
    for number, case in enumerate(cases):
        folder = root / str(number)
        folder.mkdir(exist_ok=True)
        with open(folder / f"{rank()}.stack", "w") as stack:
            faulthandler.enable(stack)
            faulthandler.dump_traceback_later(patience, exit=True, file=stack)
            try:
                outcome = train(case, folder)
            except Exception as error:
                outcome = Failure.of(error)
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
        draft = folder / f"{rank()}.draft"
        draft.write_bytes(pickle.dumps(outcome))
        draft.rename(draft.with_suffix(".outcome"))
        # Leaving breaks the others' collectives, so they first get the time to arrive at the same refusal.
        deadline = time.monotonic() + (1 if isinstance(outcome, Failure) and not outcome.deliberate else patience)
        while len(list(folder.glob("*.outcome"))) < case.ranks and time.monotonic() < deadline:
            time.sleep(0.005)
        outcomes = outcomes_in(folder)
        if len(outcomes) < case.ranks or any(isinstance(each, Failure) for each in outcomes):
            return


def run_job(cases, train, patience):
    """The verdicts on the cases that the job began, which are at least one."""
    with tempfile.TemporaryDirectory() as name:
        root, ending, verdicts = Path(name), "", []
        try:
            run(cases[0].ranks, work, cases, root, train, patience, limit=patience * (len(cases) + 2))
        except AssertionError as error:
            ending = str(error)
        for number, case in enumerate(cases):
            if not (folder := root / str(number)).exists():
                break
            outcomes = outcomes_in(folder)
            stacks = "".join(file.read_text() for file in sorted(folder.glob("*.stack")))
            causes = [each for each in outcomes if isinstance(each, Failure) and not each.is_consequence]
            if len(outcomes) == case.ranks or (causes and "Fatal" not in stacks):
                verdicts.append(judge(case, outcomes, folder))
            elif "Timeout" in stacks:
                verdicts.append(Verdict(case, "hang", f"no end after {patience} s", stacks))
            else:
                verdicts.append(Verdict(case, "crash", ending, stacks))
    assert verdicts, f"The job did not start. {ending}"
    return verdicts


def check(cases, train=train_boosted, patience=30):
    """Yield a verdict on each case, in order of their ranks. One that takes over `patience` seconds counts as hung."""
    for ranks in sorted({case.ranks for case in cases}):
        waiting = [case for case in cases if case.ranks == ranks]
        while waiting:
            verdicts = run_job(waiting[:CASES_PER_JOB], train, patience)
            del waiting[: len(verdicts)]
            yield from verdicts


def shrink(verdict, **options):
    """Switch features off one by one, for as long as the symptom stays."""
    needed = set()
    while True:
        features = verdict.case.features().items()
        changes = {case: frozenset(features - case.features().items()) for case in simpler(verdict.case)}
        untried = [case for case, change in changes.items() if (change, case.parts, case.terms) not in needed]
        for case in untried:
            (attempt,) = check([case], **options)
            if attempt.symptom == verdict.symptom:
                verdict = attempt
                break
            needed.add((changes[case], case.parts, case.terms))
        else:
            return verdict
