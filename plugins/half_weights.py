"""Computing with weights that an engine has turned to half precision."""

import torch
from torch import nn

from booster.plugins.torch_internals import RunningNormBase, own_parameters

NORMS = (RunningNormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def norm_types(root: nn.Module, *, with_masters: bool) -> dict[nn.Module, dict[str, torch.dtype]]:
    """The types in which the norm layers compute with their parameters. Take them before the engine changes any.

    With master weights, a layer that trains any of its parameters computes with all of them in at least fp32.
    """
    types: dict[nn.Module, dict[str, torch.dtype]] = {}
    for norm in (module for module in root.modules() if isinstance(module, NORMS)):
        parameters = dict(norm.named_parameters(recurse=False))
        widens = with_masters and any(parameter.requires_grad for parameter in parameters.values())
        types[norm] = {
            name: torch.promote_types(parameter.dtype, torch.float32) if widens else parameter.dtype
            for name, parameter in parameters.items()
        }
    return types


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
