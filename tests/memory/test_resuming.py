import shutil

import pytest

from tests.memory.jobs import Outcome, held
from tests.training import EVERY_ENGINE, assert_same

NOISY = {"dropout": 0.2, "batchnorm": True}


@pytest.mark.slow_except("True-zero3|overlap-gemini|False-ddp")
@pytest.mark.parametrize("plugin", EVERY_ENGINE)
@pytest.mark.parametrize("use_async", [True, "overlap"])
def test_a_failed_job_goes_on_bit_for_bit(tmp_path, plugin, use_async):
    options = {"net": NOISY, "use_async": use_async, "every_steps": 3}
    (tmp_path / "plain").mkdir()
    expected = Outcome(2, tmp_path / "plain", plugin, 7, net=NOISY, memory_every=None, dies=False).values
    failed = Outcome(2, tmp_path, plugin, 5, **options)
    resumed = Outcome(2, tmp_path, plugin, 7, seed=1, dies=False, **options)
    assert (resumed.resumed, failed.warnings, resumed.warnings) == (5, [], [])
    assert_same(resumed.values, expected)
    assert not held(tmp_path)
