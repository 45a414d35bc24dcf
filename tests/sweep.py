"""Training any transformers architecture, tiny, under a plugin that splits it and in one plain process."""

import copy
import inspect
import warnings

import pytest
import torch

from booster import Booster, read_tensors
from tests.architectures import SIZES
from tests.splitting import OPTIMIZERS

transformers = pytest.importorskip("transformers", "5.27")

ROWS, IMAGE_TOKEN = 4, 60
_MORE = {
    3: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers n_layer n_layers",
    32: "dim emb_dim embedding_size word_embed_proj_dim pooler_hidden_size",
    24: "ffn_dim hidden_dim ffn_hidden_size",
    16: "image_size",
    8: "patch_size num_mel_bins max_source_positions",
    4: "n_heads",
    2: "num_key_value_heads eos_token_id decoder_start_token_id cls_token_id sep_token_id",
    IMAGE_TOKEN: "image_token_index image_token_id",
}
_SIZES = SIZES | {name: size for size, names in _MORE.items() for name in names.split()}
_SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "patch_size": 2, "window_size": 4}
_MROPE = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}

ARCHITECTURES = {
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {"sliding_window": 3},
    "Qwen2ForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "Gemma2ForCausalLM": {},
    "Gemma3ForCausalLM": {"num_key_value_heads": 1},
    "Phi3ForCausalLM": {},
    "GPT2LMHeadModel": {},
    "GPTNeoXForCausalLM": {},
    "OPTForCausalLM": {},
    "FalconForCausalLM": {},
    "BloomForCausalLM": {},
    "MixtralForCausalLM": {"intermediate_size": 48},
    "DeepseekV3ForCausalLM": {"num_key_value_heads": 4, "moe_intermediate_size": 16},
    "GptOssForCausalLM": {"intermediate_size": 32},
    "MambaForCausalLM": {},
    "BertForMaskedLM": {},
    "RobertaForMaskedLM": {},
    "DistilBertForSequenceClassification": {},
    "DebertaV2ForMaskedLM": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    "ModernBertForMaskedLM": {},
    "AlbertForMaskedLM": {},
    "T5ForConditionalGeneration": {"decoder_start_token_id": 1},
    "BartForConditionalGeneration": {},
    "WhisperForConditionalGeneration": {},
    "ViTForImageClassification": {},
    "Dinov2ForImageClassification": {},
    "SwinForImageClassification": _SWIN,
    "ConvNextForImageClassification": {"hidden_sizes": [8, 16], "depths": [2, 2], "num_stages": 2, "patch_size": 2},
    "CLIPModel": {},
    "LlavaForConditionalGeneration": {},
    "Qwen2VLForConditionalGeneration": {"text_config": {"rope_parameters": _MROPE}},
}
NO_PIPELINE = {"AlbertForMaskedLM": "does not call each of", "CLIPModel": "compares the samples of a batch"}
"""The words with which `boost` refuses these. All others train under `pp_size`, and all under `tp_size`."""


def _shrunk(config):
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {"model_type": value.model_type, **_shrunk(value)}
        elif name in _SIZES and type(value) is int:
            settings[name] = _SIZES[name]
        elif type(value) is float and ("drop" in name or name == "mask_time_prob"):
            settings[name] = 0.0
    return settings


