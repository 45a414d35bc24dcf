"""The short version of `make faults`: real launchers, killed and stopped ranks, and a lost host."""

import pytest

from benchmarks.faults.__main__ import steps_lost
from benchmarks.faults.cluster import Event
from tests.test_demo import finish, launch


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["zero3", "hybrid:tp_size=2"])
def test_random_faults_end_bit_for_bit(tmp_path, plugin):
    output = finish(launch("-m", "benchmarks.faults", "--faults=4", f"--plugin={plugin}", f"--folder={tmp_path}"))
    assert "Bitwise equal" in output and all(kind in output for kind in ("kill", "stop", "lost host"))


def test_lost_steps_count_from_the_furthest_rank_and_once_for_each_restart():
    log = [
        ("resumed", 0, 0),
        ("trained", 4, 0),
        ("trained", 5, 1),
        ("resumed", 3, 1),
        ("resumed", 3, 0),
        ("resumed", 3, 0),
    ]
    assert steps_lost([Event(*each, pid=1) for each in log]) == {2: 1, 0: 1}
