from dataclasses import dataclass

import pytest

from booster.plugins import (
    LowLevelZeroPlugin,
    TorchDDPPlugin,
    TorchFSDPPlugin,
    get_plugin,
    plugin_names,
    register_plugin,
    registry,
)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))


@pytest.mark.parametrize(
    ("name", "kind", "values"),
    [
        ("DDP", TorchDDPPlugin, {"max_norm": 0}),
        (" Zero-2 ", LowLevelZeroPlugin, {"stage": 2}),
        ("zero_1:Max-Norm = 1e-1, norm_type=inf,", LowLevelZeroPlugin, {"max_norm": 0.1, "norm_type": float("inf")}),
        (
            "ddp:static_graph,broadcast_buffers=False",
            TorchDDPPlugin,
            {"static_graph": True, "broadcast_buffers": False},
        ),
        (
            "fsdp:block_classes=[A, 'B'],initial_scale=2**8",
            TorchFSDPPlugin,
            {"block_classes": ["A", "B"], "initial_scale": 256},
        ),
        (
            'ddp:compile={"backend": "eager", "dynamic": false},static_graph',
            TorchDDPPlugin,
            {"compile": {"backend": "eager", "dynamic": False}, "static_graph": True},
        ),
        ("zero3:precision=BF16,block_classes=[]", TorchFSDPPlugin, {"precision": "BF16", "block_classes": []}),
    ],
)
def test_names_as_people_type_them(name, kind, values):
    plugin = get_plugin(name)
    assert type(plugin) is kind
    assert {key: getattr(plugin, key) for key in values} == values


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dpp", "Unknown plugin 'dpp'. Did you mean 'ddp'.*single, zero1"),
        ("zero3:maxnrom=1", "Did you mean 'max_norm'.*Valid: .*block_classes"),
        ("zero1:stage=2", "Unknown zero1 option 'stage'"),
        ("ddp:max_norm=high", "max_norm must be 0 or more, not 'high'"),
        ("ddp:max_norm", "max_norm must be 0 or more"),
        ("ddp:max_norm=nan", "max_norm must be 0 or more"),
        ("ddp:sync_batchnorm=maybe", "True or False"),
        ("ddp:find_unused_parameters=flase", "True or False"),
        ("ddp:max_norm=1,max-norm=2", "twice"),
        ("ddp:max_norm=", "Cannot read"),
    ],
)
def test_mistakes(name, words):
    with pytest.raises(ValueError, match=words):
        get_plugin(name)


def test_options_of_the_other_stage_warn():
    with pytest.warns(UserWarning, match="static_graph has no effect under ZeRO stage 2"):
        get_plugin("zero2", static_graph=True)


def test_registering():
    @register_plugin("My-Plugin")
    @dataclass(kw_only=True, eq=False)
    class Mine(TorchDDPPlugin):
        flavour: str = "plain"

    assert get_plugin("my_plugin:flavour=mint", max_norm=2).flavour == "mint"
    assert "My-Plugin" in plugin_names()
    with pytest.raises(ValueError, match="exists"):
        register_plugin("DDP", Mine)
    register_plugin("ddp", Mine, replace=True)
    assert type(get_plugin("ddp")) is Mine


def test_entry_points(tmp_path, monkeypatch):
    (tmp_path / "acme_plugin.py").write_text(
        "from booster.plugins import TorchDDPPlugin\nclass Acme(TorchDDPPlugin): ..."
    )
    info = tmp_path / "acme-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[booster.plugins]\nacme-dp = acme_plugin:Acme\nbroken = nowhere:X\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(get_plugin("ACME_DP:max_norm=1")).__name__ == "Acme"
    with pytest.raises(ImportError, match="'broken'"):
        get_plugin("broken")
