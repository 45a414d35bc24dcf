"""The peaks that `booster plan` gives, beside those of real steps on the simulated accelerator."""

import argparse
import re
from dataclasses import replace

from transformers import AutoConfig

from benchmarks import harness
from tests.planner.peaks import Case, decoder, encoder_of_torch, lora, measured_peaks

LAYERS = {"hidden_size": 64, "num_hidden_layers": 5, "num_attention_heads": 4, "intermediate_size": 256}
HALVES = {"d_model": 64, "vocab_size": 512, "encoder_layers": 4, "decoder_layers": 4, "encoder_attention_heads": 4}
MODELS = {
    "wide Llama": decoder("llama", 256, 5, 2048),
    "narrow Llama": decoder("llama", 64, 6, 1024),
    "Qwen3, tied": decoder("qwen3", 64, 4, 8192, tie_word_embeddings=True),
    "Mistral, windowed": decoder("mistral", 64, 5, 512, sliding_window=64),
    "Gemma 2": decoder("gemma2", 64, 4, 2048),
    "Mixtral, even load": decoder("mixtral", 128, 4, 512, num_local_experts=4, num_experts_per_tok=4),
    "Mixtral, random routers": decoder("mixtral", 128, 4, 512, num_local_experts=4),
    "GPT-2": AutoConfig.for_model("gpt2", vocab_size=4096, n_embd=64, n_layer=5, n_head=4),
    "OPT": AutoConfig.for_model("opt", vocab_size=1024, ffn_dim=256, word_embed_proj_dim=64, **LAYERS),
    "BLOOM": AutoConfig.for_model("bloom", vocab_size=1024, hidden_size=64, n_layer=5, n_head=4),
    "BERT": AutoConfig.for_model("bert", vocab_size=1024, **LAYERS),
    "T5": AutoConfig.for_model("t5", vocab_size=512, d_model=64, d_kv=16, d_ff=256, num_layers=5, num_heads=4),
    "BART": AutoConfig.for_model("bart", decoder_attention_heads=4, encoder_ffn_dim=128, decoder_ffn_dim=128, **HALVES),
    "ViT": AutoConfig.for_model("vit", image_size=64, patch_size=8, **LAYERS),
    "ResNet": AutoConfig.for_model("resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[5, 2]),
    "Phi-3": decoder("phi3", 512, 8, 8000, pad_token_id=0),
    "GPT-NeoX": AutoConfig.for_model("gpt_neox", vocab_size=1000, **LAYERS),
    "Qwen3-MoE": decoder("qwen3_moe", 64, 5, 500, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64),
    "DeBERTa": AutoConfig.for_model("deberta-v2", vocab_size=1000, relative_attention=True, **LAYERS),
    "Swin": AutoConfig.for_model("swin", image_size=56, embed_dim=24, depths=[2, 6], num_heads=[2, 4]),
    "ConvNeXt": AutoConfig.for_model("convnext", num_stages=2, hidden_sizes=[16, 32], depths=[2, 5], image_size=96),
    "Llama with LoRA": lora,
    "torch's encoder": encoder_of_torch,
}
RECOMPUTE, OFFLOAD = "activation_checkpointing", "gemini:offload_optim_frac=1"
SAVINGS = "enable_sequence_parallelism,loss_parallel"
CASES = {
    2: [
        Case("wide Llama", "ddp", 1, 16),
        Case("wide Llama", "zero1", 1, 16, "fp32", "adamw-fused"),
        Case("wide Llama", "zero2", 1, 16, optimizer="sgd-momentum", accumulate=True),
        Case("wide Llama", "zero3", 1, 16, optimizer="adamw-fused"),
        Case("wide Llama", OFFLOAD, 1, 16),
        Case("wide Llama", f"{OFFLOAD},offload_param_frac=0.5,chunk_size_m=0.25", 1, 16),
        Case("wide Llama", "hybrid:zero_stage=1", 1, 16, optimizer="adamw-fused"),
        Case("narrow Llama", "ddp:gradient_as_bucket_view", 2, 128),
        Case("narrow Llama", f"zero2:{RECOMPUTE}", 2, 256),
        Case("narrow Llama", "hybrid:tp_size=2", 2, 128),
        Case("narrow Llama", "hybrid:pp_size=2,microbatch_size=1", 4, 128),
        Case("Qwen3, tied", "zero3", 1, 128, accumulate=True),
        Case("Qwen3, tied", f"hybrid:tp_size=2,{SAVINGS},{RECOMPUTE}", 1, 128),
        Case("Qwen3, tied", "hybrid:pp_size=2", 2, 16, optimizer="sgd"),
        Case("Mistral, windowed", "zero1", 1, 256),
        Case("Mistral, windowed", "hybrid:cp_size=2,zero_stage=3", 1, 512),
        Case("Gemma 2", f"{OFFLOAD},offload_param_frac=1,{RECOMPUTE}", 1, 256),
        Case("Gemma 2", "hybrid:cp_size=2", 1, 256),
        Case("Mixtral, even load", "moe:ep_size=2,zero_stage=1", 1, 64, optimizer="adamw-fused"),
        Case("Mixtral, random routers", "zero3", 1, 128),
        Case("Mixtral, random routers", "moe:ep_size=2,zero_stage=3", 1, 256, "fp32"),
        Case("GPT-2", "hybrid:tp_size=2", 1, 128),
        Case("OPT", f"ddp:{RECOMPUTE}", 2, 128),
        Case("BLOOM", "zero2", 1, 128),
        Case("BERT", "zero3", 2, 128),
        Case("BERT", "hybrid:pp_size=2", 4, 64, "fp32"),
        Case("T5", "ddp", 1, 128),
        Case("T5", "hybrid:tp_size=2", 1, 128),
        Case("BART", "hybrid:pp_size=2,microbatch_size=1", 4, 128),
        Case("ViT", "hybrid:tp_size=2", 4),
        Case("BLOOM", "hybrid:tp_size=2", 1, 128),
        Case("OPT", "hybrid:pp_size=2", 2, 128),
        Case("Llama with LoRA", "hybrid:tp_size=2"),
        Case("BART", f"zero3:{RECOMPUTE}", 2, 128),
        Case("ViT", "zero1", 4),
        Case("ResNet", "ddp", 2, precision="fp32"),
        Case("Llama with LoRA", "ddp"),
        Case("Llama with LoRA", "zero3"),
        Case("torch's encoder", "zero3"),
        *(Case("wide Llama", f"deepspeed:stage={stage}", 1, 16) for stage in (1, 2, 3)),
        *(Case("narrow Llama", f"deepspeed:stage={stage}", 2, 128) for stage in (1, 2, 3)),
    ],
    3: [
        Case("Phi-3", "zero3", 1, 128, "fp32", "adamw-fused", accumulate=True),
        Case("GPT-NeoX", "hybrid:pp_size=3,num_microbatches=4", 7, 65),
        Case("GPT-NeoX", "zero2", 2, 100, "fp16", "rmsprop"),
        Case("Qwen3-MoE", f"zero1:{RECOMPUTE}", 2, 128),
        Case("DeBERTa", "zero3:cpu_offload", 2, 96),
        Case("Swin", "zero2", 4),
        Case("ConvNeXt", "gemini:offload_optim_frac=0.5", 4, precision="fp32"),
    ],
    4: [
        Case("Qwen3-MoE", "moe:ep_size=4,zero_stage=1", 2, 128),
        Case("Phi-3", "hybrid:tp_size=2,zero_stage=1", 1, 32, "fp32", "sgd-momentum"),
        Case("T5", "hybrid:pp_size=4,microbatch_size=1", 4, 64),
        Case("wide Llama", "zero3:shard_size=2", 1, 16, optimizer="sgd"),
        Case("wide Llama", "hybrid:pp_size=2,zero_stage=2", 2, 16, optimizer="sgd"),
        Case("narrow Llama", f"hybrid:tp_size=2,cp_size=2,zero_stage=3,{SAVINGS},{RECOMPUTE}", 1, 512),
        Case("narrow Llama", f"hybrid:tp_size=2,pp_size=2,microbatch_size=1,{SAVINGS}", 3, 128),
        Case("narrow Llama", f"hybrid:pp_size=4,microbatch_size=1,{RECOMPUTE}", 6, 128),
        Case("Mixtral, even load", "moe:ep_size=2,zero_stage=3", 1, 16, optimizer="sgd"),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the model's name and the plugin")
    pattern, rows = parser.parse_args().only, []
    for devices, everything in CASES.items():
        named = [case for case in everything if re.search(pattern, f"{case.model} {case.plugin}")]
        cases = [replace(case, model=MODELS[case.model]) for case in named]
        peaks = measured_peaks(devices, cases, limit=1800) if cases else []
        for label, case, real in zip(named, cases, peaks, strict=True):
            # The plan has no rows for DeepSpeed. This shows how far those of the same ZeRO stage are from it.
            planned = replace(case, plugin=case.plugin.replace("deepspeed:stage=", "zero")).planned(devices).peak
            sizes = [f"{size / 1e6:.2f}" for size in (real, planned)]
            rows.append([label.model, case.plugin, str(devices), *sizes, f"{planned / real - 1:+.1%}"])
    harness.print_table(
        "The highest peak of any rank", ["model", "plugin", "ranks", "real MB", "planned", "error"], rows
    )


if __name__ == "__main__":
    main()
