"""Models built on the meta device."""

import pytest
import torch
from torch import nn

from booster import Booster
from tests.ranks import run
from tests.training import DEEPSPEED, Net, assert_same, start, values_of


def meta_net():
    with torch.device("meta"):
        return Net(batchnorm=True)


def from_meta(plugin, folder):
    trained = start(plugin, "sgd", "sync_batchnorm", model=meta_net)
    trained.booster.load_model(trained.model, folder / "m.pt")
    return values_of(trained.train(3).model)


@pytest.mark.parametrize(
    "plugin", ["ddp", "zero3", *DEEPSPEED[1:], "gemini:offload_disk_frac=1,offload_param_frac=0.5"]
)
def test_a_meta_model_trains_like_one_built_in_memory(tmp_path, plugin):
    reference = start(None, "sgd", batchnorm=True)
    torch.save(reference.model.state_dict(), tmp_path / "m.pt")
    expected = values_of(reference.train(3).model)
    for values in run(2, from_meta, plugin, tmp_path):
        assert_same(values, expected, 1e-5)


def partly_loaded(folder):
    booster = Booster("cpu", plugin="zero3")
    booster.save_model(nn.Sequential(nn.Linear(2, 2)), folder)
    model = booster.boost(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1, bias=False)).to("meta"))[0]
    booster.load_model(model, folder, strict=False)
    with pytest.raises(RuntimeError, match=r"no values yet: 1\.weight\."):  # only rank 0 holds any of it
        model(torch.ones(2))
    nn.init.zeros_(model.unwrap()[1].weight)
    assert model(torch.ones(2)) == 0


def test_weights_that_the_checkpoint_lacks_must_be_initialised(tmp_path):
    run(2, partly_loaded, tmp_path)


def with_table(device):
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("table", torch.arange(3.0, device=device), persistent=False)
    return Booster("cpu", plugin="zero3").boost(model)[0].table


def tables():
    assert with_table("cpu").tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="'table' is on the meta device and not persistent"):
        with_table("meta")


def test_non_persistent_buffers_are_kept_or_refused():
    run(2, tables)


def resident_mib(field):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(field)) / 1024


def large(device):
    return nn.Sequential(*(nn.Linear(2048, 2048, device=device) for _ in range(16)))


def peak_while_filling(folder):
    booster, before = Booster("cpu", plugin="zero3"), resident_mib("VmRSS")
    booster.load_model(booster.boost(large("meta"))[0], folder)
    return resident_mib("VmHWM") - before


def test_no_rank_ever_holds_the_whole_model(tmp_path):
    Booster("cpu").save_model(large("cpu"), tmp_path, shard=True)
    assert max(run(4, peak_while_filling, tmp_path)) < 16 * 16 * 0.6
