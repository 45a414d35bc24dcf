"""Run under transformers 5, this changes and exports the models in a folder, and notes the outputs that they give."""

import sys
from pathlib import Path

import torch
import transformers

from booster import Booster
from booster.cli import main

NAMES = [
    "LlamaForCausalLM",
    "GPT2LMHeadModel",
    "GPTNeoXForCausalLM",
    "MixtralForCausalLM",
    "Qwen2MoeForCausalLM",
    "PhimoeForCausalLM",
    "DeepseekV3ForCausalLM",
    "OlmoeForCausalLM",
    "LlavaForConditionalGeneration",
    "BertForMaskedLM",
    "ViTForImageClassification",
]


def outputs(model):
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(-1, 1, 3 * 224 * 224).view(1, 3, 224, 224)).logits.detach()
    return model(torch.arange(2, 14).view(2, 6)).logits.detach()


def export(name, folder):
    booster, model = Booster("cpu"), getattr(transformers, name).from_pretrained(folder / "base")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    booster.save_pretrained(model, folder / "live")
    booster.save_checkpoint(folder / "step", {"model": model})
    options = ["--to=hf", "--shard-size=20KB", f"--config={folder / 'base'}"]
    assert main(["convert", str(folder / "step"), str(folder / "converted"), *options]) == 0
    torch.save(outputs(model), folder / "outputs.pt")


if __name__ == "__main__":
    for name in NAMES:
        export(name, Path(sys.argv[1], name))
