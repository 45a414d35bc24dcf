"""The command line's arguments. This module does not import torch, so that help and mistakes show at once."""

import argparse
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from pathlib import PurePosixPath
from typing import Any

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.filenames import TORCH_SUFFIXES
from booster.checkpoint_io.storage.parsed_url import ParsedUrl
from booster.checkpoint_io.version import LIBRARY_VERSION
from booster.planner.sizes import parse_memory

_WORDS = {"true": True, "false": False, "null": None, "none": None}


_EXIT_CODES = (
    "Exit status: 0 if all is well, 1 if verify finds damage, diff a difference or plan nothing that fits, 2 on any "
    "other failure."
)


def parse_storage_options(given: list[str]) -> dict[str, Any]:
    """Each is a JSON object, or NAME=VALUE with dots for nested names. No message repeats one, as it may be secret."""
    options: dict[str, Any] = {}
    for text in map(str.strip, given):
        name, equals, value = (each.strip() for each in text.partition("="))
        if text.startswith("{"):
            try:
                options |= json.loads(text)
            except ValueError as error:
                raise CheckpointError(f"--storage-options is not valid JSON ({error}). Use double quotes.") from None
        elif equals and re.fullmatch(r"[\w.-]+", name):
            *outer, last = name.split(".")
            table = reduce(lambda table, key: table.setdefault(key, {}), outer, options)
            is_number = re.fullmatch(r"\d+", value) and re.search("port|timeout|size|max|retries", last)
            table[last] = int(value) if is_number else _WORDS.get(value.lower(), value)
        else:
            raise CheckpointError("--storage-options takes NAME=VALUE, such as anon=true, or a JSON object.")
    return options


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([kmgt])(i?)b?)?", text.strip().lower())
    if match is None or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB or 500MiB")
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2]) if match[2] else 2**20
    return max(1, int(float(match[1]) * unit))


def _weights(text: str) -> list[float]:
    with suppress(ValueError):
        weights = [float(each) for each in text.split(",")]
        if min(weights) > 0 and math.isfinite(sum(weights)):
            return weights
    raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive numbers such as 1,1,2")


def _memory(text: str) -> int:
    try:
        return parse_memory(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]*", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def _add_plan_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="a name on the Hugging Face hub, a config.json, or its folder")
    add("--devices", type=_count, required=True, metavar="N", help="how many the job has in all")
    add("--memory", type=_memory, required=True, metavar="SIZE", help="that of one device, such as 80GB or 24GiB")
    add("--sequence-length", type=_count, metavar="N", help="by default 2048, or the model's most if that is less")
    add("--batch-size", type=_count, metavar="N", help="the samples of one replica; by default 1")
    add("--precision", choices=["bf16", "fp16", "fp32"], default="bf16", help="by default bf16, with fp32 masters")
    add(
        "--optimizer",
        default="adamw",
        metavar="NAME",
        help="adamw (the default), adamw-fused, adam, adam-fused, sgd, sgd-momentum or rmsprop",
    )
    add("--accumulate", action="store_true", help="a step adds up the gradients of several batches")
    add("--devices-per-host", type=_count, metavar="N", help="the most for tensor parallelism; by default up to 8")
    add("--headroom", type=float, default=0.1, metavar="SHARE", help="the memory to leave free; by default 0.1")
    add("--plugin", action="append", dest="plugins", metavar="STRING", help="estimate only this one; may be repeated")
    add("--trust-remote-code", action="store_true", help="run the code that the model's config names")


def _add_output_options(command: argparse.ArgumentParser, *, part_help: str) -> None:
    command.add_argument(
        "--to", choices=["booster", "hf", "torch"], help="by default torch for a .pt, .pth or .bin, and else booster"
    )
    command.add_argument("--shard-size", type=_size, help="the most in one file: 5GB, 500MiB, or a number of MiB")
    command.add_argument("--dtype", help="hf: the type of the floating-point weights, such as bf16")
    command.add_argument("--config", help="hf: config.json or its folder, if it is not beside the weights")
    command.add_argument("--part", help=part_help)
    command.add_argument("--overwrite", action="store_true", help="replace a checkpoint at the target")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "booster",
        description="Work with checkpoints of any format, and plan and run training jobs.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=LIBRARY_VERSION)
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *paths: str) -> argparse.ArgumentParser:
        each = subparsers.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        for path in paths:
            each.add_argument(path, nargs="+" if path == "sources" else None)
        each.add_argument("--json", action="store_true", help="print the result as JSON")
        if paths:
            each.add_argument("--trust-pickle", action="store_true", help="let the files run code when they are read")
            each.add_argument(
                "--storage-options",
                action="append",
                default=[],
                metavar="NAME=VALUE",
                help="fsspec's options for URLs: one or more NAME=VALUE, or a JSON object",
            )
        return each

    subparsers.add_parser("run", help="run a training script as torchrun does, with fast restarts")
    _add_plan_options(command("plan", "estimate a model's memory under each plugin, and recommend one"))
    inspect = command("inspect", "show what a checkpoint holds, or the checkpoints of a run", "path")
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")
    command("verify", "list all damage in a checkpoint, or in those of a run", "path")
    diff = command("diff", "show which tensors differ, and by how much", "first", "second")
    diff.add_argument("--atol", type=float, default=0.0, help="pass over differences up to this, and those of dtype")
    convert = command("convert", "write a checkpoint in another format", "source", "target")
    _add_output_options(convert, part_help="hf: which model, if there are several")
    average = command("average", "write the mean of several checkpoints' weights", "sources")
    average.add_argument("-o", "--output", dest="target", required=True, help="where to write the average")
    average.add_argument("--weights", type=_weights, help="how much each source counts, such as 1,1,2")
    _add_output_options(average, part_help="which model, if there are several")
    command("plugins", "list the plugins, their options, and which are available here")
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    args, rest = (parser := _parser()).parse_known_args(argv)
    if getattr(args, "storage_options", None):  # Several may follow one flag.
        args.storage_options += [each for each in rest if re.match(r"\w[\w.-]*=", each)]
        rest = [each if each.startswith("-") else "..." for each in rest if each not in args.storage_options]
    if rest:  # The message leaves out values, which may be secrets.
        parser.error(f"unrecognized arguments: {' '.join(re.sub('=.*', '=...', each) for each in rest)}")
    return args


def check_output_options(args: argparse.Namespace) -> None:
    """Choose the format if it is not given, and refuse the options that do not apply to it."""
    url = ParsedUrl.parse(args.target, {})
    suffix = PurePosixPath(url[1] if url else args.target).suffix
    args.to = args.to or ("torch" if suffix in TORCH_SUFFIXES else "booster")
    only_hf = ["dtype", "config", "part"] if args.command == "convert" else ["dtype", "config"]
    unused = {"hf": [], "booster": only_hf, "torch": [*only_hf, "shard_size"]}
    if given := next((name for name in unused[args.to] if getattr(args, name) is not None), None):
        raise CheckpointError(
            f"--{given.replace('_', '-')} does not apply to --to {args.to}. Leave it out, or use --to hf."
        )


def check_average_options(args: argparse.Namespace) -> None:
    count = len(args.sources)
    if count < 2:
        raise CheckpointError("An average takes two or more checkpoints. Name each, as in runs/a/step-*.")
    if args.weights is not None and len(args.weights) != count:
        raise CheckpointError(f"--weights has {len(args.weights)} numbers for {count} checkpoints. Give one for each.")
