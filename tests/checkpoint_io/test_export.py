"""`save_pretrained` and `convert --to hf` write what transformers' own `save_pretrained` does."""

import copy
import json
import warnings

import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from booster import Booster, CheckpointError, read_tensors, save_pretrained
from booster.checkpoint_io.api import arguments
from booster.cli import main
from tests.architectures import contents, tiny
from tests.checkpoint_io.test_huggingface import TOKENS, open_strictly
from tests.ranks import run
from tests.splitting import job, stored_values
from tests.training import DEEPSPEED, assert_same, rank

LLAMA, MIXTRAL, LLAVA = "LlamaForCausalLM", "MixtralForCausalLM", "LlavaForConditionalGeneration"
ARCHITECTURES = {
    LLAMA: "the same names",
    MIXTRAL: "fused experts",
    LLAVA: "renamed submodels",
    "GPTNeoXForCausalLM": "a renamed head",
    "T5ForConditionalGeneration": "four tied names",
    "BertForMaskedLM": "a tied bias",
    "Gemma3ForConditionalGeneration": "a tie between renamed weights",
    "Qwen2_5_VLForConditionalGeneration": "renamed submodels",
    "DeepseekV3ForCausalLM": "fused experts beside dense layers",
    "NemotronHForCausalLM": "an infinite value in its config",
    "NomicBertModel": "projections that its files join",
    "Kimi_K25ForConditionalGeneration": "permuted rows",
    "ErgoForCausalLM": "transposed weights",
    "KimiLinearForCausalLM": "convolutions that its files split",
}


def by_transformers(model, folder):
    copy.deepcopy(model).save_pretrained(folder)
    return contents(folder)


def convert(*arguments, status=0):
    assert main(["convert", *map(str, arguments), "--to=hf"]) == status


@pytest.mark.slow_except("Llama|Mixtral|Llava|NeoX|T5|Nomic")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_exports_are_those_of_transformers(tmp_path, name):
    model = tiny(name)
    expected = by_transformers(model, tmp_path / "theirs")
    save_pretrained(model, tmp_path / "live")
    assert {path.name for path in tmp_path.glob("live/*")} == {path.name for path in tmp_path.glob("theirs/*")}
    Booster("cpu").save_checkpoint(tmp_path / "step", {"model": model})
    assert read_tensors(tmp_path / "step").keys() == model.state_dict().keys()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The weights keep")
        convert(tmp_path / "step", tmp_path / "converted", "--shard-size=20KB")
        convert(tmp_path / "converted", tmp_path / "again")
    for folder in ("live", "converted", "again"):
        assert_same(contents(tmp_path / folder), expected, where=folder)
    loaded = tiny(name, seed=1)
    Booster("cpu").load_model(loaded, tmp_path / "live")
    assert_same(dict(loaded.state_dict()), dict(model.state_dict()))


def train_and_export(plugin, folder):
    trained = job(plugin, "mixtral", tie_word_embeddings=True)
    trained.train(1)
    trained.save(folder / "step")
    trained.booster.save_pretrained(trained.model, folder / "method")
    save_pretrained(trained.model, folder / "function", dtype="bf16")
    return trained.train(1)


@pytest.mark.slow_except("zero3|stage=3|ep_size=2$")
@pytest.mark.parametrize(
    ("plugin", "ranks"),
    [
        *((plugin, 2) for plugin in ("ddp", "zero1", "zero2", *DEEPSPEED, "gemini:offload_disk_frac=1")),
        ("zero3", 3),
        ("moe:ep_size=2", 2),
        ("hybrid:tp_size=2,pp_size=2", 4),
        ("hybrid:tp_size=2,zero_stage=3", 4),
    ],
)
def test_under_every_plugin(tmp_path, plugin, ranks):
    losses = run(ranks, train_and_export, plugin, tmp_path)
    reference = job(None, "mixtral", tie_word_embeddings=True)
    assert_same(torch.tensor(losses).mean(), torch.tensor(reference.train(2)[1]), 1e-2)
    reference.model.load_state_dict(stored_values(tmp_path / "step", "mixtral", tie_word_embeddings=True)["weights"])
    assert_same(contents(tmp_path / "method"), by_transformers(reference.model, tmp_path / "theirs"))
    assert_same(contents(tmp_path / "function"), by_transformers(reference.model.bfloat16(), tmp_path / "half"))


