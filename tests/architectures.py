"""Tiny transformers models of any architecture. This works under transformers 4 too."""

import json

import torch
import transformers
from safetensors.torch import load_file

_SMALL = {
    32: "hidden_size d_model n_embd embed_dim out_hidden_size projection_dim mm_hidden_size",
    24: "intermediate_size shared_expert_intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim",
    12: "moe_intermediate_size",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers n_layer depth "
    "num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads num_heads n_head encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts",
    8: "head_dim d_kv kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim",
    1: "first_k_dense_replace n_group topk_group pad_token_id bos_token_id eos_token_id",
    64: "vocab_size",
}
SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}


def _shrunk(config):
    settings = {name: SIZES[name] for name, value in vars(config).items() if name in SIZES and type(value) is int}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {"model_type": value.model_type, **_shrunk(value)}
    return settings


def tiny(name, seed=0, **settings):
    """A model of the class with that name. Every floating-point tensor is random, so that a mix-up of any two shows."""
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**_shrunk(kind.config_class()) | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


def contents(folder):
    """What another tool finds in an export, however the weights are divided among files."""
    found = {"weights": {}}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        name = path.relative_to(folder).as_posix()
        if path.suffix == ".safetensors":
            found["weights"] |= load_file(path)
        elif not name.endswith(".index.json"):
            found[name] = json.loads(path.read_text()) if path.suffix == ".json" else path.read_bytes()
    return found
