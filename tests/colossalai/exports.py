"""Run under transformers 5, this writes exports into a folder, with the outputs that transformers 4 must give."""

import sys
from pathlib import Path

import torch

from booster import Booster
from booster.cli import main
from tests.architectures import tiny

NAMES = [
    "LlamaForCausalLM",
    "GPT2LMHeadModel",
    "GPTNeoXForCausalLM",
    "MixtralForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3MoeForCausalLM",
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
    booster, model = Booster("cpu"), tiny(name)
    booster.save_pretrained(model, folder / "live")
    booster.save_checkpoint(folder / "step", {"model": model})
    assert main(["convert", str(folder / "step"), str(folder / "converted"), "--to=hf", "--shard-size=20KB"]) == 0
    torch.save(outputs(model), folder / "outputs.pt")


if __name__ == "__main__":
    for name in NAMES:
        export(name, Path(sys.argv[1], name))
