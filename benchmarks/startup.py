"""The time to start a Python that imports Booster, beside one that only imports torch, alternating in one run."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import harness

BASELINE = "import torch"
COMMANDS = {
    BASELINE: ["-c", BASELINE],
    "from booster import Booster": ["-c", "from booster import Booster"],
    "booster --help": ["-m", "booster", "--help"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="after one to warm up")
    parser.add_argument("--json", type=Path, help="also write every measurement to this file")
    args = parser.parse_args()
    results: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for turn in range(args.rounds + 1):
        for name in harness.rotated(list(COMMANDS), turn):
            started = time.perf_counter()
            subprocess.run([sys.executable, *COMMANDS[name]], check=True, stdout=subprocess.DEVNULL)
            if turn > 0:
                results[name].append(time.perf_counter() - started)
    rows = [
        [name, f"{median(seconds):.2f} s", f"{harness.ratio(seconds, results[BASELINE]):.2f}"]
        for name, seconds in results.items()
    ]
    harness.print_table("Medians.", ["", "time", f"over {BASELINE}"], rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