def build(name, **settings):
    """Without dropout, and with every parameter random, so that a mix-up of any two shows."""
    kind = getattr(transformers, name)
    values = _shrunk(kind.config_class())
    for key, value in (ARCHITECTURES.get(name, {}) | settings).items():
        values[key] = values[key] | value if isinstance(values.get(key), dict) else value
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(values)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def batch_for(name, step):
    """Rows have padding of different lengths, and the length changes from step to step."""
    accepted = inspect.signature(getattr(transformers, name).forward).parameters
    generator, length = torch.Generator().manual_seed(step), (9, 8)[step % 2]
    ids = torch.randint(3, 50, (ROWS, length), generator=generator)
    mask = torch.arange(length) < length - torch.arange(ROWS)[:, None] % 2
    batch = {"labels": ids.masked_fill(~mask, -100)}
    if "input_ids" in accepted:
        batch |= {"input_ids": ids, "attention_mask": mask.long()}
    if "image_grid_thw" in accepted:
        ids[0, 1] = ids[1, 1] = ids[1, 3] = ids[3, 2:4] = IMAGE_TOKEN  # Images differ in size, and row 2 has none.
        grid = torch.tensor([[1, 2, 2]] * 3 + [[1, 2, 4]])
        batch["pixel_values"] = torch.randn(20, 3 * 2 * 8 * 8, generator=generator)
        batch |= {"image_grid_thw": grid, "mm_token_type_ids": (ids == IMAGE_TOKEN).int()}
    elif "pixel_values" in accepted:
        ids[:, 1:5] = IMAGE_TOKEN
        batch["pixel_values"] = torch.randn(ROWS, 3, 16, 16, generator=generator)
    elif "input_features" in accepted:
        batch["input_features"] = torch.randn(ROWS, 8, 16, generator=generator)
    elif "input_values" in accepted:
        batch["input_values"] = torch.randn(ROWS, 2000, generator=generator)
    if "decoder_input_ids" in accepted:
        batch["labels"] = batch["labels"][:, 3:].contiguous()
    if name.endswith("Classification"):
        batch["labels"] = ids[:, 0] % 2
    if "return_loss" in accepted:
        batch = {key: value for key, value in batch.items() if key != "labels"} | {"return_loss": True}
    return batch


def train(model, name, plugin, kind, file=None):
    """The losses of three steps, and the weights after them."""
    optimizer, losses = OPTIMIZERS[kind]([each for each in model.parameters() if each.requires_grad]), []
    if plugin is not None:
        booster = Booster("cpu", plugin=plugin)
        model, optimizer, *_ = booster.boost(model, optimizer)
    for step in range(3):
        batch = batch_for(name, step)
        if plugin is None:
            (loss := model(**batch).loss).backward()
        else:
            size, own = booster.plugin.dp_size, booster.plugin.dp_rank
            batch = {key: x.chunk(size)[own] if isinstance(x, torch.Tensor) else x for key, x in batch.items()}
            loss = booster.execute_pipeline(iter([batch]), model, lambda outputs, _: outputs.loss, optimizer)["loss"]
            if size > 1:
                torch.distributed.all_reduce(loss := loss / size, group=booster.plugin.dp_group)
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    if plugin is None:
        return losses, model.state_dict()
    booster.save_model(model, file)
    return losses, read_tensors(file)


def outcomes(name, plugins, folder, kind="sgd", change=None, **settings):
    """For each plugin: "equal", or what differs, or the error. All ranks must call it."""
    model, found = build(name, **settings), []
    model = change(model) if change else model
    expected = train(copy.deepcopy(model), name, None, kind)
    for plugin in plugins:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                actual = train(copy.deepcopy(model), name, plugin, kind, folder / f"{name}.safetensors")
        except (ValueError, RuntimeError) as error:
            found.append(f"{type(error).__name__}: {error}")
        else:
            found.append(_compare(actual, expected, model.state_dict()))
    return found


def _compare(actual, expected, initial):
    """Each weight's change must be right to a hundredth, so that a small gradient cannot hide a wrong one."""
    if actual[0] != pytest.approx(expected[0], rel=1e-4):
        return f"WRONG losses: {actual[0]} for {expected[0]}"
    if sum(each.numel() for each in actual[1].values()) < 0.5 * sum(each.numel() for each in initial.values()):
        return "WRONG: weights are missing"
    for key, value in actual[1].items():
        change = (expected[1][key] - initial[key]).abs().max()
        if not (error := (value - expected[1][key]).abs().max()) <= 2e-6 + 1e-2 * change:
            return f"WRONG '{key}': off by {error:.2g} after a change of {change:.2g}"
    return "equal"
