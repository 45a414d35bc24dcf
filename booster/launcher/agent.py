"""One host's part in the job: meet the other hosts, run an attempt, and decide whether to make another.

When a rank fails, the same hosts start again with the same ranks. Only a change of hosts takes a new rendezvous.
"""

import json
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousGracefulExitError

from booster.checkpoint_io.errors import name_ranks
from booster.launcher import processes, reports, signals, torch_internals
from booster.launcher.arguments import Options
from booster.launcher.failures import STOPPED_STATUS, Cause, History, Kind, Outcome, first_cause
from booster.launcher.fork_server import WorkerSetup
from booster.launcher.hangs import HangWatch
from booster.launcher.janitor import Janitor
from booster.launcher.peers import Hosts, Peers, merge_into
from booster.launcher.signals import Clock, Inbox
from booster.launcher.starter import Starter
from booster.launcher.workers import Workers

logger = logging.getLogger("booster.run")

_STORE_SECONDS = 60.0
_CLEANUP_SECONDS, _KILL_SECONDS = 1.0, 120.0
_PRELOAD_SECONDS = 600.0
_FAREWELL_SECONDS = 5.0


class JobEnded(Exception):
    """The launcher is to log the message, and exit with the status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Agent(torch_internals.ElasticAgent):
    def __init__(self, spec: WorkerSpec, options: Options, folder: Path, janitor: Janitor) -> None:
        config = options.config
        super().__init__(spec, config.logs_specs, config.log_line_prefix_template)  # type: ignore[arg-type]
        self._options, self._folder, self._janitor = options, folder, janitor
        self._handler, self._interval = spec.rdzv_handler, config.monitor_interval
        self._inbox, self._clock = Inbox(options.signals), Clock(self._interval)
        self._starter = Starter(options, folder, janitor)
        self._history = History()
        self._hosts: Hosts
        self._round: int | None = None
        self._workers = Workers([], folder / "none", janitor)
        self._worker_store: dist.TCPStore | None = None
        self._longest_startup: float | None = None
        self._stop_signal: int | None = None
        self._unsent_stop: int | None = None
        self._cancel_signal: int | None = None
        self._deadline = math.inf
        """When workers that were asked to end are killed."""
        self._was_leaving = self._hosts_are_leaving = False
        self._store_rounds, self._store_heard_at = 0, 0.0
        self.ending = JobEnded(0, "")

    def supervise(self) -> RunResult:
        try:
            self._meet()
            while True:
                self._follow_verdict(self._run_attempt())
        except JobEnded as ending:
            self.ending = ending
        finally:
            self._starter.stop_preloading()
            if self._workers.running():
                self._workers.kill()
                with suppress(JobEnded):
                    self._release_workers()
        if self.ending.status:
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(worker.global_rank for worker in self.group.workers))

    # Meeting the other hosts

    def _meet(self) -> None:
        meeting = self._in_thread(self._join_rendezvous)
        while not meeting.done():
            self._wait()
            self._end_if_signalled()
        try:
            meeting.result()
        except RendezvousGracefulExitError:
            raise JobEnded(0, "The job has ended without needing this spare host.") from None
        except (RendezvousError, dist.DistError) as error:
            raise self._without_store(error) from None

    def _join_rendezvous(self) -> None:
        while True:
            if self._round is not None:
                torch_internals.end_round(self._handler, self._round, self._options.last_call)
            try:
                self.rendezvous()
                break
            except dist.DistStoreError:  # A host was lost just after it had joined.
                self._round = torch_internals.current_round(self._handler)
                if self._round is None:
                    raise
        self._round = torch_internals.current_round(self._handler)
        group: Any = self.group
        index, size = group.group_rank, group.group_world_size
        next_name = group.store.get(f"booster/host/{(index + 1) % size}").decode()
        self._history = History(*json.loads(group.store.get("booster/history")))
        self._hosts = Hosts(group.store, index, size, next_name)

    def introduce(self, store: dist.Store, index: int) -> None:
        """A host that has just come learns the job's history from the others."""
        store.set(f"booster/host/{index}", f"{socket.gethostname()} (process {os.getpid()})")
        merge_into(store, "booster/history", lambda known: max(self._history, History(*known or ())))

    def _without_store(self, error: Exception) -> JobEnded:
        if self._hosts_are_leaving or self._stop_signal is not None:
            return JobEnded(STOPPED_STATUS, "The job has stopped on request, with the host of its rendezvous store.")
        return JobEnded(1, reports.rendezvous_failure(error, self._options.config))

    # One attempt

    def _run_attempt(self) -> Outcome:
        hosts, options = self._hosts, self._options
        admits_hosts = hosts.index == 0 and hosts.size < options.config.max_nodes
        peers = Peers(
            hosts,
            self._history.restarts,
            self._open_worker_store() if hosts.index == 0 else None,
            interval=self._interval,
            host_timeout=options.host_timeout,
            count_waiting=self._handler.num_nodes_waiting if admits_hosts else None,
            on_news=self._inbox.wake,
        )
        ranks = [worker.global_rank for worker in self.group.workers]
        workers = self._workers = Workers(ranks, self._folder / f"attempt-{self._history.restarts}", self._janitor)
        self._store_rounds, self._store_heard_at = 0, self._clock.now()
        try:
            has_started = self._start_when_ready(peers)
            started_at = self._clock.now()
            cause = self._watch_workers(peers, started_at) if has_started else self._unstarted_cause()
            if cause is not None or peers.cause is not None:
                workers.kill()
            peers.is_leaving = self._is_leaving()
            peers.end(workers.outcome(cause, self._clock.now() - started_at))
            while peers.verdict is None:
                self._wait_with(peers)
                if self._cancel_signal is not None and cause is None:
                    self._end_if_signalled()
        finally:
            peers.close()
        self._release_workers()
        self._was_leaving = peers.is_leaving
        return peers.verdict

    def _open_worker_store(self) -> int:
        """Each attempt gets an empty store, as the keys of dead workers would mislead the new ones."""
        spec = self.group.spec
        if spec.master_port is not None and self._history.restarts == 0:
            return spec.master_port  # That of a static rendezvous, whose store the workers share under torchrun too.
        self._worker_store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False, multi_tenant=True)
        return self._worker_store.port

    def _start_when_ready(self, peers: Peers) -> bool:
        """False if the attempt ends before this host's workers have started."""
        since, is_ready = self._clock.now(), False
        while peers.cause is None and self._cancel_signal is None:
            if self._stop_signal is not None and not self._has_steps_to_save:
                break
            if self._clock.now() - since > _PRELOAD_SECONDS:
                self._starter.stop_preloading()
            is_ready = is_ready or self._starter.is_ready()
            if is_ready and peers.port is not None:
                self.start_workers(self._history.restarts, peers.port)
                if self._history.restarts and self._hosts.index == 0 and self._longest_startup is None:
                    reports.start(self._history)  # The script may never report a step.
                reports.skipped_imports(self._starter.skipped, is_heard=self._hosts.index == 0)
                return True
            self._wait_with(peers, *filter(None, [None if is_ready else self._starter.server]))
        return False

    def _unstarted_cause(self) -> Cause | None:
        if self._cancel_signal is not None:
            return self._cancellation()
        if self._stop_signal is not None:
            summary = f"the launcher on {socket.gethostname()} was stopped before its workers started"
            return Cause(Kind.KILLED, summary, time.time(), STOPPED_STATUS)
        return None

    def start_processes(self, **arguments: Any) -> Workers:
        environments = arguments["envs"]
        logs = arguments["logs_specs"].reify(environments)
        setups = [
            WorkerSetup(
                [self._options.program, *arguments["args"][local_rank]],
                self._options.environment | environments[local_rank] | {"TORCHELASTIC_USE_AGENT_STORE": "True"},
                [logs.stdouts[local_rank], logs.stderrs[local_rank]],
                cpus,
            )
            for local_rank, cpus in enumerate(self._options.cpus)
        ]
        try:
            self._starter.start(self._workers, setups)
        except OSError as error:
            raise JobEnded(1, f"The workers could not be started: {error}") from None
        filters = {name: arguments[f"duplicate_{name}_filters"] for name in ("stdout", "stderr")}
        self._workers.tee(arguments["name"], logs, arguments["log_line_prefixes"], filters)
        return self._workers

    def _watch_workers(self, peers: Peers, started_at: float) -> Cause | None:
        """Wait until the attempt is over on this host. Returns the cause, if this host knows one."""
        workers, is_training = self._workers, False
        hangs = HangWatch(workers, self._options.hang_timeout, self._longest_startup)
        while True:
            self._wait_with(peers)
            workers.collect()
            self._pass_on_stop()
            now = self._clock.now()
            if not is_training and (is_training := all(each.progress.first_step_at >= 0 for each in workers.all)):
                self._longest_startup = max(self._longest_startup or 0.0, now - started_at)
                if self._history.restarts and self._hosts.index == 0:
                    reports.recovery(self._history, [worker.progress for worker in workers.all])
            if self._cancel_signal is not None:
                if not workers.running() or now > self._deadline:
                    return self._cancellation()
            elif workers.has_failed():
                return self._excused(workers.failure())
            elif peers.cause is not None:
                return first_cause(workers.failure(), hangs.suspect if peers.cause.kind is Kind.HUNG else None)
            elif not workers.running():
                return None
            elif now > self._deadline:
                late = name_ranks(worker.rank for worker in workers.running())
                return Cause(Kind.KILLED, f"{late} did not end within --shutdown-timeout", time.time(), STOPPED_STATUS)
            elif (cause := hangs.check(now - started_at)) is not None:
                return cause
            elif hangs.is_overdue and peers.all_have_suspects and hangs.suspect is not None:
                return hangs.suspect._replace(time=time.time())
            peers.has_suspect, peers.is_leaving = hangs.suspect is not None, self._is_leaving()

    def _excused(self, cause: Cause | None) -> Cause | None:
        """A script that does not handle the stop signal, or not yet, dies of it. It is still to be run again."""
        if cause is not None and self._stop_signal is not None and cause.status == 128 + self._stop_signal:
            return cause._replace(status=STOPPED_STATUS)
        return cause

    def _cancellation(self) -> Cause:
        number = self._cancel_signal or signal.SIGINT
        summary = f"the launcher on {socket.gethostname()} got {processes.signal_name(number)}"
        return Cause(Kind.CANCELLED, summary, time.time(), 128 + number)

    def _is_leaving(self) -> bool:
        return self._stop_signal is not None or any(
            each.exit_code == STOPPED_STATUS or each.progress.stop_signal > 0 for each in self._workers.all
        )

    @property
    def _has_steps_to_save(self) -> bool:
        """Whether an earlier attempt has reported steps, which may be only in memory."""
        return self._history.best_step >= 0

    def _pass_on_stop(self) -> None:
        """In a restart, the signal waits until the workers have their state back, and so can save it."""
        known = [worker.progress for worker in self._workers.running()]
        have_resumed = all(max(each.step, each.resumed_step) >= 0 for each in known)
        if self._unsent_stop is not None and known and (have_resumed or not self._has_steps_to_save):
            # A loader's workers would die of it, and fail the last step.
            self._workers.send(self._unsent_stop, with_children=False)
            self._unsent_stop = None

    def _release_workers(self) -> None:
        since = time.monotonic()
        while remaining := self._workers.remaining():
            if time.monotonic() - since > _CLEANUP_SECONDS:
                self._workers.kill(spare_trackers=False)
            if time.monotonic() - since > _KILL_SECONDS:
                ranks = name_ranks(worker.rank for worker in remaining)
                raise JobEnded(1, f"SIGKILL has not ended {ranks} in {_KILL_SECONDS:g} s. Check this host's drivers.")
            self._inbox.wait(0.01)
        self.release_workers()
        self._workers.close()

    # Between attempts

    def _follow_verdict(self, verdict: Outcome) -> None:
        """Raises `JobEnded`, or prepares the next attempt."""
        cause, hosts, config = verdict.cause, self._hosts, self._options.config
        history = self._history = self._history.after(verdict, time.time())
        is_heard = hosts.index == 0 or (cause is not None and cause.host == hosts.index)
        self._hosts_are_leaving = verdict.leaving_hosts > 0
        if cause is None and not verdict.leaving_hosts:
            raise self._last_word(0, "")
        if cause is not None and cause.kind is Kind.CANCELLED:
            raise self._last_word(cause.status, f"The job is cancelled, as {cause.summary}.")
        if self._was_leaving or hosts.size - verdict.leaving_hosts < config.min_nodes:
            raise self._last_word(STOPPED_STATUS if cause is None else cause.status, reports.stop(verdict, is_heard))
        if cause is not None and (reason := self._reason_to_give_up(verdict)):
            raise self._last_word(cause.status, reports.failure(verdict, reason, with_details=is_heard))
        if is_heard:
            reports.restart(verdict, history)
        if cause is not None and cause.kind is Kind.STALE_IMPORTS:
            self._starter.stop_preloading()
        if verdict.lost_host or verdict.new_host or verdict.leaving_hosts:
            self._meet()
            if self._hosts.index == 0:
                reports.new_hosts(self._hosts.size, self.group.workers[0].world_size)
        self._hosts_are_leaving = False

    def _reason_to_give_up(self, verdict: Outcome) -> str | None:
        if verdict.lost_host and self._handler.get_backend() == "static":
            return "A static rendezvous waits no longer for a host. To wait for one, use --rdzv-backend c10d."
        return self._history.reason_to_give_up(self._options.config.max_restarts)

    def _last_word(self, status: int, message: str) -> JobEnded:
        """Any host may have the store, so all stay until the others have read the verdict."""
        hosts = self._hosts

        def leave() -> None:
            # A job that has stopped on request may be run again under the same --rdzv-id.
            if hosts.index == 0 and not self._hosts_are_leaving:
                self._handler.shutdown()
            hosts.store.add("booster/left", 1)
            while hosts.store.add("booster/left", 0) < hosts.size:
                time.sleep(0.02)

        farewell, since = self._in_thread(leave), time.monotonic()
        while not farewell.done() and time.monotonic() - since < _FAREWELL_SECONDS:
            self._inbox.wait(self._interval)
        return JobEnded(status, message)

    # Waiting

    def _in_thread(self, call: Callable[[], None]) -> Future[None]:
        """For calls to the store, during which no signal could be handled."""
        future: Future[None] = Future()

        def run() -> None:
            try:
                call()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            self._inbox.wake()

        threading.Thread(target=run, name="booster-store", daemon=True).start()
        return future

    def _wait_with(self, peers: Peers, *files: Any) -> None:
        self._wait(*files)
        now = self._clock.now()
        if peers.rounds != self._store_rounds:
            self._store_rounds, self._store_heard_at = peers.rounds, now
        if peers.verdict is None and (peers.error is not None or now - self._store_heard_at > _STORE_SECONDS):
            raise self._without_store(peers.error or TimeoutError(f"no answer for {_STORE_SECONDS:g} s"))

    def _wait(self, *files: Any) -> None:
        self._inbox.wait(self._interval, *files)
        while (number := self._inbox.next_signal()) is not None:
            self._handle_signal(number)

    def _handle_signal(self, number: int) -> None:
        workers, now, name = self._workers, self._clock.now(), processes.signal_name(number)
        if number == signal.SIGTSTP:  # The terminal does not reach the workers, which have sessions of their own.
            workers.send(signal.SIGSTOP, with_children=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            workers.send(signal.SIGCONT, with_children=True)
        elif number not in signals.CANCELS:
            if self._stop_signal is None and workers.running() and self._hosts.index == 0:
                logger.info("Got %s. Waiting for the workers to save and end.", name)
            self._stop_signal, self._deadline = number, min(self._deadline, now + self._options.stop_timeout)
            self._unsent_stop = number
            self._pass_on_stop()
        elif self._cancel_signal is None:
            self._cancel_signal, self._deadline = number, now + self._options.cancel_timeout
            workers.send(number, with_children=True)
        else:
            self._deadline = -math.inf

    def _end_if_signalled(self) -> None:
        if self._cancel_signal is not None:
            cause = self._cancellation()
            raise JobEnded(cause.status, f"The job is cancelled, as {cause.summary}.")
        if self._stop_signal is not None:
            raise JobEnded(STOPPED_STATUS, "Stopped on request, while no workers were running.")
