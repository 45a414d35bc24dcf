"""LoRA adapters through peft: adding them to a model, and what splitting it needs to know of them."""

from typing import Any

from torch import nn

from booster.checkpoint_io.handlers.lora import import_peft
from booster.plugins.torch_internals import own_modules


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


def innermost(module: Any) -> nn.Module:
    """The model's own module for which one of peft's stands in. Any other module is its own."""
    if hasattr(type(module), "get_base_layer"):
        return innermost(module.get_base_layer())
    inner: nn.Module = innermost(module.original_module) if "original_module" in own_modules(module) else module
    return inner


def saved_copies(module: Any) -> list[nn.Module]:
    """For one of `modules_to_save`, the original and each adapter's copy of it. Any other module stands alone."""
    if "modules_to_save" in own_modules(module):
        return [module.original_module, *module.modules_to_save.values()]
    return [module]


def can_split(module: nn.Module) -> bool:
    """Whether a module has either no adapter or plain LoRA, which is a sum of products of matrices."""
    return all(each is innermost(each) or _is_plain_lora(each) for each in saved_copies(module))


def _is_plain_lora(module: Any) -> bool:
    layers = import_peft().tuners.lora
    plain = type(module) in (layers.Linear, layers.Embedding) and module.base_layer is innermost(module)
    return plain and not getattr(module, "lora_variant", None) and not any(module.use_dora.values())


def factors(module: Any) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """LoRA's parameters on the side of the inputs, and those on the side of the outputs."""
    if module is innermost(module):
        return [], []
    return (
        [*module.lora_A.parameters(), *module.lora_embedding_A.parameters()],
        [*module.lora_B.parameters(), *module.lora_embedding_B.parameters()],
    )


def output_factors(module: Any) -> list[nn.Module]:
    """The second Linear of each adapter."""
    return list(module.lora_B.values())
