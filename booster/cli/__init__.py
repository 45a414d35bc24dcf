"""The `booster` command."""

import argparse
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from rich.console import Console
from rich.progress import DownloadColumn
from rich.progress import Progress as Bar

from booster.checkpoint_io import CheckpointError
from booster.checkpoint_io.encoding import encode
from booster.checkpoint_io.pickles import trusting
from booster.checkpoint_io.storage.resolving import resolve_all
from booster.checkpoint_io.tools.checking import Progress
from booster.checkpoint_io.version import LIBRARY_VERSION
from booster.cli import commands, display

_PATHS = ("path", "first", "second", "source", "target", "config")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_EXIT_CODES = "Exit status: 0 if all is well, 1 if verify finds damage or diff a difference, 2 on any other failure."


def _storage_options(given: list[str]) -> dict[str, Any]:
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


def _locate(args: argparse.Namespace) -> None:
    """Turn the paths into locations. The options are for whichever of them are URLs."""
    options = _storage_options(getattr(args, "storage_options", []))
    paths = {name: text for name in _PATHS if (text := getattr(args, name, None)) is not None}
    vars(args).update(zip(paths, resolve_all(list(paths.values()), options), strict=True))


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([kmgt])(i?)b?)?", text.strip().lower())
    if match is None or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB or 500MiB")
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2]) if match[2] else 2**20
    return max(1, int(float(match[1]) * unit))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("booster", description="Work with checkpoints of any format.", epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=LIBRARY_VERSION)
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *paths: str) -> argparse.ArgumentParser:
        each = subparsers.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        for path in paths:
            each.add_argument(path)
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

    inspect = command("inspect", "show what a checkpoint holds, or the checkpoints of a run", "path")
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")
    command("verify", "list all damage in a checkpoint, or in those of a run", "path")
    diff = command("diff", "show which tensors differ, and by how much", "first", "second")
    diff.add_argument("--atol", type=float, default=0.0, help="pass over differences up to this, and those of dtype")
    convert = command("convert", "write a checkpoint in another format", "source", "target")
    convert.add_argument(
        "--to", choices=["booster", "hf", "torch"], help="by default torch for a .pt, .pth or .bin, and else booster"
    )
    convert.add_argument("--shard-size", type=_size, help="the most in one file: 5GB, 500MiB, or a number of MiB")
    convert.add_argument("--dtype", help="hf: the type of the floating-point weights, such as bf16")
    convert.add_argument("--config", help="hf: config.json or its folder, if it is not beside the weights")
    convert.add_argument("--part", help="hf: which model, if there are several")
    convert.add_argument("--overwrite", action="store_true", help="replace a checkpoint at the target")
    command("plugins", "list the plugins, their options, and which are available here")
    return parser


@contextmanager
def _progress(label: str) -> Iterator[Progress]:
    console, total = Console(stderr=True), 0
    with Bar(
        *Bar.get_default_columns(), DownloadColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=None, visible=False)

        def advance(done: int, due: int) -> None:
            nonlocal total
            total += due
            bar.update(task, advance=done, total=total, visible=True)

        yield advance


def main(argv: Sequence[str] | None = None) -> int:
    args, rest = (parser := _parser()).parse_known_args(argv)
    if getattr(args, "storage_options", None):  # several may follow one flag
        args.storage_options += [each for each in rest if re.match(r"\w[\w.-]*=", each)]
        rest = [each if each.startswith("-") else "..." for each in rest if each not in args.storage_options]
    if rest:  # without values, which may be secrets
        parser.error(f"unrecognized arguments: {' '.join(re.sub('=.*', '=...', each) for each in rest)}")
    try:
        _locate(args)
        with trusting(getattr(args, "trust_pickle", False)), _progress(args.command) as progress:
            result, status = getattr(commands, args.command)(args, progress)
    except Exception as error:  # any: a traceback would exit with 1, which means damage
        message = str(error) if isinstance(error, CheckpointError | OSError) else f"{type(error).__name__}: {error}"
        if args.json:
            print(json.dumps({"error": message}))
        else:
            print(f"booster: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if args.json:
        print(json.dumps(encode(result, "the result"), indent=1))
    else:
        getattr(display, args.command)(Console(markup=False, highlight=False, soft_wrap=True), result)
    return int(status)
