import pytest

from tests.launcher.jobs import Launcher


@pytest.fixture
def launch(tmp_path):
    """Starts `booster run` in the test's folder. Keywords are environment variables."""
    started = []

    def start(*arguments, program=("booster", "run"), **environment):
        started.append(Launcher(tmp_path, arguments, environment, program))
        return started[-1]

    yield start
    for launcher in started:
        launcher.kill()
