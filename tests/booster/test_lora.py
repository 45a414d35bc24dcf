"""LoRA through peft."""

import peft
import pytest
import torch

from booster import Booster, CheckpointError
from tests.checkpoint_io.test_huggingface import TOKENS, build
from tests.ranks import run
from tests.training import DEEPSPEED, assert_same


def train(plugin, folder, pretrained=None, **options):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=3, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"]
    )
    booster = Booster("cpu", plugin=plugin)
    model = booster.enable_lora(build("llama"), pretrained, None if pretrained else config)
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), lr=1.0))
    for _ in range(2):
        booster.backward(model(input_ids=TOKENS, labels=TOKENS).loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
    booster.save_lora_as_pretrained(model, folder, **options)
    return model(input_ids=TOKENS).logits.detach()


def logits_of(folder):
    return peft.PeftModel.from_pretrained(build("llama"), folder)(input_ids=TOKENS).logits.detach()


@pytest.mark.slow_except("ddp|zero3|stage=2")
@pytest.mark.parametrize("plugin", ["ddp", "zero1", "zero2", "zero3", *DEEPSPEED, "gemini:offload_disk_frac=1"])
def test_peft_gives_the_same_logits(tmp_path, plugin):
    logits = run(2, train, plugin, tmp_path / "ours")[0]
    assert_same(logits_of(tmp_path / "ours"), logits, 1e-5)
    assert_same(logits, train("single", tmp_path / "plain"), 1e-5)
    assert not torch.allclose(logits, build("llama")(TOKENS).logits, atol=1e-2)


def test_training_goes_on_from_an_adapter_and_either_format_replaces_the_other(tmp_path):
    first = train("single", tmp_path)
    later = run(2, train, "zero3", tmp_path, tmp_path, use_safetensors=False)[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter_config.json", "adapter_model.bin"]
    assert_same(logits_of(tmp_path), later, 1e-5)
    assert not torch.allclose(first, later, atol=1e-2)


def test_misuse(tmp_path):
    booster = Booster("cpu")
    with pytest.raises(TypeError, match="lora_config"):
        booster.enable_lora(build("llama"))
    with pytest.raises(ValueError, match="Leave quantize off"):
        booster.enable_lora(build("llama"), lora_config=peft.LoraConfig(), quantize=True)
    with pytest.raises(ValueError, match="before boost"):
        booster.enable_lora(booster.boost(build("llama"))[0], lora_config=peft.LoraConfig())
    with pytest.raises(CheckpointError, match="has no adapter"):
        booster.save_lora_as_pretrained(build("llama"), tmp_path)
