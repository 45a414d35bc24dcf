"""Adding LoRA adapters to a model, through peft."""

from typing import Any

from torch import nn

from booster.checkpoint_io.handlers.lora import import_peft


def with_lora(model: nn.Module, pretrained_dir: Any, lora_config: Any) -> nn.Module:
    peft = import_peft()
    if pretrained_dir is None and not isinstance(lora_config, peft.LoraConfig):
        raise TypeError("enable_lora needs lora_config=peft.LoraConfig(...), or the pretrained_dir of an adapter.")
    if pretrained_dir is not None and any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("peft cannot load an adapter into a model on the meta device. Build it with its weights.")
    adapted: nn.Module = (
        peft.get_peft_model(model, lora_config)
        if pretrained_dir is None
        else peft.PeftModel.from_pretrained(model, str(pretrained_dir), is_trainable=True, config=lora_config)
    )
    return adapted
