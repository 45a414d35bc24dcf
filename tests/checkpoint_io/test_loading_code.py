"""A load leaves a model as torch's `load_state_dict` would, under every plugin."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

from booster import (
    Booster,
    CheckpointDamagedError,
    CheckpointError,
    CheckpointManager,
    CheckpointMismatchError,
    read_tensors,
)
from booster.checkpoint_io.handlers import loading_code
from tests.ranks import run
from tests.training import DEEPSPEED, assert_same, flip


class Plain(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4), nn.Linear(4, 4))
        self.register_buffer("scale", torch.ones(()))

    @staticmethod
    def stored(entries):
        return entries


class Override(Plain):
    def load_state_dict(self, state_dict, strict=True):
        result = super().load_state_dict({key: value * 2 for key, value in state_dict.items()}, strict)
        self.scale.copy_(self[0].weight.abs().max())
        return result


class Blends(Plain):
    def load_state_dict(self, state_dict):
        for name, value in self.state_dict().items():
            value.copy_((value + state_dict[name]) / 2)


class PreHook(Plain):
    """Old checkpoints have one weight transposed, and under another name."""

    def __init__(self):
        super().__init__()
        self[2].register_load_state_dict_pre_hook(self.upgrade)

    @staticmethod
    def upgrade(module, entries, prefix, *_):
        entries[prefix + "weight"] = entries.pop(prefix + "kernel").t()

    @staticmethod
    def stored(entries):
        entries["2.kernel"] = entries.pop("2.weight").t().contiguous()
        return entries


class Renames(Plain):
    """Its state dict has one weight under another name, and its loading undoes that."""

    def __init__(self):
        super().__init__()
        self[3].register_state_dict_post_hook(lambda module, entries, prefix, _: self.rename(entries, prefix))
        self[3].register_load_state_dict_pre_hook(lambda module, entries, prefix, *_: self.restore(entries, prefix))

    def rename(self, entries, prefix):
        entries[prefix + "kernel"] = self.convert(entries.pop(prefix + "weight"))

    def restore(self, entries, prefix):
        entries[prefix + "weight"] = self.convert(entries.pop(prefix + "kernel"))

    @staticmethod
    def convert(weight):
        return weight


class Transposes(Renames):
    convert = staticmethod(torch.t)


class Negates(Renames):
    convert = staticmethod(torch.neg)


class PostHook(Plain):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_post_hook(self.zero_a_row)

    @staticmethod
    def zero_a_row(module, _):
        module[0].weight.data[40] = 0


class KeepsAnEntry(Plain):
    def _load_from_state_dict(self, entries, prefix, *args):
        self.scale = entries[prefix + "scale"]
        super()._load_from_state_dict(entries, prefix, *args)


class Observed(Plain):
    def __init__(self):
        super().__init__()
        self[1] = PerChannelMinMaxObserver()

    @staticmethod
    def stored(entries):
        return entries | {"1.min_val": -torch.arange(3.0), "1.max_val": torch.arange(3.0)}


def build(kind, seed):
    torch.manual_seed(seed)
    return kind()


def load_each_kind(plugin, precision, folder):
    computing = [] if any(word in plugin for word in ("speed:stage=3", "tp_size", "pp_size")) else [Transposes, Negates]
    computing = [] if precision and "deepspeed" in plugin else computing
    for kind in (Override, Blends, PreHook, Renames, *computing, PostHook, KeepsAnEntry, Observed):
        booster, expected, model = Booster("cpu", precision, plugin), build(kind, 1), build(kind, 1)
        entries = kind.stored(dict(build(kind, 0).state_dict()) | {"scale": torch.tensor(3.0)})
        entries = {name: value.contiguous() for name, value in entries.items()}
        save_file(entries, path := folder / f"{torch.distributed.get_rank()}.safetensors")
        model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), 0.0))
        booster.load_model(model, path)
        expected.load_state_dict(entries)
        if kind is not Observed:  # A step shows that the engine computes with the new values, and keeps them.
            loss = booster.execute_pipeline(iter([torch.ones(2, 4)]), model, lambda y, _: y.mean(), optimizer)["loss"]
            assert_same(
                loss.detach(), expected(torch.ones(2, 4)).mean().detach(), 0.05 if precision else 1e-5, kind.__name__
            )
            optimizer.step()
        booster.save_model(model, folder / "model.safetensors")
        assert_same(read_tensors(folder / "model.safetensors"), dict(expected.state_dict()), 0, kind.__name__)


def save_computed_entries(plugin, folder):
    booster, model = Booster("cpu", plugin=plugin), Negates()
    model, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), 0.0))
    with pytest.raises(CheckpointError, match=r"'3\.kernel'.*themselves"):
        booster.save_model(model, folder / "model.safetensors")


@pytest.mark.parametrize("plugin", ["deepspeed:stage=3", "hybrid:tp_size=2"])
def test_a_state_dict_that_computes_with_parts_of_a_weight_is_refused(tmp_path, plugin):
    run(2, save_computed_entries, plugin, tmp_path)


PLUGINS = ["ddp", "zero3", "gemini", *DEEPSPEED, "hybrid:tp_size=2", "hybrid:pp_size=2", "hybrid:zero_stage=3"]


@pytest.mark.slow_except("^(ddp|zero3|deepspeed:stage=3|hybrid:pp_size=2)-None")
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_models_own_loading_code_runs(tmp_path, plugin, precision):
    run(2, load_each_kind, plugin, precision, tmp_path)


def count_whole_tensors(folder):
    booster, filled, real = Booster("cpu", plugin="zero3"), [], loading_code._Placeholders.fill
    loading_code._Placeholders.fill = lambda self, t: (t in self.sources and filled.append(t.shape), real(self, t))
    model = booster.boost(PostHook())[0]
    booster.save_model(model, folder, shard=True)
    booster.load_model(model, folder)
    return filled


def test_only_what_the_code_computes_with_is_read_whole(tmp_path):
    assert run(2, count_whole_tensors, tmp_path) == [[(64, 4)]] * 2


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, entries, prefix, metadata, *args):
        self.version_seen = metadata.get("version")
        super()._load_from_state_dict(entries, prefix, metadata, *args)


def test_versions_mismatches_and_damage(tmp_path, monkeypatch):
    booster, model = Booster("cpu"), nn.Sequential(Versioned(2, 2), nn.Linear(2, 2))
    with CheckpointManager(booster, tmp_path, {"model": model}) as manager:
        manager.save(1)
        monkeypatch.setattr(Versioned, "_version", 3)
        assert manager.resume() == 1 and model[0].version_seen == 2
        with pytest.raises(CheckpointMismatchError, match=r"nothing was loaded.*\n.*'1\.weight'"):
            booster.load_model(nn.Sequential(Versioned(2, 2), nn.Linear(2, 3)), manager.path(1))
        with pytest.raises(CheckpointMismatchError, match=r"(?s)may have changed it already.*0\.weight"):
            booster.load_model(nn.Sequential(Versioned(3, 2), nn.Linear(2, 2)), manager.path(1))
        assert booster.load_model(model[:1], manager.path(1), strict=False) == ([], ["1.weight", "1.bias"])
        flip(next(tmp_path.glob("*/modeling/*.safetensors")), -1)
        model[0].version_seen = None
        with pytest.warns(UserWarning), pytest.raises(CheckpointDamagedError):
            manager.resume()
        assert model[0].version_seen is None


def load_renamed_keys(folder):
    from transformers import ViTModel

    expected, booster = ViTModel.from_pretrained(folder / "vit"), Booster("cpu", plugin="zero3")
    model = booster.boost(ViTModel(expected.config))[0]
    booster.load_model(model, folder / "vit")
    booster.save_model(model, folder / "model.safetensors")
    assert_same(read_tensors(folder / "model.safetensors"), dict(expected.state_dict()))


def test_keys_that_transformers_renames_load_under_fsdp(tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    ViTModel(ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained(tmp_path / "vit")
    run(2, load_renamed_keys, tmp_path)


def test_generation_settings_survive_a_model_that_is_built_from_its_config(tmp_path):
    from transformers import GenerationConfig, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1)
    first, second, booster = GPT2LMHeadModel(config), GPT2LMHeadModel(config), Booster("cpu")
    vars(first.generation_config).update(
        suppress_tokens=[3], max_length=9, lang_to_id={"en": 2}, _from_model_config=False
    )
    first.save_pretrained(tmp_path / "first")
    second.generation_config.max_length = 5
    booster.load_model(second, tmp_path / "first")
    booster.save_model(second, tmp_path / "second", shard=True)
    saved = GenerationConfig.from_pretrained(tmp_path / "second")
    assert (saved.suppress_tokens, saved.lang_to_id, saved.max_length) == ([3], {"en": 2}, 5)


def test_all_adapters_are_exported_as_peft_does(tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config)
    model.add_adapter("other", config)
    model.save_pretrained(tmp_path / "theirs")
    Booster("cpu").save_lora_as_pretrained(model, tmp_path / "ours")
    for name in ("adapter_model.safetensors", "other/adapter_model.safetensors"):
        assert_same(read_tensors(tmp_path / "ours" / name), read_tensors(tmp_path / "theirs" / name))
    assert (tmp_path / "ours/other/adapter_config.json").is_file()
