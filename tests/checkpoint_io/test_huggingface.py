"""Checkpoints go to and come from transformers with no conversion."""

import json

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from booster import Booster, CheckpointError, CheckpointMismatchError
from tests.ranks import run
from tests.training import assert_same, values_of

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 33, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=33, n_positions=8),
    "llama": lambda: transformers.LlamaConfig(**TEXT),
    "llama tied": lambda: transformers.LlamaConfig(**TEXT, tie_word_embeddings=True),
    "mixtral": lambda: transformers.MixtralConfig(**TEXT, num_local_experts=12),  # its files have another layout
}
TOKENS = torch.arange(12).view(2, 6)


def build(name, seed=0):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()


def open_strictly(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def train_and_save(plugin, name, folder, **options):
    booster, model = Booster("cpu", plugin=plugin), build(name)
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    booster.backward(model(TOKENS, labels=TOKENS).loss, optimizer)
    optimizer.step()
    logits = model(TOKENS).logits.detach()  # FSDP now holds gathered parameters
    booster.save_model(model, folder, **options)
    return logits


@pytest.mark.slow_except("gpt2-ddp|tied-deepspeed|mixtral-zero3")
@pytest.mark.parametrize("plugin", ["ddp", "zero3", "deepspeed:stage=3"])
@pytest.mark.parametrize("name", CONFIGS)
def test_from_pretrained_opens_a_training_checkpoint(tmp_path, name, plugin):
    logits = run(3, train_and_save, plugin, name, tmp_path, shard=True, size_per_shard=0.004)[0]
    model = open_strictly(tmp_path)
    torch.testing.assert_close(model(TOKENS).logits, logits)
    assert model.config.architectures == [type(model).__name__]
    assert (tmp_path / "generation_config.json").exists()


def test_dtype_and_prefix_reach_transformers(tmp_path):
    run(2, train_and_save, "zero2", "gpt2", tmp_path, shard=True, dtype=torch.bfloat16, prefix="small")
    assert open_strictly(tmp_path, variant="small").dtype == torch.bfloat16


def fill_meta_model(plugin, name, folder):
    with torch.device("meta"):
        model = build(name)
    booster = Booster("cpu", plugin=plugin)
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), lr=0.1))
    with pytest.raises(RuntimeError, match="no values yet"):
        model(TOKENS)
    with pytest.raises(CheckpointError, match="no values yet"):
        booster.save_model(model, folder / "blank")
    booster.load_model(model, folder)
    loaded = values_of(model)
    booster.backward(model(TOKENS, labels=TOKENS).loss, optimizer)
    optimizer.step()
    return loaded, values_of(model)


@pytest.mark.slow_except("1GB-gpt2|4KB-mixtral|4KB-llama tied-deepspeed")
@pytest.mark.parametrize(
    ("name", "plugin"),
    [*((name, "zero3") for name in CONFIGS), ("llama tied", "zero1"), ("llama tied", "deepspeed:stage=3")],
)
@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
def test_a_meta_model_is_filled_from_save_pretrained(tmp_path, name, plugin, shard_size):
    model = build(name, seed=3)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    before = values_of(model)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    for loaded, trained in run(2, fill_meta_model, plugin, name, tmp_path):
        assert_same(loaded, before)
        assert_same(trained, values_of(model), 1e-5)


def test_one_folder_in_every_form_in_turn(tmp_path):
    booster, loaded = Booster("cpu"), build("gpt2")
    build("gpt2").save_pretrained(tmp_path, max_shard_size="4KB")
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "training_args.bin").write_text("mine")
    forms = [{"shard": shard, "use_safetensors": safe} for shard in (True, False) for safe in (True, False)]
    for seed, form in enumerate(form for first in forms for second in forms for form in (first, second)):
        model = build("gpt2", seed)
        booster.save_model(model, tmp_path, **form)
        booster.load_model(loaded, tmp_path)
        for reader in (loaded, open_strictly(tmp_path)):
            assert_same(values_of(reader), values_of(model))
        others = {"tokenizer.json", "training_args.bin", "config.json", "generation_config.json"}
        names = {path.name for path in tmp_path.iterdir()}
        assert others < names and len(names - others) == 1 + form["shard"]


