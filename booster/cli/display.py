"""The commands' results, for people."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import DownloadColumn
from rich.progress import Progress as Bar
from rich.table import Column, Table

from booster.checkpoint_io.errors import printable
from booster.checkpoint_io.formats.json_codec import encode
from booster.checkpoint_io.tools.verify import Progress
from booster.planner import report

Result = dict[str, Any]


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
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


def show(command: str, result: Result, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(encode(result, "the result"), indent=1))
    else:
        printers = {
            "inspect": inspect,
            "verify": verify,
            "diff": diff,
            "convert": convert,
            "average": average,
            "plan": plan,
            "plugins": plugins,
        }
        printers[command](Console(markup=False, highlight=False, emoji=False, soft_wrap=True), _as_text(result))


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_text(key): _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_text, value))
    return printable(value) if isinstance(value, str) else value


def _table(console: Console, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    if not console.is_terminal:
        console.width = 1000  # so that a pipe gets each row on one line
    with console.capture() as capture:
        console.print(table)
    console.file.write("".join(line.rstrip() + "\n" for line in capture.get().splitlines()))


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def inspect(console: Console, result: Result) -> None:
    if "checkpoints" in result:
        rows = [
            [row["step"], "damaged", None, None, None, row["damage"]]
            if "damage" in row
            else [
                row["step"],
                str(row["time"])[:19],
                row["plugin"],
                row["world_size"],
                decimal(row["bytes"]),
                ", ".join(filter(None, [_pairs(row["metrics"]), *row.get("remarks", ())])),
            ]
            for row in result["checkpoints"]
        ]
        return _table(console, ["step", "time (UTC)", "plugin", "ranks", "size", "metrics"], rows)
    for key, value in result.items():
        if key != "parts" and value:
            console.print(f"{key}: {_pairs(value) if isinstance(value, dict) else value}"[:2000])
    parts = result["parts"].items()
    console.print()
    _table(
        console,
        ["part", "kind", "tensors", "size", "dtypes"],
        (
            [name, p["kind"], p.get("count"), p.get("bytes") and decimal(p["bytes"]), " ".join(p.get("dtypes", ()))]
            for name, p in parts
        ),
    )
    if tensors := [[part, name, *each.values()] for part, p in parts for name, each in p.get("tensors", {}).items()]:
        console.print()
        _table(console, ["part", "tensor", "dtype", "shape"], tensors)


def verify(console: Console, result: Result) -> None:
    for row in result["checkpoints"]:
        verdict = (
            "intact"
            if row["checksums"]
            else "readable; it has no checksums of Booster's, so a changed value would not show"
        )
        console.print(f"{row['path']}: {'DAMAGED' if row['damage'] else verdict}")
        for line in row["damage"]:
            console.print(f"  {line}")


def diff(console: Console, result: Result) -> None:
    def describe(row: Result) -> str:
        if "only_in" in row:
            return f"only in the {row['only_in']}"
        words = [f"{row['first']} and {row['second']}"] if "first" in row else []
        if row.get("elements"):
            words.append(f"{row['elements']} of {row['of']} elements, by up to {row['max_abs']:.3g}")
        return "; ".join(words)

    if result["same"]:
        return console.print("No differences.")
    _table(
        console,
        ["part", "name", "difference"],
        ([r["part"], r.get("name"), describe(r)] for r in result["differences"]),
    )


def convert(console: Console, result: Result) -> None:
    console.print(f"Wrote {result['target']} ({result['format']}): {', '.join(result['keys'])}.")
    if result["left_out"]:
        console.print(f"Left out, as neither model, optimizer nor scheduler: {', '.join(result['left_out'])}.")


def average(console: Console, result: Result) -> None:
    console.print(f"Wrote {result['target']} ({result['format']}), the average of:")
    _table(console, ["share", "checkpoint"], ([f"{row['share']:.4g}", row["path"]] for row in result["sources"]))


def plan(console: Console, result: Result) -> None:
    for line in report.lines(result):
        console.print(line)


def plugins(console: Console, result: Result) -> None:
    for name, plugin in result["plugins"].items():
        console.print(f"{name}: {'available' if plugin['available'] else plugin['problem']}", style="bold")
        console.print(f"  {_pairs(plugin['options'])}", soft_wrap=False)
