"""torchrun's flags, read by torch's own parser, with a few other defaults and one more flag."""

import argparse
import logging
import math
import os
import shutil
import signal
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from torch.distributed.argparse_util import env
from torch.distributed.launcher.api import LaunchConfig
from torch.distributed.run import config_from_args, get_args_parser, parse_min_max_nnodes

from booster.launcher.torch_internals import numa_cpus

logger = logging.getLogger("booster.run")

_DEFAULTS = {"max_restarts": 100, "start_method": "forkserver", "master_port": None}
"""Without a port, a single host takes a free one, also under versions of torch that would take 29500."""
_HANG_SECONDS = 300.0
_CANCEL_SECONDS = 30.0
_LONGEST_INTERVAL = 1.0
_HOST_SECONDS, _STATIC_HOST_SECONDS = 5.0, 60.0
_FIRST_LAST_CALL_SECONDS, _LATER_LAST_CALL_SECONDS = 5, 1.0
_UNUSABLE_SIGNALS = ("SIGKILL", "SIGSTOP", "SIGCHLD", "SIGCONT", "SIGTSTP")


@dataclass(frozen=True)
class Options:
    config: LaunchConfig
    program: str
    arguments: list[str]
    """With `program`, the command that torchrun would run."""
    runs_own_python: bool
    preloads: bool
    environment: dict[str, str]
    cpus: list[list[int] | None]
    signals: list[int]
    hang_timeout: float
    host_timeout: float
    last_call: float | None
    """How long a later rendezvous waits for more hosts than the fewest, unless --rdzv-conf says."""
    stop_timeout: float
    cancel_timeout: float


def _parser() -> argparse.ArgumentParser:
    parser = get_args_parser()
    parser.prog, parser.usage = "booster run", "%(prog)s [options] SCRIPT [its arguments]"
    parser.description = (
        "Run a training script as torchrun does, and restart it quickly when a rank fails or hangs. By default, "
        f"--max-restarts is {_DEFAULTS['max_restarts']} and --start-method is {_DEFAULTS['start_method']}. SIGTERM and "
        "SIGUSR1 are passed on, and the launcher waits for the save, without a limit unless --shutdown-timeout is "
        "given. It then exits with 75."
    )
    parser.set_defaults(**{name: os.environ.get(f"PET_{name.upper()}", value) for name, value in _DEFAULTS.items()})
    parser.add_argument(
        "--hang-timeout",
        "--hang_timeout",
        action=env,
        type=float,
        default=_HANG_SECONDS,
        help=f"Restart when no rank has made progress for this many seconds (default {_HANG_SECONDS:g}; 0 for never).",
    )
    return parser


