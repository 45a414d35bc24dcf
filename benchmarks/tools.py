"""The extra memory of exporting a sharded model, and of the commands that work on its checkpoint."""

import contextlib
import io
import multiprocessing
import time
from functools import partial
from pathlib import Path

from benchmarks import harness
from booster import cli


def run_command(arguments: list[str]) -> harness.Sample:
    """Call it in a new process. It imports the commands first, so that their modules do not count as extra memory."""
    import booster.cli.commands  # noqa: F401

    Path("/proc/self/clear_refs").write_text("5")
    before, start = harness.status("VmRSS"), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main(arguments):
            raise RuntimeError(f"booster {' '.join(arguments)} failed.")
    return harness.Sample(time.perf_counter() - start, harness.status("VmHWM") - before)


def measure_commands(source: Path, folder: Path) -> dict[str, harness.Sample]:
    commands = {
        "verify": ["verify", source],
        "convert": ["convert", source, folder / "converted"],
        "diff": ["diff", source, folder / "converted"],
        "average": ["average", source, folder / "converted", "-o", folder / "average"],
    }
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return {name: pool.apply(run_command, (list(map(str, each)),)) for name, each in commands.items()}


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=1)
    harness.add_state_options(parser)
    parser.set_defaults(plugins=["zero3"], gigabytes=3.0)
    args = parser.parse_args()
    harness.become_ranks("benchmarks.tools", args.ranks)
    results = {}
    for plugin in args.plugins:
        booster, model, _, nbytes = harness.boosted(plugin, harness.outline(args.gigabytes * 1e9 / 12, "moe"))
        results[plugin] = rounds = []
        for _ in range(args.rounds):
            with harness.scratch(args.folder) as folder:
                export = harness.measure(partial(booster.save_pretrained, model, folder / "export"), trim=True)
                booster.save_checkpoint(folder / "source", {"model": model})
                commands = measure_commands(folder / "source", folder) if harness.is_first() else {}
                rounds.append({"save_pretrained": export, **commands})
        rows = [[name, f"{max(each[name].extra_mib for each in rounds):.0f}"] for name in rounds[0]]
        harness.print_table(f"{plugin}, a Mixtral with {nbytes / 3e9:.2f} GB of weights.", ["", "MiB"], rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
