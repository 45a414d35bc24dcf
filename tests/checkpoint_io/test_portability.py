"""Save under any plugin and world size, load under any other."""

import fcntl
import json
import os
import pickle

import pytest
import torch
from safetensors.torch import load_file

from booster import Booster
from tests.ranks import run
from tests.training import DEEPSPEED, GEMINI, Net, assert_same, make_optimizer, start, values_of

RANKS = {"single": [1], "ddp": [2], "zero1": [1, 3, 4], "zero2": [3], "zero3": [1, 2, 4], GEMINI: [3]}
RANKS |= dict(zip(DEEPSPEED, ([4], [2], [3]), strict=True))
LAYOUTS = [(plugin, ranks) for plugin, sizes in RANKS.items() for ranks in sizes]


def save(plugin, folder, **net):
    trained = start(plugin, **net).train(3)
    trained.save(folder, size_per_shard=0.001)
    return trained.values()


def save_each(plugins):
    return {folder: save(plugin, folder, batchnorm=True) for folder, plugin in plugins.items()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint of each layout, with the values that it must hold. The first worker to ask builds them for all."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "layouts"
    root.mkdir(exist_ok=True)
    with open(root / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "values.pickle").exists():
            values = {}
            for ranks in sorted({ranks for _, ranks in LAYOUTS}):
                plugins = {root / f"{n}-{p.partition(':')[0]}-{r}": p for n, (p, r) in enumerate(LAYOUTS) if r == ranks}
                values |= run(ranks, save_each, plugins)[0]
            (root / "values.pickle").write_bytes(pickle.dumps(values))
    return pickle.loads((root / "values.pickle").read_bytes())


def load_each(plugin, saved):
    for number, (folder, expected) in enumerate(saved.items()):
        loaded = start(plugin, seed=7, batchnorm=True).train(number % 2)  # with and without state to replace
        assert_same(loaded.load(folder).values(), expected, where=folder.name)
        assert loaded.model.head.weight is loaded.model.embed.weight


@pytest.mark.slow_except("^(single-1|zero1-3|zero3-2)$")
@pytest.mark.parametrize(("plugin", "ranks"), LAYOUTS)
def test_every_layout_loads_every_layout(saved, plugin, ranks):
    run(ranks, load_each, plugin, saved)


def resume(plugin, folder):
    return start(plugin, seed=7).load(folder).train(3).values()


@pytest.mark.slow_except("after[046]")
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("zero3", 2), ("ddp", 3)),
        (("zero1", 3), ("zero2", 4)),
        (("ddp", 2), ("zero1", 4)),
        (("zero2", 4), ("single", 1)),
        ((DEEPSPEED[1], 2), (DEEPSPEED[2], 3)),
        ((DEEPSPEED[2], 3), (GEMINI, 2)),
        ((GEMINI, 3), (DEEPSPEED[0], 2)),
    ],
)
def test_training_goes_on_as_in_plain_pytorch(tmp_path, before, after):
    run(before[1], save, before[0], tmp_path)
    for values in run(after[1], resume, after[0], tmp_path):
        assert_same(values, start(None).train(6).values(), 1e-5)


def test_weights_are_ordinary_whole_tensors(saved):
    for folder, expected in saved.items():
        index = json.loads((folder / "modeling/model.safetensors.index.json").read_text())
        tensors = {}
        for name in set(index["weight_map"].values()):
            held = load_file(folder / "modeling" / name)
            assert len(held) == 1 or sum(tensor.nbytes for tensor in held.values()) <= 0.001 * 2**20
            tensors |= held
        assert_same(tensors, {key: value for key, value in expected["weights"].items() if key != "head.weight"})
        assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
        assert all(load_file(file) for file in (folder / "optimizer").glob("*.safetensors"))


FORMS = {
    "safetensors file": ("{}.safetensors", {}),
    "file without suffix": ("{}", {}),
    "torch file": ("{}.pt", {}),
    "torch file by option": ("{}", {"use_safetensors": False}),
    "torch shards": ("{}", {"shard": True, "use_safetensors": False, "size_per_shard": 0.001}),
    "prefix": ("{}", {"shard": True, "prefix": "ema"}),
}


def save_as(plugin, folder, form):
    name, options = FORMS[form]
    trained = start(plugin, batchnorm=True).train(3)
    trained.booster.save_model(trained.model, folder / name.format("m"), **options)
    trained.booster.save_optimizer(trained.optimizer, str(folder / name.format("o")), **options)
    return values_of(trained.model, trained.optimizer)


