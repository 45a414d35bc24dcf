"""The launcher's uses of torch's private names. `tests/launcher/test_internals.py` pins them."""

import os
import time
from abc import abstractmethod
from datetime import timedelta
from typing import Any
from unittest.mock import patch

from torch.distributed import Store
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec, local_elastic_agent
from torch.distributed.elastic.multiprocessing import LogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousHandler, dynamic_rendezvous
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from torch.numa import binding

_RENDEZVOUS_SECONDS_PER_HOST = 0.005


class ElasticAgent(local_elastic_agent.LocalElasticAgent):
    """torch's agent, in steps that a subclass puts together. It assigns ranks, and sets the workers' variables."""

    def __init__(self, spec: WorkerSpec, logs_specs: LogsSpecs, log_line_prefix_template: str | None) -> None:
        super().__init__(spec, logs_specs, log_line_prefix_template=log_line_prefix_template)
        self.group: WorkerGroup = self.get_worker_group()

    @abstractmethod
    def supervise(self) -> RunResult:
        """The body of `run`."""

    @abstractmethod
    def introduce(self, store: Store, index: int) -> None:
        """Called during a rendezvous. When that ends on any host, this has returned on all."""

    @abstractmethod
    def start_processes(self, **arguments: Any) -> Any:
        """Takes the place of torch's function of this name. The result needs `pids` and `close`."""

    def rendezvous(self) -> None:
        # Otherwise hosts keep the address of the first rendezvous's rank 0, also when that host is lost.
        with patch.dict(os.environ, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"):
            self._rendezvous(self.group)

    def start_workers(self, restarts: int, port: int) -> None:
        self.group.master_port = port  # type: ignore[assignment]
        self._remaining_restarts = self.group.spec.max_restarts - restarts
        with patch.object(local_elastic_agent, "start_processes", self.start_processes):
            pids = self._start_workers(self.group)
        for local_rank, pid in pids.items():
            self.group.workers[local_rank].id = pid

    def release_workers(self) -> None:
        """Stop torch's timer and health check servers, and close what `start_processes` returned."""
        self._shutdown()
        self._pcontext = None

    def _invoke_run(self, role: str = "default") -> RunResult:
        return self.supervise()

    def _assign_worker_ranks(self, store: Store, group_rank: int, group_world_size: int, spec: WorkerSpec) -> Any:
        self.introduce(store, group_rank)
        with patch.dict(os.environ, TORCH_ELASTIC_WORKER_IDENTICAL="0"):  # That shortcut waits for no other host.
            return super()._assign_worker_ranks(store, group_rank, group_world_size, spec)


def hasten(handler: RendezvousHandler) -> None:
    """torch's rendezvous sleeps for a second between looks at the store, and inspects the stack for each log line."""
    if not isinstance(handler, DynamicRendezvousHandler):
        return
    module: Any = dynamic_rendezvous
    holder: Any = handler._state_holder
    pause = min(1.0, max(0.02, _RENDEZVOUS_SECONDS_PER_HOST * handler.settings.max_nodes))
    module._delay = lambda seconds: time.sleep(pause)
    module.get_method_name = lambda depth=2: "rendezvous"
    holder._cache_duration = 0
    _forgive_suspension(holder, handler.settings.keep_alive_interval.total_seconds())


def _forgive_suspension(holder: Any, keep_alive_seconds: float) -> None:
    """When a suspended job continues, its first launcher to wake would strike all hosts off as dead."""
    remove_dead_hosts, called_at, patient_until = holder._sanitize, time.monotonic(), 0.0

    def sanitize() -> None:
        nonlocal called_at, patient_until
        before, called_at = called_at, time.monotonic()
        if called_at - before > 1.5 * keep_alive_seconds:
            patient_until = called_at + 2 * keep_alive_seconds
        if called_at > patient_until:
            remove_dead_hosts()

    holder._sanitize = sanitize


def current_round(handler: RendezvousHandler) -> int | None:
    return handler._state_holder.state.round if isinstance(handler, DynamicRendezvousHandler) else None


def end_round(handler: RendezvousHandler, number: int, last_call: float | None) -> None:
    """Open the next round at once. torch would wait until a lost host's keep-alive has expired."""
    if not isinstance(handler, DynamicRendezvousHandler):
        return
    if last_call is not None:
        handler.settings.timeout._last_call = timedelta(seconds=last_call)
    handler._stop_heartbeats()
    holder = handler._state_holder
    holder.sync()
    while (state := holder.state).round == number and state.complete:
        for host in state.participants:
            state.last_heartbeats.pop(host, None)
        state.participants, state.complete, state.round = {}, False, state.round + 1
        holder.mark_dirty()
        holder.sync()


def numa_cpus(options: binding.NumaOptions | None, local_rank: int) -> list[int] | None:
    """The processors near a rank's device, which torchrun would pass to numactl."""
    if options is None:
        return None
    return sorted(binding._get_validated_logical_cpus_to_bind_to(gpu_index=local_rank, numa_options=options))
