"""The launcher's process, from its arguments to its exit status."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from torch.distributed.elastic import events
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.multiprocessing.errors import ErrorHandler
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from booster.checkpoint_io.errors import printable
from booster.launcher import arguments, processes, reports, torch_internals
from booster.launcher.agent import Agent, JobEnded
from booster.launcher.janitor import Janitor

logger = logging.getLogger("booster.run")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "booster run: " + "\n".join(map(printable, record.getMessage().split("\n")))


def main(argv: Sequence[str]) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the connection to the store.
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    options = arguments.parse(argv)
    ending = _run(options)
    if str(ending):
        logger.warning("%s", ending)
    if ending.status:
        ErrorHandler().record_exception(ending)  # Schedulers name a file for this in TORCHELASTIC_ERROR_FILE.
    logging.shutdown()
    sys.stdout.flush()
    os._exit(ending.status)  # A thread that is blocked on a lost store would abort an ordinary exit.


def _run(options: arguments.Options) -> JobEnded:
    try:
        spec = _worker_spec(options)
    except ValueError as error:
        return JobEnded(2, str(error))
    except RendezvousError as error:
        return JobEnded(1, reports.rendezvous_failure(error, options.config))
    processes.adopt_orphans()
    folder = Path(tempfile.mkdtemp(prefix="booster-run-"))
    janitor = Janitor(folder)
    try:
        agent = Agent(spec, options, folder, janitor)
        agent.run()
    finally:
        janitor.close()
    event = agent.get_event_failed() if agent.ending.status else agent.get_event_succeeded()
    events.record(event, spec.event_log_handler)
    return agent.ending


def _worker_spec(options: arguments.Options) -> WorkerSpec:
    config = options.config
    parameters = RendezvousParameters(
        config.rdzv_backend,
        config.rdzv_endpoint,
        config.run_id,
        config.min_nodes,
        config.max_nodes,
        config.local_addr,
        **config.rdzv_configs,
    )
    handler = get_rendezvous_handler(parameters)
    torch_internals.hasten(handler)
    is_static = config.rdzv_backend == "static"
    address, port = parse_rendezvous_endpoint(config.rdzv_endpoint, -1) if is_static else (None, None)
    return WorkerSpec(
        role=config.role,
        local_world_size=config.nproc_per_node,
        rdzv_handler=handler,
        entrypoint=options.program,
        args=tuple(options.arguments),
        max_restarts=config.max_restarts,
        monitor_interval=config.monitor_interval,
        master_addr=address,
        master_port=port,
        local_addr=config.local_addr,
        event_log_handler=config.event_log_handler,
        duplicate_stdout_filters=config.duplicate_stdout_filters,
        duplicate_stderr_filters=config.duplicate_stderr_filters,
        virtual_local_rank=config.virtual_local_rank,
    )
