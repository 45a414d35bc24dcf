"""Computing with weights that an engine has turned to half precision."""

import torch
from torch import nn

from booster.plugins.torch_internals import RunningNormBase, own_parameters

NORMS = (RunningNormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def norm_types(root: nn.Module) -> dict[nn.Module, dict[str, torch.dtype]]:
    """The types of the norm layers' parameters. Take them before the engine changes any."""
    return {
        norm: {name: parameter.dtype for name, parameter in norm.named_parameters(recurse=False)}
        for norm in root.modules()
        if isinstance(norm, NORMS)
    }


def keep_norm_types(types: dict[nn.Module, dict[str, torch.dtype]]) -> None:
    """Norm kernels refuse half-precision weights beside fp32 inputs or statistics, so widen them for each call."""
    for norm, dtypes in types.items():
        _widen_for_each_call(norm, dtypes)


def _widen_for_each_call(norm: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    narrow: dict[str, torch.Tensor] = {}

    def widen(module: nn.Module, *_: object) -> None:
        table = own_parameters(module)
        narrow.update({name: table[name] for name in dtypes})
        table.update({name: table[name].to(dtype) for name, dtype in dtypes.items()})

    def restore(module: nn.Module, *_: object) -> None:
        own_parameters(module).update(narrow)
        narrow.clear()

    norm.register_forward_pre_hook(widen)
    norm.register_forward_hook(restore, prepend=True, always_call=True)
