"""The `booster` command."""

import json
import sys
from collections.abc import Sequence

from booster.checkpoint_io.errors import CheckpointError, printable
from booster.cli.arguments import check_average_options, check_output_options, parse_arguments, parse_storage_options


def main(argv: Sequence[str] | None = None) -> int:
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
        message = str(error) if isinstance(error, CheckpointError | OSError) else f"{type(error).__name__}: {error}"
        if args.json:
            print(json.dumps({"error": message}))
        else:
            print("booster:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    display.show(args.command, result, as_json=args.json)
    return status