def _split_at_script(argv: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """argparse looks past the script too, and refuses an argument such as --h that two of its own flags begin with."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    trial = _parser()
    trial.error = refuse  # type: ignore[method-assign]
    for count in range(1, len(argv)):
        with suppress(ValueError):
            trial.parse_args(argv[:count])
            return argv[:count], argv[count:]
    return argv, []


def parse(argv: Sequence[str]) -> Options:
    """On bad input, it says what is wrong and exits with 2."""
    parser = _parser()
    own, passed_on = _split_at_script(argv)
    args = parser.parse_args(own)
    args.training_script_args += passed_on
    try:
        return _options(args)
    except (ValueError, RuntimeError, AssertionError, OSError) as error:  # torch raises each of these for a flag.
        parser.error(str(error))


def _options(args: argparse.Namespace) -> Options:
    _check_numbers(args)
    _choose_rendezvous(args)
    if args.run_path:
        if args.module or args.no_python:
            logger.warning("-m and --no-python have no effect with --run-path.")
        args.run_path = args.module = args.no_python = False  # A worker runs the script in its own interpreter anyway.
    config, program, arguments = config_from_args(args)
    is_own_python = not args.no_python and program == sys.executable
    _check_program(args, str(program))
    may_restart = config.max_restarts > 0 or config.min_nodes < config.max_nodes
    preloads = args.start_method != "spawn" and may_restart
    if preloads and not is_own_python:
        reason = "--no-python" if args.no_python else "PYTHON_EXEC"
        logger.warning("With %s, nothing is preloaded, so a restart takes as long as a start.", reason)
    try:
        cpus = [numa_cpus(config.numa_options, local_rank) for local_rank in range(config.nproc_per_node)]
    except Exception as error:
        raise ValueError(f"--numa-binding found no processors near each rank's GPU ({error}). Leave it out.") from None
    has_last_call = "last_call_timeout" in config.rdzv_configs
    if config.rdzv_backend == "c10d":
        config.rdzv_configs.setdefault("last_call_timeout", _FIRST_LAST_CALL_SECONDS)
    shutdown_timeout = getattr(args, "shutdown_timeout", None)  # Older versions of torch have no such flag.
    if shutdown_timeout is None and "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ:
        shutdown_timeout = float(os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])
    return Options(
        config,
        str(program),
        arguments,
        runs_own_python=is_own_python,
        preloads=preloads and is_own_python,
        environment=dict(os.environ),
        cpus=cpus,
        signals=_signals(args.signals_to_handle),
        hang_timeout=args.hang_timeout,
        host_timeout=_host_timeout(config),
        last_call=None if has_last_call else _LATER_LAST_CALL_SECONDS,
        stop_timeout=math.inf if shutdown_timeout is None else shutdown_timeout,
        cancel_timeout=_CANCEL_SECONDS if shutdown_timeout is None else shutdown_timeout,
    )


def _check_numbers(args: argparse.Namespace) -> None:
    if not args.hang_timeout >= 0:
        raise ValueError(f"--hang-timeout is {args.hang_timeout:g}. Give a number of seconds, or 0 to turn it off.")
    if not args.monitor_interval > 0:
        raise ValueError(f"--monitor-interval is {args.monitor_interval:g}. Give a positive number of seconds.")
    if args.monitor_interval > _LONGEST_INTERVAL:
        logger.warning("--monitor-interval is lowered to %g s, as hosts watch each other.", _LONGEST_INTERVAL)
        args.monitor_interval = _LONGEST_INTERVAL
    if args.nproc_per_node.lstrip("+-").isdigit() and int(args.nproc_per_node) < 1:
        raise ValueError(f"--nproc-per-node is {args.nproc_per_node}. Give 1 or more, or auto, cpu or gpu.")


def _choose_rendezvous(args: argparse.Namespace) -> None:
    try:
        fewest, most = parse_min_max_nnodes(args.nnodes)
    except (ValueError, RuntimeError):
        raise ValueError(f"--nnodes is {args.nnodes!r}. Give a number, or a range such as 2:4.") from None
    if not 1 <= fewest <= most:
        raise ValueError(f"--nnodes is {args.nnodes}. Give 1 or more, and in a range, the lower number first.")
    is_static = args.rdzv_backend == "static"
    if not args.standalone and args.rdzv_backend not in ("static", "c10d"):
        raise ValueError(
            f"--rdzv-backend is {args.rdzv_backend}, but the launchers need one of torch's stores. Use c10d."
        )
    if args.standalone and fewest > 1:
        raise ValueError(f"No other host can join --standalone, and --nnodes is {args.nnodes}. Use --rdzv-endpoint.")
    if args.standalone or (is_static and most == 1 and not args.rdzv_endpoint and args.master_port is None):
        args.rdzv_backend, args.rdzv_endpoint, args.rdzv_id = "c10d", "localhost:0", str(uuid.uuid4())
        args.nnodes = "1"
    elif is_static and fewest < most:
        raise ValueError(
            f"--nnodes {args.nnodes} needs a rendezvous that hosts can join and leave. Add --rdzv-backend c10d and "
            "--rdzv-endpoint HOST:PORT."
        )
    elif is_static and not 0 <= args.node_rank < most:
        raise ValueError(f"--node-rank is {args.node_rank}, but --nnodes {most} has only 0 to {most - 1}.")
    if args.master_port is None:
        args.master_port = 29500


def _check_program(args: argparse.Namespace, program: str) -> None:
    if shutil.which(program) is None:
        raise ValueError(f"{program} is not a program that can be run. Check its path and permissions.")
    if not args.no_python and not args.module and not os.path.exists(args.training_script):
        raise ValueError(f"There is no script {args.training_script}. To run a module, add -m.")


def _signals(names: str) -> list[int]:
    numbers = []
    for name in filter(None, map(str.strip, names.split(","))):
        if name not in signal.Signals.__members__ or name in _UNUSABLE_SIGNALS:
            raise ValueError(f"--signals-to-handle has {name}, which cannot be passed on. Name one such as SIGUSR2.")
        numbers.append(int(signal.Signals[name]))
    return numbers


def _host_timeout(config: LaunchConfig) -> float:
    settings = config.rdzv_configs
    if "keep_alive_interval" in settings or "keep_alive_max_attempt" in settings:
        return max(2.0, int(settings.get("keep_alive_interval", 5)) * int(settings.get("keep_alive_max_attempt", 3)))
    # A static job cannot go on without a host, so giving one up too soon would cost the most.
    return _STATIC_HOST_SECONDS if config.rdzv_backend == "static" else _HOST_SECONDS
