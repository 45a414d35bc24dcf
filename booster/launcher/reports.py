"""What the launcher says about failures and restarts."""

import logging
import time

from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousTimeoutError
from torch.distributed.launcher.api import LaunchConfig

from booster.checkpoint_io.core.heartbeat import TIERS, Progress
from booster.launcher.failures import History, Kind, Outcome

logger = logging.getLogger("booster.run")

_SHOWN_IMPORTS = 10
_SOURCES = {"memory": "memory", "disk": "the disk", "mirror": "the mirror"}


def restart(verdict: Outcome, history: History) -> None:
    cause = verdict.cause
    summary = f"{_count(verdict.leaving_hosts, 'host')} stopped on request" if cause is None else cause.summary
    lines = [f"Restart {history.restarts}{_after_step(verdict)}: {_sentence(summary)}"]
    if cause is not None and cause.kind is Kind.STALE_IMPORTS:
        lines[0] += " Nothing is preloaded from now on. For fast restarts, set it alike on all ranks, and each time."
    if cause is not None and cause.details and cause.kind in (Kind.KILLED, Kind.HUNG):  # A rank prints its own error.
        lines.append(cause.details)
    logger.warning("%s", "\n".join(lines))


def start(history: History) -> None:
    seconds = time.time() - history.failed_at
    logger.info("Restart %d started its workers %.2f s after the failure.", history.restarts, seconds)


def recovery(history: History, ranks: list[Progress]) -> None:
    """Call it when these ranks have made the first step after a restart."""
    stepped_at = max(each.first_step_at for each in ranks) - time.monotonic() + time.time()
    words = f"Restart {history.restarts} made its first step {stepped_at - history.failed_at:.2f} s after the failure."
    resumed, tier = int(ranks[0].resumed_step), TIERS[max(0, int(ranks[0].tier))]
    if resumed >= 0:
        source = f"It resumed step {resumed} from {_SOURCES[tier]}" if tier else "It found no checkpoint"
        words += f" {source}, and lost {_count(max(0, history.last_step - resumed), 'step')}."
    logger.info("%s", words)


def new_hosts(hosts: int, ranks: int) -> None:
    logger.info("The job goes on with %s on %s.", _count(ranks, "rank"), _count(hosts, "host"))


def skipped_imports(sentences: list[str], *, is_heard: bool) -> None:
    """It empties the list."""
    for sentence in sentences[:_SHOWN_IMPORTS] if is_heard else []:
        logger.info("%s", sentence)
    sentences.clear()


def failure(verdict: Outcome, reason: str, *, with_details: bool) -> str:
    cause = verdict.cause
    if cause is None:
        return reason
    words = f"The job has failed{_after_step(verdict)}: {_sentence(cause.summary)} {reason}"
    return f"{words}\n{cause.details.rstrip()}" if with_details and cause.details else words


def stop(verdict: Outcome, with_details: bool) -> str:
    if verdict.cause is None:
        return f"The job has stopped on request{_after_step(verdict)}. Run it again to go on."
    return failure(verdict, "It was being stopped, and may not have saved.", with_details=with_details)


def rendezvous_failure(error: Exception, config: LaunchConfig) -> str:
    if isinstance(error, RendezvousClosedError):
        return f"The job {config.run_id!r} has ended, so this host cannot join it. For a new job, change --rdzv-id."
    if isinstance(error, RendezvousTimeoutError):
        return (
            f"Fewer than {_count(config.min_nodes, 'host')} came to {config.rdzv_endpoint} in time, or the job has no "
            "room for this one. See the other hosts' logs, or wait longer with --rdzv-conf join_timeout=SECONDS."
        )
    reason = str(error.__cause__ or error).partition("\n")[0]
    if "EADDRINUSE" in reason:
        return f"The port of {config.rdzv_endpoint} is in use, perhaps by another job. Choose another --master-port."
    return (
        f"The rendezvous store at {config.rdzv_endpoint} cannot be reached ({reason}). The job cannot go on without "
        "it. If its host was lost, run the job again; to outlive any one host, keep the store outside the job."
    )


def _after_step(verdict: Outcome) -> str:
    return f" after step {verdict.step}" if verdict.step >= 0 else ""


def _sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
