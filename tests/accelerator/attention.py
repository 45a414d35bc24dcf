"""Attention that keeps what a GPU's fused kernels keep. Left alone, torch gives a new device the unfused maths."""

import functools

import torch
import torch.nn.functional as F


class _OnHost(torch.autograd.Function):
    """For what the CPU's fused kernel lacks. The scores exist only in host memory, which is not counted."""

    @staticmethod
    def forward(ctx, options, *inputs):
        ctx.options, ctx.seed = options, int(torch.randint(1 << 31, ()))
        output = _OnHost._attend(ctx, [None if each is None else each.cpu() for each in inputs])
        output = output.transpose(1, 2).contiguous().to(inputs[0].device).transpose(1, 2)  # as the kernels lay it out
        ctx.save_for_backward(*inputs, output)
        return output

    @staticmethod
    def _attend(ctx, inputs):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(ctx.seed)
            return F.scaled_dot_product_attention(*inputs, **ctx.options)

    @staticmethod
    def backward(ctx, grad):
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=False)
        inputs = [None if each is None else each.detach().cpu().requires_grad_(needed) for each, needed in pairs]
        with torch.enable_grad():
            _OnHost._attend(ctx, inputs).backward(grad.cpu())
        return None, *(None if each is None or each.grad is None else each.grad.to(grad.device) for each in inputs)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, float("-inf"))
    if dropout_p or (attn_mask is not None and attn_mask.requires_grad) or value.shape[-1] != key.shape[-1]:
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return _OnHost.apply(options, query, key, value, attn_mask)
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


@functools.cache
def fuse_attention():
    """For the rest of this process. It has no effect on a real GPU."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    return library
