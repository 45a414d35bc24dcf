"""The benchmark of `make test-gpu`, at a toy size."""

import contextlib
import io
import json
import sys

import pytest

from benchmarks import device, harness
from tests.devices.jobs import ranks
from tests.ranks import run

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def printed(*options):
    sys.argv, harness.WIDTH = ["device", *options], 96
    with contextlib.redirect_stdout(io.StringIO()) as output:
        device.main()
    return output.getvalue()


def test_it_prints_the_ratios_of_what_it_measured(tmp_path):
    options = "--gigabytes=0.002", "--rounds=1", "--plugins=zero3", f"--folder={tmp_path}", f"--json={tmp_path}/json"
    text = run(ranks(), printed, *options, gpu=True)[0]
    seconds = json.loads((tmp_path / "json").read_text())["results"]["zero3"]
    ratios = {cells[1].strip(): cells[4].strip() for line in text.splitlines() if (cells := line.split("|"))[4:]}
    for row, (ours, theirs) in device.ROWS.items():
        assert ratios[row] == f"{seconds[theirs][0] / seconds[ours][0]:.2f}"
