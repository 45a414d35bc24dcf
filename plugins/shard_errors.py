"""Explaining what torch says when a script computes with a parameter of which this rank has only a shard."""

from collections.abc import Iterator
from contextlib import contextmanager

from booster.plugins import control

USED_AS_SHARD = (
    "A parameter was used outside the forward pass of the module that owns it, where this rank has only a shard of it. "
    "Compute that term, such as a penalty on the weights, within that module's forward, or use the plugin 'zero1' or "
    "'ddp'. To change the model, as by resizing or reparametrizing a layer, do it before boost()."
)

_SYMPTOMS = (
    "mixed torch.Tensor and DTensor",
    "storage of size 0",
    "data is not allocated",
    "got [0] but expected shape",
)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if (parting := control.parting()) not in (None, str(error)):  # The collective was aborted for that reason.
            raise RuntimeError(parting) from error
        if any(symptom in str(error) for symptom in _SYMPTOMS):
            raise RuntimeError(USED_AS_SHARD) from error
        raise