def export_sharded(plugin, name, folder):
    model = tiny(name)
    if plugin == "own":
        fully_shard(model)
    else:
        model = Booster("cpu", plugin=plugin).boost(model, torch.optim.SGD(model.parameters()))[0]
    save_pretrained(model, folder)


@pytest.mark.slow_except("Nomic.*-zero3|own")
@pytest.mark.parametrize(
    ("name", "plugin"),
    [
        (LLAVA, "own"),
        *((name, plugin) for name in ("NomicBertModel", "ErgoForCausalLM") for plugin in ("zero3", DEEPSPEED[2])),
    ],
)
def test_tensors_that_are_joined_or_transposed_from_shards(tmp_path, name, plugin):
    run(3, export_sharded, plugin, name, tmp_path / "ours")
    assert_same(contents(tmp_path / "ours"), by_transformers(tiny(name), tmp_path / "theirs"))


def fill_and_export(folder):
    booster = Booster("cpu", plugin="zero3")
    model = booster.boost(tiny(LLAVA, seed=1))[0]
    booster.load_model(model, folder / "base")
    booster.save_pretrained(model, folder / "filled")
    booster.save_checkpoint(folder / "step", {"model": model})


def test_a_prefix_of_the_original_files_comes_back(tmp_path):
    weights = by_transformers(tiny(LLAVA), tmp_path / "base")["weights"]
    weights = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights.items()}
    save_file(weights, tmp_path / "base/model.safetensors", {"format": "pt"})
    save_pretrained(getattr(transformers, LLAVA).from_pretrained(tmp_path / "base"), tmp_path / "opened")
    run(2, fill_and_export, tmp_path)
    convert(tmp_path / "step", tmp_path / "converted", "--config", tmp_path / "base")
    for folder in ("opened", "filled", "converted"):
        assert_same(contents(tmp_path / folder)["weights"], weights, where=folder)


def test_convert_follows_a_base_model_with_fused_experts_but_not_a_training_checkpoint(tmp_path):
    model = tiny(MIXTRAL)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    for name in ("step", "other step"):
        Booster("cpu").save_model(model, tmp_path / name, shard=True)
    for base, names in (
        ("fused", model.state_dict()),
        ("other step", by_transformers(model, tmp_path / "theirs")["weights"]),
    ):
        convert(tmp_path / "step", tmp_path / "out", "--config", tmp_path / base, "--overwrite")
        assert contents(tmp_path / "out")["weights"].keys() == names.keys()


def test_a_large_model_gets_shards_which_replace_a_single_file(tmp_path, monkeypatch):
    save_pretrained(tiny(MIXTRAL, seed=1), tmp_path / "ours")
    model = tiny(MIXTRAL, vocab_size=1 << 13)
    monkeypatch.setattr(arguments, "DEFAULT_SHARD_MIB", 1)
    save_pretrained(model, tmp_path / "ours")
    assert len(list(tmp_path.glob("ours/model-*"))) > 1 and not (tmp_path / "ours/model.safetensors").exists()
    assert_same(contents(tmp_path / "ours"), by_transformers(model, tmp_path / "theirs"))


def test_dtype_spares_what_transformers_keeps_in_fp32(tmp_path):
    model = tiny("DeepseekV3ForCausalLM")
    model.model.layers[1].mlp.gate.e_score_correction_bias.normal_()
    model.save_pretrained(tmp_path / "whole")
    expected = by_transformers(open_strictly(tmp_path / "whole", dtype=torch.bfloat16), tmp_path / "theirs")["weights"]
    assert {tensor.dtype for tensor in expected.values()} == {torch.bfloat16, torch.float32}
    save_pretrained(model, tmp_path / "live", dtype=torch.bfloat16)
    Booster("cpu").save_model(model, tmp_path / "step", shard=True)
    for source in ("whole", "step"):
        convert(tmp_path / source, tmp_path / f"from {source}", "--dtype=bf16")
    for folder in ("live", "from whole", "from step"):
        assert_same(contents(tmp_path / folder)["weights"], expected)
        assert open_strictly(tmp_path / folder).dtype == torch.bfloat16


def make_processor():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "hello": 1, "<image>": 2}, "<unk>"))
    templates = {"default": "{{ messages[0].content }}", "tools": "tools: {{ messages[0].content }}"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    return transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(), tokenizer, chat_template=templates)


def export_with_processor(folder, options=None):
    booster = Booster("cpu", plugin="zero3", storage_options=options)
    booster.save_pretrained(booster.boost(tiny(LLAVA))[0], folder, processor=make_processor())


