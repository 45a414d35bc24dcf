"""The README's example runs as written."""

import os
import re
from pathlib import Path

from tests.ranks import run


def example(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parent.parent / "README.md").read_text(), re.S)
    os.chdir(folder)
    exec(code, names := {})
    return names["step"], names["run"].steps()


def test_the_example_runs_and_resumes_on_another_world_size(tmp_path):
    assert run(2, example, tmp_path) == [(125, [100])] * 2
    assert run(1, example, tmp_path) == [(150, [100])]