def test_a_single_file_under_the_standard_name_gets_its_config(tmp_path):
    booster, model = Booster("cpu"), build("llama")
    booster.save_model(build("llama", 1), tmp_path, shard=True)
    booster.save_model(model, tmp_path / "pytorch_model.bin")
    assert_same(values_of(open_strictly(tmp_path)), values_of(model))


def test_a_tie_that_the_config_does_not_declare(tmp_path):
    model = build("llama")
    model.lm_head.weight = model.model.embed_tokens.weight
    Booster("cpu").save_model(model, tmp_path, shard=True)
    assert_same(values_of(open_strictly(tmp_path)), values_of(model))


def test_base_models_and_heads(tmp_path):
    booster, base = Booster("cpu"), AutoModel.from_config(CONFIGS["gpt2"]())
    base.save_pretrained(tmp_path)
    model = build("gpt2")
    booster.load_model(model, tmp_path)
    assert_same(values_of(model.transformer), values_of(base))
    classifier = AutoModelForSequenceClassification.from_config(CONFIGS["gpt2"]())
    with pytest.raises(CheckpointMismatchError, match=r"score\.weight"):
        booster.load_model(classifier, tmp_path)
    assert booster.load_model(classifier, tmp_path, strict=False) == (["score.weight"], [])


def test_a_model_whose_files_use_other_names(tmp_path):
    config = transformers.ViTConfig(**SIZES, image_size=8, patch_size=4)
    saved, loaded = AutoModel.from_config(config), AutoModel.from_config(config)
    saved.save_pretrained(tmp_path / "theirs")
    booster = Booster("cpu")
    booster.load_model(loaded, tmp_path / "theirs")
    assert_same(values_of(loaded), values_of(saved))
    booster.save_model(loaded, tmp_path / "ours", shard=True)
    assert_same(values_of(AutoModel.from_pretrained(tmp_path / "ours")), values_of(saved))


def test_an_index_survives_reformatting(tmp_path):
    booster, model, index = Booster("cpu"), build("gpt2"), tmp_path / "model.safetensors.index.json"
    booster.save_model(model, tmp_path, shard=True)
    index.write_text(json.dumps(json.loads(index.read_text()), indent=4), encoding="utf-8-sig", newline="\r\n")
    assert booster.load_model(model, tmp_path) == ([], [])


def load_snapshot(folder):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    booster = Booster("cpu", plugin="zero3")
    model = booster.boost(model)[0]
    booster.load_model(model, folder)
    return model(TOKENS).logits.detach()[..., :100].clone()


@pytest.mark.slow
@pytest.mark.hub
def test_a_hub_snapshot():
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    expected = AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits[..., :100]
    torch.testing.assert_close(run(2, load_snapshot, folder)[1], expected)


def generating(plugin):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=33, d_model=16, d_kv=8, d_ff=16, num_layers=1, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    if plugin is not None:
        model = Booster("cpu", plugin=plugin).boost(model)[0]
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=3, min_new_tokens=3, decoder_start_token_id=0
    )
    return model.generate(TOKENS), values_of(model), model(TOKENS, labels=TOKENS).loss.detach()


@pytest.mark.parametrize("plugin", ["ddp", "zero3", "deepspeed:stage=3"])
def test_generate(plugin):
    assert_same(run(2, generating, plugin)[1], generating(None), 1e-6)


def test_models_under_prefixes_must_share_their_config(tmp_path):
    booster = Booster("cpu")
    booster.save_model(build("gpt2"), tmp_path, shard=True)
    booster.save_model(build("gpt2"), tmp_path, shard=True, prefix="half", dtype="fp16")
    with pytest.raises(CheckpointError, match="folder of its own"):
        booster.save_model(build("llama"), tmp_path, shard=True, prefix="teacher")