def load_from(plugin, folder, form):
    loaded = start(plugin, seed=7, batchnorm=True)
    loaded.booster.load_model(loaded.model, folder / FORMS[form][0].format("m"))
    loaded.booster.load_optimizer(loaded.optimizer, folder / FORMS[form][0].format("o"))
    return values_of(loaded.model, loaded.optimizer)


def for_each_form(function, plugin, folders):
    return {form: function(plugin, folder, form) for form, folder in folders.items()}


@pytest.mark.slow_except("^zero3")
@pytest.mark.parametrize(
    ("before", "after", "forms"),
    [
        ("zero3", "zero1", list(FORMS)),
        ("zero1", "zero3", list(FORMS)),
        (DEEPSPEED[2], GEMINI, ["torch file"]),
        (GEMINI, DEEPSPEED[1], ["safetensors file"]),
    ],
)
def test_every_form(tmp_path, before, after, forms):
    folders = {form: tmp_path / form for form in forms}
    expected = run(3, for_each_form, save_as, before, folders)[0]
    assert all(len(list(folder.iterdir())) == 2 for folder in folders.values())
    for values in run(2, for_each_form, load_from, after, folders):
        assert_same(values, expected)


def test_torch_files_open_in_plain_pytorch(tmp_path):
    expected = run(2, save_as, "zero3", tmp_path, "torch file")[0]
    model = Net(batchnorm=True)
    optimizer = make_optimizer("adamw", model)
    model.load_state_dict(torch.load(tmp_path / "m.pt"))
    optimizer.load_state_dict(torch.load(tmp_path / "o.pt"))
    for group in optimizer.param_groups:
        del group["param_names"]
    assert_same(values_of(model, optimizer), expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_files_from_plain_pytorch_load(tmp_path, zipped):
    trained = start(None, batchnorm=True).train(3)
    for name, part in (("m.pt", trained.model), ("o.pt", trained.optimizer)):
        torch.save(part.state_dict(), tmp_path / name, _use_new_zipfile_serialization=zipped)
    for values in run(2, load_from, "zero3", tmp_path, "torch file"):
        assert_same(values, values_of(trained.model, trained.optimizer))


class Large(torch.nn.Module):
    """Tensors that span several chunks, in mixed types and memory orders."""

    def __init__(self):
        super().__init__()
        self.wide = torch.nn.Parameter(torch.randn(5, 700_001))
        self.tall = torch.nn.Parameter(torch.randn(1_000_003, 3))
        self.empty = torch.nn.Parameter(torch.zeros(0, 4))
        self.conv = torch.nn.Conv2d(65, 67, 17).to(memory_format=torch.channels_last)
        self.register_buffer("flags", torch.rand(1_000_001) > 0.5)
        self.register_buffer("counts", torch.randint(1 << 60, (600_001,)))
        self.register_buffer("halves", torch.randn(3, 7).bfloat16().t())


def large_round_trip(plugin, folder, seed, shard=None):
    torch.manual_seed(seed)
    booster = Booster("cpu", plugin=plugin)
    model = booster.boost(Large())[0]
    if shard is None:
        booster.load_model(model, folder)
    else:
        booster.save_model(model, folder, shard=shard)
    return values_of(model)


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("shard", [True, False])
def test_tensors_larger_than_a_chunk(tmp_path, shard):
    expected = run(3, large_round_trip, "zero3", tmp_path, 0, shard)[0]
    for plugin, ranks in (("zero3", 2), ("ddp", 1), (DEEPSPEED[2], 2)):
        assert_same(run(ranks, large_round_trip, plugin, tmp_path, 1)[-1], expected)


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


def optimizer_traffic(plugin, folder, saving):
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    booster = Booster("cpu", plugin=plugin)
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    booster.backward(model(torch.ones(512)).sum(), optimizer)
    optimizer.step()
    if saving:
        return booster.save_optimizer(optimizer, folder, shard=True)
    before = bytes_read()
    booster.load_optimizer(optimizer, folder)
    return bytes_read() - before


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("saver", ["ddp", "zero3"])
def test_ranks_write_and_read_only_their_share(tmp_path, saver):
    run(2, optimizer_traffic, saver, tmp_path, True)
    sizes = [file.stat().st_size for file in tmp_path.glob("*.safetensors")]
    assert len(sizes) == 2 and max(sizes) < 1.05 * min(sizes)
    for loader in ("zero1", "zero3", "deepspeed"):
        for count in run(4, optimizer_traffic, loader, tmp_path, False):
            assert 0.24 < count / sum(sizes) < 0.29
