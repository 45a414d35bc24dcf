"""A script behaves as under torchrun, in a new interpreter and in a fork of the fork server."""

import json
import re
import sys

import pytest

from tests.launcher.jobs import PRELUDE, write

SURROUNDINGS = """
import atexit, json, os, random, signal, sys, threading, time
was_preloaded = "torch" in sys.modules
import numpy.random, torch

class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index * index

def report():
    import __main__
    facts["at exit"] = [facts.pop("thread", None), repr(getattr(sys, "last_value", None)), __main__.Squares is Squares]
    with open(f"{os.environ['LAUNCHER']}-{attempt}-{rank}.json", "w") as file:
        json.dump([facts, was_preloaded, draws, facts.pop("hook", None)], file)
    while not os.path.exists(f"{os.environ['LAUNCHER']}-{attempt}-{1 - rank}.json"):
        time.sleep(0.01)
    time.sleep(0.1)

def finish_late():
    threading.main_thread().join()
    facts["thread"] = "ran"

if __name__ == "__main__":
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    draws = [random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()]
    varying = "LAUNCHER MASTER_PORT TORCHELASTIC_RUN_ID TORCHELASTIC_ERROR_FILE TORCHELASTIC_SIGNALS_TO_HANDLE".split()
    methods = [None, "spawn"] if (rank, attempt) == (0, 1) and was_preloaded else [None]
    loaders = [torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context=each) for each in methods]
    facts = {
        "names": [__file__, __spec__, __package__, type(__loader__).__name__, type(__builtins__).__name__],
        "argv": [sys.argv, sys.orig_argv[1:]],
        "path": sys.path,
        "environment": {name: value for name, value in os.environ.items() if name not in varying},
        "unbuffered": sys.stdout.write_through,
        "signals": [str(signal.getsignal(each)) for each in range(1, 32)] + list(signal.pthread_sigmask(0, [])),
        "leads a session": os.getsid(0) == os.getpid(),
        "batches": sorted({int(batch) for loader in loaders for batch in loader}),
    }
    atexit.register(report)
    threading.Thread(target=finish_late).start()
    sys.excepthook = lambda kind, error, trace: facts.update(hook=trace.tb_frame.f_code.co_filename)
    raise KeyError("the end")
"""


def test_a_script_sees_what_it_would_under_torchrun(tmp_path, launch):
    write(tmp_path / "code/train.py", SURROUNDINGS)
    arguments = [
        "--standalone",
        "--nproc-per-node=2",
        "--max-restarts=1",
        "code/train.py",
        "--place=${local_rank}",
        "-m",
        "é",
    ]
    ours = launch(*arguments, LAUNCHER="booster")
    theirs = launch(*arguments, LAUNCHER="torchrun", program=["torch.distributed.run"])
    assert ours.status() == theirs.status() == 1
    assert "raised KeyError: 'the end'. No restart is left (--max-restarts 1)" in ours.output
    draws = []
    for attempt in (0, 1):
        for rank in (0, 1):
            own, was_preloaded, drawn, hook = json.loads((tmp_path / f"booster-{attempt}-{rank}.json").read_text())
            expected = json.loads((tmp_path / f"torchrun-{attempt}-{rank}.json").read_text())
            assert own == expected[0] and hook == expected[3] == str(tmp_path / "code/train.py")
            assert own["at exit"] == ["ran", "KeyError('the end')", True] and own["batches"] == [0, 1, 4]
            assert was_preloaded == (attempt == 1)
            draws += drawn
    assert len(set(draws)) == 12


def test_modules_logs_and_variables_for_flags(tmp_path, launch):
    write(tmp_path / "package/__init__.py")
    write(
        tmp_path / "package/train.py",
        PRELUDE,
        """
        print("apple", attempt, rank, __name__, __package__, sys.argv, sys.path[0] == os.getcwd())
        print("pear", os.environ["LOCAL_RANK"], os.environ["CUDA_VISIBLE_DEVICES"], os.environ["ROLE_NAME"])
        print("plum", attempt, rank, file=sys.stderr)
        meet("end")
        sys.exit(3)
        """,
    )
    logs = ["--log-dir=logs", "--tee=1", "--redirects=2", "--local-ranks-filter=1", "--duplicate-stdout-filters=pear"]
    job = launch(
        *logs,
        "--role=trainer",
        "--virtual-local-rank",
        "-m",
        "package.train",
        "x",
        PET_NPROC_PER_NODE="2",
        PET_MAX_RESTARTS="1",
        CUDA_VISIBLE_DEVICES="5,7",
    )
    assert job.status() == 3 and len(job.restarts()) == 1
    for attempt in (0, 1):
        (folder,) = tmp_path.glob(f"logs/*/attempt_{attempt}")
        facts = f"__main__ package {[str(tmp_path / 'package/train.py'), 'x']} True"
        assert (folder / "0/stdout.log").read_text() == f"apple {attempt} 0 {facts}\npear 0 5 trainer\n"
        assert (folder / "1/stderr.log").read_text() == f"plum {attempt} 1\n"
        assert (folder / "filtered_stdout.log").read_text() == "[trainer1]:pear 0 7 trainer\n"
        assert f"[trainer1]:apple {attempt} 1" in job.output
    assert "plum" not in job.output and "trainer0" not in job.output


