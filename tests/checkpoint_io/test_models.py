"""Saving and loading models: arguments, keys and unusual contents."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from booster import Booster, CheckpointError, CheckpointMismatchError, CheckpointMissingError
from booster.checkpoint_io.core.dtypes import DTYPES
from tests.ranks import run
from tests.training import Net, assert_same, start, values_of


@pytest.fixture
def booster():
    return Booster("cpu")


def named(layers):
    return nn.Sequential(OrderedDict(layers))


def mismatches(plugin, folder):
    booster = Booster("cpu", plugin=plugin)
    saved = named({"same": nn.Linear(3, 3), "wider": nn.Linear(3, 4), "old": nn.Linear(3, 3)})
    booster.save_model(booster.boost(saved)[0], folder, shard=True)
    model = booster.boost(named({"same": nn.Linear(3, 3), "wider": nn.Linear(3, 5), "new": nn.Linear(3, 3)}))[0]
    before = values_of(model)
    with pytest.raises(CheckpointMismatchError) as caught:
        booster.load_model(model, folder)
    for words in (
        "'wider.weight' is [4, 3] in the checkpoint and [5, 3]",
        "checkpoint: new.weight",
        "model: old.weight",
    ):
        assert words in str(caught.value)
    with pytest.raises(CheckpointMismatchError, match="wrong shape"):
        booster.load_model(model, folder, strict=False)
    assert_same(values_of(model), before)

    model = booster.boost(named({"same": nn.Linear(3, 3), "new": nn.Linear(3, 3)}))[0]
    keys = booster.load_model(model, folder, strict=False)
    assert keys.missing_keys == ["new.weight", "new.bias"]
    assert sorted(keys.unexpected_keys) == ["old.bias", "old.weight", "wider.bias", "wider.weight"]
    assert_same(values_of(model.same), values_of(saved.same))


@pytest.mark.parametrize("plugin", ["ddp", "zero3"])
def test_mismatches_are_listed_before_anything_changes(tmp_path, plugin):
    run(2, mismatches, plugin, tmp_path)


def test_wrong_paths(booster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = start("single").train(1)
    trained.save(tmp_path / "run")
    model = trained.model
    for path, kind, words in [
        ("run/modelling", CheckpointMissingError, "does not exist.*contains: lr_scheduler, modeling, optimizer"),
        ("run/optimizer", CheckpointMissingError, "holds no model checkpoint"),
        ("run/optimizer/optimizer.safetensors.index.json", CheckpointMismatchError, "saved optimizer"),
        ("run/lr_scheduler", CheckpointMismatchError, "saved lr_scheduler"),
        ("run/modeling/model-00001-of-00001.safetensors", CheckpointMismatchError, "only one shard"),
        (None, CheckpointError, "path must be"),
    ]:
        with pytest.raises(kind, match=words):
            booster.load_model(model, path)
    for path, words in [("run/lr_scheduler/x", "is a file"), ("s4://bucket/x", "knows no s4"), ("", "path must be")]:
        with pytest.raises(CheckpointError, match=words):
            booster.save_model(model, path, shard=True)
    with pytest.raises(CheckpointError, match="must be a Module, not a str"):
        booster.save_model("swapped", "x")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_paths_as_people_type_them(booster, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(2, 2)
    for path in ("~/a b/é", "new/", f"file://{tmp_path}/url", "12:30:00/model"):
        booster.save_model(model, path)
        assert booster.load_model(model, path) == ([], [])
    assert all((tmp_path / name).is_file() for name in ("a b/é", "new/model.safetensors", "url", "12:30:00/model"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size_per_shard": "1GB"}, "size_per_shard"),
        ({"dtype": "int8"}, "floating-point"),
        ({"prefix": "../x"}, "prefix"),
        ({"use_safetensors": True}, "contradicts"),
    ],
)
def test_bad_options(booster, tmp_path, options, words):
    with pytest.raises(CheckpointError, match=words):
        booster.save_model(nn.Linear(2, 2), tmp_path / "m.pt", **options)


@pytest.mark.parametrize("options", [{"size_per_shard": 5}, {"prefix": "x"}, {"gather_dtensor": False}])
def test_options_without_effect_warn(booster, tmp_path, options):
    with pytest.warns(UserWarning, match=f"{next(iter(options))}.* has no effect"):
        booster.save_model(nn.Linear(2, 2), tmp_path / "m", **options)


def test_prefixes_share_a_folder(booster, tmp_path):
    models = {prefix: nn.Linear(2, 2) for prefix in ("a", "a.b", "a-v2")}
    for prefix, model in [*models.items()] * 2:
        booster.save_model(model, tmp_path, shard=True, prefix=prefix)
    loaded = nn.Linear(2, 2)
    for prefix, model in models.items():
        booster.load_model(loaded, tmp_path, prefix=prefix)
        assert_same(values_of(loaded), values_of(model))
    with pytest.raises(CheckpointMissingError, match="prefixes"):
        booster.load_model(loaded, tmp_path)
    assert len(list(tmp_path.iterdir())) == 6


def halved(folder):
    trained = start("zero3", batchnorm=True).train(2)
    trained.booster.save_model(trained.model, folder / "m.safetensors", dtype="bf16")
    loaded = start("zero3", seed=3, batchnorm=True)
    loaded.booster.load_model(loaded.model, folder / "m.safetensors")
    return values_of(trained.model)["weights"], values_of(loaded.model)["weights"]


def test_dtype_converts_only_floats(tmp_path):
    saved, loaded = run(2, halved, tmp_path)[0]
    assert {tensor.dtype for tensor in load_file(tmp_path / "m.safetensors").values()} == {torch.bfloat16, torch.int64}
    assert_same(loaded, {k: v.bfloat16().float() if v.is_floating_point() else v for k, v in saved.items()})


def test_a_value_beyond_the_dtype_is_refused(booster, tmp_path):
    model = nn.Linear(2, 2)
    model.bias.data[0] = -1e6
    with pytest.raises(CheckpointError, match=r"'bias' holds -1e\+06"):
        booster.save_model(model, tmp_path / "m", dtype=torch.float16)


def test_every_dtype(booster, tmp_path):
    saved, loaded = nn.Module(), nn.Module()
    for name, dtype in DTYPES.items():
        saved.register_buffer(name, torch.randint(2, (3, 5 * dtype.itemsize), dtype=torch.uint8).view(dtype))
        loaded.register_buffer(name, torch.empty(3, 5, dtype=dtype))
    booster.save_model(saved, tmp_path / "m")
    booster.load_model(loaded, tmp_path / "m")
    for name, tensor in load_file(tmp_path / "m").items():
        for other in (tensor, loaded.get_buffer(name)):
            assert other.dtype == DTYPES[name]
            assert torch.equal(other.view(torch.uint8), saved.get_buffer(name).view(torch.uint8))


class Unusual(nn.Linear):
    """Extra state, and an entry of `state_dict` that is no live tensor."""

    def __init__(self, note):
        super().__init__(2, 2)
        self.note = note
        self.register_state_dict_post_hook(lambda _, state, *rest: state.update(bias=state["bias"] * 2))
        self.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(bias=state["bias"] / 2))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.parametrize(("name", "shard"), [("m", True), ("m", False), ("m.pt", False)])
def test_extra_state_and_hooks(booster, tmp_path, name, shard):
    saved, loaded = Unusual({"seen": (1, torch.ones(2))}), Unusual(None)
    booster.save_model(saved, tmp_path / name, shard=shard)
    booster.load_model(loaded, tmp_path / name)
    assert_same((loaded.note, loaded.bias), (saved.note, saved.bias))


@pytest.mark.parametrize("shard", [True, False])
def test_a_model_without_tensors(booster, tmp_path, shard):
    booster.save_model(nn.ReLU(), tmp_path / "m", shard=shard)
    assert booster.load_model(nn.ReLU(), tmp_path / "m") == ([], [])


def test_ties_that_differ_between_model_and_checkpoint(booster, tmp_path):
    tied, untied = Net(), Net()
    untied.head.weight = nn.Parameter(torch.randn(33, 10))
    booster.save_model(untied, tmp_path / "untied")
    with pytest.raises(CheckpointMismatchError, match="tied in the model but differ"):
        booster.load_model(tied, tmp_path / "untied")
    booster.save_model(tied, tmp_path / "tied")
    booster.load_model(untied, tmp_path / "tied")
    assert_same(values_of(untied), values_of(tied))
    booster.save_model(untied, tmp_path / "untied")
    booster.load_model(Net(), tmp_path / "untied")


def test_compiled_models_keep_their_names(booster, tmp_path):
    model = Net()
    expected = values_of(model)
    model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    booster.save_model(torch.compile(booster.boost(model)[0], backend="eager"), tmp_path / "m")
    plain = Net()
    booster.load_model(plain, tmp_path / "m")
    assert_same(values_of(plain), expected)
    assert_same(values_of(copy.deepcopy(booster.boost(plain)[0])), expected)


def test_files_of_the_safetensors_library_also_misaligned(booster, tmp_path):
    saved = nn.Linear(1100, 1000).double()
    save_file(saved.state_dict(), tmp_path / "m")
    header = b'{"odd":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},'
    header += b'"weight":{"dtype":"F64","shape":[1000,1100],"data_offsets":[1,8800001]}}'
    data = b"\0" + saved.weight.detach().numpy().tobytes()
    (tmp_path / "odd").write_bytes(len(header).to_bytes(8, "little") + header + data)
    for name in ("m", "odd"):
        for dtype in (torch.float32, torch.float64):
            loaded = nn.Linear(1100, 1000, dtype=dtype)
            booster.load_model(loaded, tmp_path / name, strict=False)
            assert torch.equal(loaded.weight, saved.weight.to(dtype))


def test_pickled_objects_are_not_run(booster, tmp_path):
    torch.save({"weight": pickle.PickleError()}, tmp_path / "m.pt")
    with pytest.raises(CheckpointError, match="could run code"):
        booster.load_model(nn.Linear(2, 2), tmp_path / "m.pt")


def grid(folder):
    """DTensors on a 2-D mesh: column shards, which no file holds contiguously, and shards of shards."""
    mesh, booster = init_device_mesh("cpu", (2, 2)), Booster("cpu")
    layouts = [[Shard(0), Shard(1)], [Shard(1), Replicate()], [Shard(0), Shard(0)], [Replicate(), Shard(2)]]
    values = [torch.arange(size * 701 * 601.0).view(size, 701, 601) for size in (5, 1, 3, 2)]
    saved = nn.ParameterList(distribute_tensor(v, mesh, p) for v, p in zip(values, layouts, strict=True))
    booster.save_model(saved, folder, shard=True)
    loaded = nn.ParameterList(distribute_tensor(v * 0, mesh, p) for v, p in zip(values, layouts[::-1], strict=True))
    booster.load_model(loaded, folder)
    assert_same(list(values_of(loaded)["weights"].values()), values)
    dist.barrier()


def test_dtensors_of_any_regular_placement(tmp_path):
    run(4, grid, tmp_path)


def test_load_hooks_run(booster, tmp_path):
    saved, loaded, seen = start("single"), start("single", seed=1), []
    saved.save(tmp_path)
    loaded.model.frozen.register_load_state_dict_post_hook(lambda module, _: seen.append(module.bias.clone()))
    loaded.optimizer.register_load_state_dict_post_hook(seen.append)
    loaded.load(tmp_path)
    assert_same(seen, [saved.model.frozen.bias.detach(), loaded.optimizer.unwrap()])


def test_a_torch_file_holds_every_type_beside_empty_tensors_whatever_the_default_device(tmp_path):
    booster, model = Booster("cpu"), torch.nn.Module()
    for name, dtype in DTYPES.items():
        model.register_buffer(name, torch.ones(3, 1000 * dtype.itemsize, dtype=torch.uint8).view(dtype))
        model.register_buffer(f"empty_{name}", torch.empty(0, 2, dtype=dtype))
    with torch.device("meta"):
        booster.save_model(model, tmp_path / "m.pt")
    loaded = torch.load(tmp_path / "m.pt")
    assert loaded.keys() == model.state_dict().keys()
    for name, tensor in model.state_dict().items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert loaded[name].untyped_storage().tolist() == tensor.untyped_storage().tolist()
