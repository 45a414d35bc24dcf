"""The benchmarks at a toy size. Each must measure all that it reports, and print what it measured."""

import contextlib
import importlib
import io
import json
import sys
from statistics import median

import pytest
import torch

from benchmarks import chart, harness, scaling
from benchmarks.recovery import figures
from benchmarks.recovery.events import PHASES, Event
from booster.checkpoint_io.save import index_builder
from tests.ranks import run
from tests.test_demo import finish, launch

pytestmark = pytest.mark.slow
SMALL = ["--gigabytes=0.002", "--rounds=1"]


def call_main(module, options):
    sys.argv, harness.WIDTH = [module, *options], 96
    with contextlib.redirect_stdout(io.StringIO()) as output:
        importlib.import_module(f"benchmarks.{module}").main()
    return output.getvalue()


@pytest.fixture
def benchmark(tmp_path):
    """Runs one, and gives its measurements and its printed text."""

    def measure(module, *options, ranks=2):
        folder = [] if module in ("step", "startup", "activations") else [f"--folder={tmp_path}"]
        text = run(ranks, call_main, module, [*options, *folder, f"--json={tmp_path / 'json'}"])[0]
        return json.loads((tmp_path / "json").read_text())["results"], text

    return measure


def row(text, name):
    (line,) = [line for line in text.splitlines() if line.startswith("|") and line.split("|")[1].strip() == name]
    return [cell.strip() for cell in line.split("|")[2:-1]]


def assert_every_phase_is_measured(samples, text):
    for name, phases in samples.items():
        assert [phase for phase in phases if phases[phase]] == (
            ["save", "cold load"] if name in ("disk", "loop") else ["save", "next load", "warm load", "cold load"]
        )
        assert all(len(each) == 2 and all(seconds > 0 for seconds, _ in each) for each in filter(None, phases.values()))
        assert row(text, name)[0].startswith(f"{phases['save'][1][0]:.2f} s")  # the round after the warm-up


def test_deepspeed_is_compared_with_its_own_checkpoints(benchmark):
    results, text = benchmark("checkpoint", *SMALL, "--plugins", "deepspeed")
    assert {"booster", "disk", "deepspeed"} <= results["deepspeed"].keys()
    assert_every_phase_is_measured(results["deepspeed"], text)


