"""The `booster` command."""

import json
import sys
from collections.abc import Sequence

from booster.checkpoint_io.errors import CheckpointError, printable
from booster.cli.arguments import check_average_options, check_output_options, parse_arguments, parse_storage_options


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    if argv[:1] == ["run"]:
        return _launch(argv[1:])
    args = parse_arguments(argv)
    try:
        storage_options = parse_storage_options(getattr(args, "storage_options", []))
        if args.command in ("convert", "average"):
            check_output_options(args)
        if args.command == "average":
            check_average_options(args)
        from booster.cli import commands, display  # These import torch, so they wait until the arguments are valid.

        with display.progress_bar(args.command) as progress:
            result, status = commands.run(args, storage_options, progress)
    except Exception as error:  # A traceback would exit with 1, which means damage.
        is_ours = isinstance(error, CheckpointError | OSError) or (args.command == "plan" and type(error) is ValueError)
        message = str(error) if is_ours else f"{type(error).__name__}: {error}"
        if args.json:
            print(json.dumps({"error": message}))
        else:
            print("booster:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    display.show(args.command, result, as_json=args.json)
    return status


def _launch(argv: list[str]) -> int:
    """`booster run` has torchrun's flags, so torch parses them."""
    if sys.platform != "linux":
        print("booster run needs Linux. Use torchrun, which takes the same flags.", file=sys.stderr)
        return 2
    try:
        from booster.launcher import command

        command.main(argv)
    except KeyboardInterrupt:
        return 130