def test_a_wrapper_script_is_restarted_and_its_python_is_watched(tmp_path, launch):
    write(tmp_path / "train.py", PRELUDE, "heartbeat.note_step(1)\nif attempt == 0:\n    time.sleep(1000)")
    job = launch("--hang-timeout=1", "--no-python", "sh", "-c", f"'{sys.executable}' train.py && echo finished")
    assert job.status() == 0 and job.output.count("finished") == 1
    assert "With --no-python, nothing is preloaded" in job.output
    assert re.search(r'made no progress for 1 s.\nStack of rank 0.*\n  File ".*train.py"', job.output)


LIBRARIES = {
    "plain": "import os\nhome = os.environ.get('PLAIN_HOME')\nos.environ['SET_BY_PLAIN'] = 'yes'",
    "lazy/__init__": "",
    "lazy/part": "def function(): pass",
    "lazy/late": "import os\nvalue = os.environ.get('LATE')",
    "ranked": "import os\nrank = os.environ.get('RANK')",
    "needs_ranked": "import ranked",
    "threaded": "import threading\nthread = threading.Timer(999, print)\nthread.daemon = True\nthread.start()",
    "with_file": "file = open(__file__)",
    "needs_own": "import own",
    "only_probed": "open('only_probed was imported', 'w')",
    "copying": "from lazy.part import function",
    "shadowed": "place = 'installed'",
}

IMPORTING = """
import importlib, importlib.util
names = "plain lazy lazy.part lazy.late ranked needs_ranked threaded with_file needs_own own shadowed".split()
say("preloaded", attempt, rank, *(name for name in names if name in sys.modules))
os.environ["PLAIN_HOME"] = "first" if attempt < 2 else "second"
os.environ["UNREAD"] = str(os.getpid())
sys.path.insert(0, os.path.abspath("vendored"))
import plain, lazy, needs_ranked, threaded, with_file, needs_own, shadowed
importlib.util.find_spec("only_probed")
os.environ["LATE"] = str(rank)
importlib.import_module("lazy.late"), importlib.import_module("lazy.part")
lazy.part.function = lambda: "patched"
import copying
assert copying.function() == "patched"
assert plain.home == os.environ["PLAIN_HOME"] and os.environ["SET_BY_PLAIN"] == "yes"
assert needs_ranked.ranked.rank == lazy.late.value == str(rank) and threaded.thread.is_alive() and with_file.file.read()
assert needs_own.own.pid == os.getpid() and shadowed.place == "vendored"
meet("end")
if attempt < 2 and rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_only_what_would_be_the_same_in_each_worker_is_preloaded(tmp_path, launch):
    for name, code in LIBRARIES.items():
        write(tmp_path / f"site-packages/{name}.py", code)
    write(tmp_path / "own.py", "import os\npid = os.getpid()")
    write(tmp_path / "vendored/shadowed.py", "place = 'vendored'")
    write(tmp_path / "train.py", PRELUDE, IMPORTING)
    job = launch("--nproc-per-node=2", "--max-restarts=2", "train.py")
    assert job.status() == 0
    preloaded = re.findall(r"preloaded (\d) \d ?(.*)", job.output)
    assert set(preloaded) == {("0", ""), ("1", "plain lazy lazy.part"), ("2", "plain lazy lazy.part"), ("3", "")}
    killed, _, stale = job.restarts()
    assert "SIGKILL" in killed and "set PLAIN_HOME to a value other than" in stale
    assert job.output.count("after it replaces lazy.part.function") == 1
    assert not (tmp_path / "only_probed was imported").exists()
    reasons = ["ranked reads RANK", "threaded starts a thread", "with_file opens", "imports own", "late reads LATE"]
    assert [job.output.count(reason) for reason in reasons] == [1] * 5


@pytest.mark.slow
def test_the_spawn_method_preloads_nothing(tmp_path, launch):
    write(tmp_path / "site-packages/plain.py")
    write(tmp_path / "train.py", PRELUDE, "assert 'plain' not in sys.modules\nimport plain\nsys.exit(attempt == 0)")
    job = launch("--start-method=spawn", "--run-path", "--nproc-per-node=cpu", tmp_path / "train.py")
    assert job.status() == 0 and len(job.restarts()) == 1
