"""Whatever commits, loads. A value comes back as it was, or the save names it."""

import collections
import json
import pickle
import warnings
from datetime import datetime
from pathlib import PureWindowsPath
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn

from booster import Booster, CheckpointError, CheckpointMismatchError, PerRank, read_tensors
from booster.checkpoint_io.formats import checksummed_json
from booster.cli import main
from tests.checkpoint_io.test_whole_run import Box

DTYPES = [
    torch.bool,
    torch.int8,
    torch.uint16,
    torch.bfloat16,
    torch.float8_e4m3fnuz,
    torch.complex64,
    torch.complex128,
]
VIEWS = [
    lambda t: t,
    lambda t: t.permute(tuple(reversed(range(t.ndim)))),
    lambda t: t.expand(2, *t.shape),
    lambda t: t.conj(),
    lambda t: t.view(*t.shape, *[1] * 16),
    lambda t: t.to_sparse() if t.dtype == torch.int8 else t,
    lambda t: [t, t],
]
tensors = st.builds(
    lambda shape, dtype, view: view(torch.arange(int(np.prod(shape))).view(shape).to(dtype)),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
    st.sampled_from(VIEWS),
)
small_arrays = arrays.arrays(
    arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
)
large_arrays = small_arrays.filter(lambda a: a.size).map(lambda a: np.resize(a, (130, 131)).T)
hashable = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
leaves = st.one_of(
    hashable,
    tensors,
    small_arrays,
    large_arrays,
    st.floats(),
    st.binary().map(bytearray),
    st.binary(min_size=1).map(lambda data: data * 20_000),
    st.integers(1, 9000).map(lambda n: np.ma.masked_less(np.arange(n), 2)),
    st.sampled_from(
        [object(), collections.UserDict(a=1), np.eye(2).view(np.recarray), collections.defaultdict(object)]
    ),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner),
        st.lists(inner, max_size=3).map(collections.deque),
        st.frozensets(hashable, max_size=3),
        st.dictionaries(hashable | st.just("$typed"), inner, max_size=3),
        st.dictionaries(st.text(), inner, max_size=2).map(lambda items: collections.defaultdict(list, items)),
    ),
    max_leaves=6,
)


