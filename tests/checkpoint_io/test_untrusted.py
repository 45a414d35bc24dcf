"""Indexes, headers and manifests may come from anyone: they load, or they raise a CheckpointError that says why.

The fuzzers repair checksums after each change, as an attacker would, so that they reach the code behind them.
"""

import json
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from booster import Booster, CheckpointDamagedError, CheckpointError, CheckpointManager
from booster.checkpoint_io.formats.checksummed_json import checksum, compact_json, parsing
from booster.checkpoint_io.formats.json_codec import decode
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.safetensors_header import parse_header
from tests.ranks import run
from tests.training import start

INDEX = "optimizer/optimizer.safetensors.index.json"
WORDS = ["..", "/etc/passwd", "F32", "U8", "", "\0", "model", "$tuple", "$tensor", "$numpy", "$stored", "elementwise"]
junk = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, 1, -1, 7, 2**40, 2**70, 0.5, *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=5,
)


def mutate(data, value):
    """Replace or remove one node of a JSON value."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 9)) == 9:
        return data.draw(junk)
    value = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if data.draw(st.integers(0, 14)) == 14:
        del value[key]
    else:
        value[key] = mutate(data, value[key])
    return value


def reseal(path, document):
    document = {key: value for key, value in document.items() if key != "booster_checksum"}
    path.write_text(json.dumps({**document, "booster_checksum": checksum(compact_json(document).encode())}))


def save(folder):
    trained = start("zero3").train(1)
    trained.booster.save_checkpoint(folder, trained.state)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    run(2, save, folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "step-000000001")


@pytest.fixture
def target():
    """One model for all of a fuzzer's examples."""
    return start("single", booster={"mixed_precision": "fp16"})


def loads_or_explains(load):
    """An error that no check anticipated is wrapped in the plain base class, with the original as its cause."""
    try:
        load()
    except CheckpointError as error:
        assert type(error) is not CheckpointError or isinstance(error.__cause__, CheckpointError | None), error


@settings(max_examples=400)
@given(data=st.data(), name=st.sampled_from([INDEX, "modeling/model.safetensors.index.json", "lr_scheduler"]))
def test_fuzzed_indexes(original, folder, target, data, name):
    document = json.loads((original / name).read_text())
    key = data.draw(st.sampled_from(["booster"] * 4 + list(document)))
    reseal(folder / name, {**document, key: mutate(data, document[key])})
    loads_or_explains(lambda: target.load(folder))
    shutil.copy(original / name, folder / name)


@settings(max_examples=200)
@given(data=st.data())
def test_fuzzed_manifests(original, folder, target, data):
    document = json.loads((original / "checkpoint.json").read_text())
    reseal(folder / "checkpoint.json", {"booster": mutate(data, document["booster"])})
    loads_or_explains(lambda: target.booster.load_checkpoint(folder, target.state))


@settings(max_examples=400)
@given(data=st.data())
def test_fuzzed_headers(original, data):
    raw = (original / "modeling/model-00001-of-00002.safetensors").read_bytes()
    length = int.from_bytes(raw[:8], "little")
    table = json.loads(raw[8 : 8 + length])
    if data.draw(st.booleans()):
        del table["__metadata__"]
    else:
        metadata = table["__metadata__"]
        metadata.update(booster_checksum="0" * 16, booster=compact_json(mutate(data, json.loads(metadata["booster"]))))
    head = raw[:8] + compact_json(mutate(data, table)).encode()
    head = head.replace(b"0" * 16, checksum(head).encode(), 1)
    loads_or_explains(lambda: parse_header(head, len(raw) - 8 - length + len(head), "file"))


@settings(max_examples=200)
@given(content=st.binary(max_size=80), opening=st.sampled_from([b"", b"{", b"PK\3\4", b"\x10" + b"\0" * 7 + b"{"]))
def test_arbitrary_bytes(tmp_path, content, opening):
    (tmp_path / "file").write_bytes(opening + content)
    loads_or_explains(lambda: Booster("cpu").load_model(torch.nn.Linear(1, 1), tmp_path / "file"))


@settings(max_examples=400)
@given(st.sampled_from(["tensor", "numpy", "sparse", "dict", "deque", "size", "bytes", "device", "float", "set"]), junk)
def test_fuzzed_values(tag, body):
    def load():
        with parsing("file"):
            decode({f"${tag}": body})

    loads_or_explains(load)


def first(table):
    return next(iter(table.values()))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda body: body["files"].update({"../../x": first(body["files"])}), "leaves the checkpoint's folder"),
        (lambda body: body["files"].update({"/dev/zero": first(body["files"])}), "leaves the checkpoint's folder"),
        (lambda body: first(body["tensors"]).update(shape=[2**40, 2**40]), "absurdly large"),
        (lambda body: first(body["tensors"]).update(shape=[1] * 50), "at most 16"),
        (lambda body: body["tensors"]["gain/exp_avg"].update(shape=[2**40]), "more tensor data than its files hold"),
        (lambda body: first(body["files"]).update(size=2**50), "truncated"),
        (lambda body: body["content"].update(shared=json.loads("[" * 90 + "]" * 90)), "nested over 64"),
    ],
)
def test_limits(folder, change, words):
    document = json.loads((folder / INDEX).read_text())
    change(document["booster"])
    reseal(folder / INDEX, document)
    with pytest.raises(CheckpointDamagedError, match=words):
        start("single").load(folder)


def test_hostile_files_of_other_libraries(tmp_path):
    booster, model, index = Booster("cpu"), torch.nn.Linear(1, 1), tmp_path / "model.safetensors.index.json"
    os.mkfifo(tmp_path / "pipe.safetensors")
    (tmp_path / "huge.safetensors").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    for text, words in [
        ('{"weight_map": {"weight": "../x.safetensors"}}', "leaves"),
        ('{"weight_map": {"weight": "pipe.safetensors"}}', "not a regular file"),
        ('{"weight_map": {"weight": "huge.safetensors"}}', "with a header of"),
        ('{"a":' * 100_000, "nested too deeply"),
    ]:
        index.write_text(text)
        with pytest.raises(CheckpointDamagedError, match=words):
            booster.load_model(model, tmp_path)
    os.truncate(index, 2**31)
    with pytest.raises(CheckpointDamagedError, match="over the limit"):
        booster.load_model(model, tmp_path)


def test_a_hostile_manifest_cannot_have_other_files_deleted(folder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/precious").touch()
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    for name in ("../elsewhere/precious", "link/precious"):
        document = json.loads((folder / "checkpoint.json").read_text())
        document["booster"]["shards"][name] = {"size": 0, "checksum": ""}
        reseal(folder / "checkpoint.json", document)
        Booster("cpu").save_checkpoint(folder, {})
        assert (tmp_path / "elsewhere/precious").exists() and Manifest.read(folder)


def test_a_newer_format_asks_for_an_upgrade_and_is_never_skipped_or_replaced(folder):
    document = json.loads((folder / "checkpoint.json").read_text())
    document["booster"]["format"] = 99
    reseal(folder / "checkpoint.json", document)
    booster = Booster("cpu")
    for action in (
        lambda: booster.load_checkpoint(folder, {}),
        lambda: booster.save_checkpoint(folder, {}),
        CheckpointManager(booster, folder.parent, {}).resume,
    ):
        with pytest.raises(CheckpointError, match=r"format 99.*upgrade") as caught:
            action()
        assert type(caught.value) is CheckpointError