def test_side_files(tmp_path):
    make_processor().save_pretrained(tmp_path / "theirs")
    expected = by_transformers(tiny(LLAVA), tmp_path / "theirs")
    assert {"chat_template.jinja", "additional_chat_templates/tools.jinja", "processor_config.json"} < expected.keys()
    run(2, export_with_processor, tmp_path / "live")
    assert_same(contents(tmp_path / "live"), expected)

    for name in ("tokenizer.model", "spiece.model", "train.py", "notes.txt"):
        (tmp_path / "theirs" / name).write_bytes(b"\n\x0e")
    expected |= dict.fromkeys(("tokenizer.model", "spiece.model"), b"\n\x0e")
    Booster("cpu").save_checkpoint(tmp_path / "step", {"model": tiny(LLAVA)})
    convert(tmp_path / "step", tmp_path / "converted", "--config", tmp_path / "theirs")
    assert main(["convert", str(tmp_path / "theirs"), str(tmp_path / "ours")]) == 0
    convert(tmp_path / "ours", tmp_path / "back")
    for folder in ("converted", "back"):
        assert_same(contents(tmp_path / folder), expected)


def test_an_export_to_s3(tmp_path, bucket):
    run(2, export_with_processor, f"{bucket.url}/export", bucket.options)
    assert "export/additional_chat_templates/tools.jinja" in bucket.files()
    weights = read_tensors(f"{bucket.url}/export", storage_options=bucket.options)
    assert_same(weights, by_transformers(tiny(LLAVA), tmp_path)["weights"])


@pytest.mark.parametrize("named", [None, ["MixtralModel"], ["MixtralForSequenceClassification"]])
def test_convert_finds_the_class_that_an_old_config_does_not_name(tmp_path, named):
    torch.save(tiny(MIXTRAL).state_dict(), tmp_path / "weights.pt")
    settings = tiny(MIXTRAL).config.to_diff_dict() | {"torch_dtype": "float32", "architectures": named}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    convert(tmp_path / "weights.pt", tmp_path / "half", "--dtype=fp16")
    found = contents(tmp_path / "half")
    assert found["config.json"]["torch_dtype"] == "float16" and found["config.json"]["architectures"] == [MIXTRAL]
    assert "model.layers.0.block_sparse_moe.experts.0.w1.weight" in found["weights"]
    (tmp_path / "config.json").write_text(json.dumps(settings | {"vocab_size": 65}))
    with pytest.warns(UserWarning, match=r"misshapen: .*embed_tokens\.weight"):
        convert(tmp_path / "weights.pt", tmp_path / "wrong")