def described(value):
    """Equal for values of the same types and contents."""
    if isinstance(value, torch.Tensor):
        dense = value.to_dense().resolve_conj().contiguous()
        return (
            value.dtype,
            value.layout,
            value.shape,
            dense.flatten().clone().view(torch.uint8).tolist() if value.numel() else [],
        )
    if isinstance(value, np.ma.MaskedArray):
        return "masked", described(np.asarray(value)), described(np.ma.getmaskarray(value)), value.fill_value
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), described(list(value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return type(value), list(map(described, value))
    return type(value), value if isinstance(value, frozenset) else repr(value)


@settings(max_examples=150)
@given(values, st.booleans(), st.sampled_from([False, True]))
def test_a_value_comes_back_or_is_named(tmp_path, value, per_rank, use_async):
    booster, wrap, loaded = Booster("cpu"), PerRank if per_rank else lambda box: box, Box()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            booster.save_checkpoint(tmp_path, {"box": wrap(Box(value))}, use_async=use_async)
            booster.wait()
        except CheckpointError as error:
            assert "['value']" in str(error)
            return
    booster.load_checkpoint(tmp_path, {"box": wrap(loaded)})
    if not any("['value']" in str(each.message) for each in caught):
        assert described(loaded.value) == described(value)
    assert main(["inspect", str(tmp_path)]) == 0


def test_large_arrays_go_into_shards_and_a_tensor_listed_twice_stays_one(tmp_path):
    tensor, loaded = torch.ones(2), Box()
    Booster("cpu").save_checkpoint(tmp_path, {"box": Box([np.arange(10**6), tensor, tensor.detach()])})
    assert (tmp_path / "box").stat().st_size < 1000 and json.loads((tmp_path / "box").read_text())["booster"][
        "format"
    ] == 3
    Booster("cpu").load_checkpoint(tmp_path, {"box": loaded})
    assert loaded.value[0][-1] == 10**6 - 1 and loaded.value[1] is loaded.value[2]


def test_a_save_refuses_a_document_that_a_load_would(tmp_path, monkeypatch):
    booster, box = Booster("cpu"), Box("old")
    booster.save_checkpoint(tmp_path, {"box": box})
    monkeypatch.setattr(checksummed_json, "MAX_DOCUMENT_BYTES", 10_000)
    for arguments in ({"state": {"box": Box("x" * 10_000)}}, {"state": {}, "metadata": {"a": [0] * 10_000}}):
        with pytest.raises(CheckpointError, match="over the limit of 10000"):
            booster.save_checkpoint(tmp_path, **arguments)
    with pytest.raises(CheckpointError, match="could not be loaded again"):
        booster.save_checkpoint(tmp_path, {"a" * 200: {"b" * 200: {"c" * 220: {"d" * 220: {"e" * 220: Box()}}}}})
    booster.load_checkpoint(tmp_path, {"box": box})
    assert box.value == "old"


@pytest.mark.parametrize("count", [3, 200])
@pytest.mark.parametrize("wrap", [lambda value: value, PerRank])
def test_listed_tensors_come_back_also_into_an_empty_list(tmp_path, count, wrap):
    booster, saved = Booster("cpu"), [torch.full([2], float(number)) for number in range(count)]
    booster.save_checkpoint(tmp_path, {"list": wrap(saved), "dict": {1: saved[1], "a/b": saved[2]}})
    assert len(list(tmp_path.rglob("*"))) < 40
    empty, table, one = [], {}, torch.zeros(2)
    booster.load_checkpoint(tmp_path, {"list": wrap(empty), "dict": table})
    assert described([empty, table]) == described([saved, {1: saved[1], "a/b": saved[2]}])
    booster.load_checkpoint(tmp_path, {"list": wrap({2: one})})
    assert one.tolist() == [2, 2]
    assert read_tensors(tmp_path, part="dict/1")["state['value']"].tolist() == [1, 1]
    with pytest.raises(CheckpointMismatchError, match=r"state\['list'\]\[0\]"):
        booster.load_checkpoint(tmp_path, {"list": wrap([torch.zeros(3)])})


def test_an_integer_that_python_would_not_read_back_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"\['value'\] has more digits"):
        Booster("cpu").save_checkpoint(tmp_path, {"box": Box(10**5000)})


def test_what_cannot_be_restored_is_named(tmp_path):
    class Counting:
        def __init__(self):
            self.calls = 0

        def __call__(self):
            self.calls += 1

    with pytest.warns(UserWarning, match=r"^state\['criterion'\] is callable and has attributes"):
        Booster("cpu").save_checkpoint(tmp_path, {"criterion": Counting(), "function": len, "boxes": [Box()]})
    with pytest.warns(UserWarning, match="holds boxes/0, but their list or dict in state is empty"):
        Booster("cpu").load_checkpoint(tmp_path, {"boxes": []})


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float4_e2m1fn_x2])
def test_the_small_float_types_of_safetensors(tmp_path, dtype):
    data, model = torch.arange(6, dtype=torch.uint8).view(2, 3), nn.Module()
    model.register_buffer("weight", torch.zeros_like(data).view(dtype))
    safetensors.torch.save_file({"weight": data.view(dtype)}, tmp_path / "theirs.safetensors")
    Booster("cpu").load_model(model, tmp_path / "theirs.safetensors")
    Booster("cpu").save_model(model, tmp_path / "ours.safetensors")
    assert safetensors.torch.load_file(tmp_path / "ours.safetensors")["weight"].view(torch.uint8).equal(data)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_fp8_tensors_and_new_arrays_in_a_pickle_need_no_trust(tmp_path, protocol):
    weight, box = torch.arange(4.0).to(torch.float8_e4m3fn), Box()
    torch.save({"model": {"w": weight}, "box": {"value": np.eye(2)}}, tmp_path / "a.pt", pickle_protocol=protocol)
    assert read_tensors(tmp_path / "a.pt")["w"].float().tolist() == [0, 1, 2, 3]
    Booster("cpu").load_checkpoint(tmp_path / "a.pt", {"box": box})
    assert box.value.tolist() == [[1, 0], [0, 1]]


def test_a_pickle_that_expands_without_end_is_refused(tmp_path):
    bomb = [0]
    for _ in range(40):
        bomb = [bomb, bomb]
    torch.save({"model": {"w": torch.ones(1)}, "extra": bomb}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="refer to each other so often"):
        Booster("cpu").load_checkpoint(tmp_path / "a.pt", {})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_file_is_named(tmp_path):
    torch.jit.trace(model := nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="is a TorchScript archive"):
        read_tensors(tmp_path / "a.pt")
    assert read_tensors(tmp_path / "a.pt", trust_pickle=True)["weight"].equal(model.weight)


def test_the_command_line_shows_escape_sequences_as_text(tmp_path, capsys):
    text, model = "\x1b]0;title\x07\x9b2J\r:smile:", nn.Module()
    model.register_buffer(text, torch.ones(1))
    Booster("cpu").save_checkpoint(tmp_path, {"model": model}, metadata={text: text, "list": [text]})
    assert main(["inspect", str(tmp_path), "--tensors"]) == 0 and main(["inspect", str(tmp_path / text)]) == 2
    output = "".join(capsys.readouterr())
    assert output.replace("\n", "").isprintable() and r"\x1b]0;title\x07\x9b2J\r:smile:" in output


@pytest.mark.parametrize(
    "value", [PureWindowsPath("C:/runs"), datetime(2020, 1, 1, fold=1), datetime(2020, 1, 1, tzinfo=ZoneInfo("UTC"))]
)
def test_a_value_that_would_come_back_changed_is_named(tmp_path, value):
    with pytest.warns(UserWarning, match=r"\['when'\].*will come back"):
        Booster("cpu").save_checkpoint(tmp_path, {"box": Box({"when": value})})
