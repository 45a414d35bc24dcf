"""Run a launcher, and kill its rank 1 when a line of output starts with the given words. `make demo` uses it.

python examples/kill_a_rank.py "step 13/" booster run --nproc-per-node 2 examples/finetune.py
"""

import subprocess
import sys

import psutil

words, *command = sys.argv[1:]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
    has_killed = False
    for line in launcher.stdout:
        print(line, end="", flush=True)
        if line.startswith(words) and not has_killed:
            (worker,) = (each for each in psutil.Process(launcher.pid).children() if each.name() == "booster:1")
            print("*** Killing rank 1 ***", flush=True)
            worker.kill()
            has_killed = True
sys.exit(launcher.returncode)