ADAPTERS = {
    "lora": (LLAMA, {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
    "dora": (LLAMA, {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
    "embedding": (LLAMA, {"target_modules": ["embed_tokens", "v_proj"]}),
    "tokens": (LLAMA, {"target_modules": ["v_proj"], "trainable_token_indices": [1, 5]}),
    "conv1d": ("GPT2LMHeadModel", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "experts": (MIXTRAL, {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "experts.down_proj"]}),
}


def test_an_averaged_model_changed_settings_and_the_checkpoints_own_folder(tmp_path, capsys):
    (model := tiny("LlamaForCausalLM")).save_pretrained(tmp_path / "base")
    model.config.rms_norm_eps = 0.5
    Booster("cpu").save_checkpoint(
        tmp_path / "run", {"model": model, "ema": torch.optim.swa_utils.AveragedModel(model)}
    )
    convert(tmp_path / "run", tmp_path / "ema", "--config", tmp_path / "base", "--part", "ema")
    assert_same(dict(open_strictly(tmp_path / "ema").state_dict()), dict(model.state_dict()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        convert(tmp_path / "run", tmp_path / "out", "--config", tmp_path / "base")
    assert "of the run: rms_norm_eps=0.5." in capsys.readouterr().err + " ".join(str(each.message) for each in caught)
    with pytest.raises(CheckpointError, match="would replace weights of the checkpoint"):
        save_pretrained(model, tmp_path / "run/modeling")


def with_adapter(kind, **settings):
    name, options = ADAPTERS[kind]
    model = peft.get_peft_model(tiny(name, **settings), peft.LoraConfig(r=3, **options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05 * parameter.requires_grad)
    return model


def merge(plugin, kind, folder, **settings):
    booster, model = Booster("cpu", plugin=plugin), with_adapter(kind, **settings)
    model = booster.boost(model, torch.optim.SGD(model.parameters()))[0]
    booster.save_pretrained(model, folder / "merged", merge_lora=True)
    booster.save_pretrained(model, folder / "adapter")


@pytest.mark.slow_except("single|lora-zero3")
@pytest.mark.parametrize(
    ("kind", "plugin"),
    [
        *((kind, "single") for kind in ADAPTERS),
        *(("lora", plugin) for plugin in ("ddp", "zero3", DEEPSPEED[1], DEEPSPEED[2], "gemini", "hybrid:pp_size=2")),
        *((kind, "zero3") for kind in ("dora", "experts")),
    ],
)
def test_merging_an_adapter(tmp_path, kind, plugin):
    merge(plugin, kind, tmp_path) if plugin == "single" else run(2, merge, plugin, kind, tmp_path)
    model = with_adapter(kind)
    logits = model(TOKENS).logits
    assert_same(open_strictly(tmp_path / "merged")(TOKENS).logits, logits, 1e-5)
    # The adapter was saved after the merge, which must have left the live model alone.
    assert_same(peft.PeftModel.from_pretrained(tiny(ADAPTERS[kind][0]), tmp_path / "adapter")(TOKENS).logits, logits)
    assert_same(contents(tmp_path / "merged"), by_transformers(model.merge_and_unload(), tmp_path / "theirs"), 1e-6)


@pytest.mark.parametrize(("kind", "stays_tied"), [("dora", True), ("lora", False), ("embedding", False)])
def test_a_merge_unties_only_weights_that_come_to_differ(tmp_path, kind, stays_tied):
    merge("single", kind, tmp_path, tie_word_embeddings=True)
    merged = open_strictly(tmp_path / "merged")
    assert merged.config.tie_word_embeddings == stays_tied
    assert_same(merged(TOKENS).logits, with_adapter(kind, tie_word_embeddings=True)(TOKENS).logits, 1e-5)


def test_a_merge_sees_through_wrappers_and_convert_refuses_adapters(tmp_path, capsys):
    model = with_adapter("lora")
    logits, layers = model(TOKENS).logits, model.get_base_model().model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1])
    save_pretrained(model, tmp_path / "merged", merge_lora=True)
    assert_same(open_strictly(tmp_path / "merged")(TOKENS).logits, logits, 1e-5)
    Booster("cpu").save_checkpoint(tmp_path / "step", {"model": model})
    convert(tmp_path / "step", tmp_path / "converted", "--config", tmp_path / "merged", status=2)
    assert "merge_lora=True" in capsys.readouterr().err


def misuse(folder):
    booster = Booster("cpu", plugin="zero3")
    model, adapted = (booster.boost(each)[0] for each in (tiny(LLAMA), with_adapter("lora")))
    booster.save_pretrained(adapted, folder / "adapter")
    large = tiny(LLAMA)
    large.lm_head.weight.data[-1, -1] = 1e6  # Only the last rank has this row.
    cases = [
        ("a Linear is not one", torch.nn.Linear(2, 2), {}),
        ("has no adapter that can be merged", model, {"merge_lora": True}),
        ("has adapters among its layers", with_adapter("lora").get_base_model(), {}),
        ("a str has no save_pretrained", model, {"processor": "gpt2" if rank() else None}),
        ("dtype must be a floating-point type", model, {"dtype": torch.int8}),
        ("beyond the range of torch.float16", booster.boost(large)[0], {"dtype": "fp16"}),
        ("merge_lora", adapted, {"merge_lora": bool(rank())}),
        ("Ranks disagree about 'model.embed_tokens.weight'", model, {"dtype": "bf16" if rank() else None}),
    ]
    for words, each, options in cases:
        with pytest.raises(CheckpointError, match=words):
            booster.save_pretrained(each, folder / "out", **options)
    with pytest.raises(CheckpointError, match="holds an adapter"):
        booster.save_pretrained(adapted, folder / "adapter", merge_lora=True)
    with pytest.raises(CheckpointError, match="is a file, where a folder is needed"):
        booster.save_pretrained(model, folder / "adapter/adapter_config.json")
    dist.barrier()
    assert not list(folder.glob("out/*"))
    booster.save_pretrained(model, folder / "out")


def test_misuse_is_refused_on_every_rank(tmp_path):
    run(2, misuse, tmp_path)
    assert_same(open_strictly(tmp_path / "out")(TOKENS).logits, tiny(LLAMA)(TOKENS).logits)