def test_the_comparison_with_all_peers_makes_a_chart(benchmark, tmp_path):
    results, text = benchmark("checkpoint", *SMALL, "--plugins=ddp")
    assert_every_phase_is_measured(results["ddp"], text)
    chart.draw({"disk": results}, tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert all(name in drawn for name in ("Accelerate", "DCP + Hugging Face", "torch-checkpointing", "safetensors"))


def test_activations(benchmark):
    results, text = benchmark("activations", "--length=96")
    assert all(0.4 < share < 0.6 for share in results["hybrid:cp_size=2"].values())
    assert results["hybrid:tp_size=2,loss_parallel"]["plain"] < results["hybrid:tp_size=2"]["plain"] < 1
    assert row(text, "hybrid:cp_size=2")[0] == f"{results['hybrid:cp_size=2']['plain']:.2f}"


def test_frozen(benchmark):
    results, text = benchmark("frozen", *SMALL, "--plugins=zero3")
    first, later = results["zero3"]["bytes"]
    assert 0 < later < first / 2 and row(text, "zero3")[1].endswith(f"{later / first:.1%} of the first")


def test_reshard(benchmark):
    plugins = ["ddp", "hybrid:tp_size=2"]
    results, text = benchmark("reshard", *SMALL, "--plugins", *plugins)
    for cache, table in zip(("warm", "cold"), text.split("saved under")[1:], strict=True):
        for number, reader in enumerate(plugins):
            seconds = [results[cache][reader][writer][0] for writer in plugins]
            assert row(table, reader) == [f"{each:.2f} s ({each / seconds[number]:.2f})" for each in seconds]


@pytest.mark.skipif(torch.__version__ < "2.12", reason="DCP's own stager fails when it is reused")
def test_background(benchmark):
    results, text = benchmark("background", *SMALL, "--plugins=zero3")
    assert results["zero3"].keys() == {"booster", "booster, overlap", "dcp", "dcp, reused stager"}
    for name, (first, later) in results["zero3"].items():
        assert min(later["stall"], later["alone"], later["beside"]) > 0
        assert (row(text, name)[0], row(text, name)[2]) == (f"{later['stall']:.3f} s", f"{first['stall']:.2f} s")


def test_step(benchmark):
    results, text = benchmark("step", "--rounds=2", "--plugins=zero1")
    ours, bare = results["zero1"]["booster"], results["zero1"]["bare"]
    assert len(ours) == len(bare) == 2 and "bare engine" in text
    assert row(text, "zero1")[:2] == [f"{median(each) * 1000:.0f} ms" for each in (ours, bare)]


def test_startup(benchmark):
    results, text = benchmark("startup", "--rounds=1", ranks=1)
    (baseline,) = results["import torch"]
    assert len(results) == 3 and all(
        row(text, name)[1] == f"{each / baseline:.2f}" for name, (each,) in results.items()
    )


def test_offload(benchmark):
    results, _ = benchmark("offload", "--millions=1", "--rounds=1", "--plugins=gemini:offload_disk_frac=1")
    assert results["parameters"] >= 10**6
    assert all(min(results[phase]) > 0 for phase in ("step", "save", "load", "background save", "step beside it"))


def test_memory(benchmark):
    results, text = benchmark("memory", *SMALL, "--plugins=zero3")
    ((ours, blocked),), ((bare, _),) = results["zero3"]["booster"], results["zero3"]["bare"]
    assert min(ours, blocked, bare) > 0 and len(results["zero3"]["first"]) == 2
    assert row(text, "zero3")[1:5] == [f"{ours / bare:.2f}", f"{ours:.3f} s", f"{bare:.3f} s", f"{blocked:.3f} s"]


def test_tools(benchmark):
    results, text = benchmark("tools", *SMALL)
    (samples,) = results["zero3"]
    assert list(samples) == ["save_pretrained", "verify", "convert", "diff", "average"]
    assert all(seconds > 0 and row(text, name) == [f"{mib:.0f}"] for name, (seconds, mib) in samples.items())


def test_recovery(benchmark, tmp_path):
    size = ["--kills=1", "--interval=3", "--megabytes=5", "--batch-size=1", "--plain-steps=2"]
    results, text = benchmark("recovery.__main__", "--contenders", "booster", "dlrover", *size, ranks=1)
    assert list(results) == ["booster"] and "Skipping dlrover: it needs --peers" in text
    (recovery,) = results["booster"]["recoveries"]
    assert recovery["repeated_steps"] in (0, 1) and list(recovery["phases"]) == PHASES
    assert sum(recovery["phases"].values()) <= recovery["to_first_step"] <= recovery["to_failed_step"]
    _, costs, _, shares = text.split("\n\n")
    assert row(costs, "booster")[1].startswith(f"{recovery['to_failed_step']:.2f} s")
    assert row(shares, "booster")[0] == f"{results['booster']['share']:.1%}"
    assert not list(tmp_path.glob("benchmark-*"))


def test_recovery_figures_count_a_step_that_ends_just_after_the_kill():
    def attempt(pid, start, steps):
        """Each phase and each step takes a second, and the checkpoint after a step takes another."""
        events = [Event(phase, start + number, 0, pid) for number, phase in enumerate(PHASES)]
        for number, step in enumerate(steps):
            begin = start + len(PHASES) + 2 * number
            events += [Event("begin", begin, 0, pid, step), Event("end", begin + 1, 0, pid, step)]
        return events

    events = [*attempt(10, 0, [1, 2, 3]), Event("kill", 10.5, 1, 11), *attempt(20, 13, [2, 3, 4])]
    assert figures.has_recovered(events) and not figures.has_recovered(events[:-1])
    recovery = figures.Recovery(8.5, 12.5, 2, {**dict.fromkeys(PHASES, 1), "created": 2.5})
    assert figures.measure(events, plain_step=0.9) == figures.Figures(
        [recovery], new_steps=4, elapsed=18, plain_step=0.9, step=2, checkpoint=1, share=pytest.approx(0.2)
    )


def test_the_soak_ends_bitwise_equal(tmp_path):
    assert "Bitwise equal" in finish(launch("-m", "benchmarks.soak", "--kills=4", f"--folder={tmp_path}"))


def test_scaling_gives_both_planners_the_same_model_and_only_our_index_stays_small(monkeypatch):
    monkeypatch.setattr(index_builder, "MAX_LISTED_PIECES", 0)
    model = scaling.Llama(2, 512, 1024, 128, 1024)
    nbytes = 3 * 4 * sum(torch.Size(shape).numel() for _, shape, _ in model.parameters())  # with two moments
    ours, theirs = ([planner(model, ranks, 2) for ranks in (4, 16)] for planner in (scaling.ours, scaling.theirs))
    assert all(each["planned_bytes"] == nbytes for each in (*ours, *theirs))
    assert theirs[1]["index_bytes"] > 2 * theirs[0]["index_bytes"] and theirs[1]["balance"] < 1.1
    assert ours[1]["index_bytes"] < min(2 * ours[0]["index_bytes"], theirs[1]["index_bytes"])
