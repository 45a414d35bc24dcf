"""Reading other libraries' pickles without running their code.

The classes that their checkpoints usually hold are not imported. Each object becomes an `ObjectStub` with its fields.
"""

import codecs
import collections
import datetime
import decimal
import io
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from booster.checkpoint_io.core.torch_internals import rebuild_tensor, rebuild_typed_tensor
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.storage.remote import Location

_TRUSTED = ContextVar("trust_pickle", default=False)

_STUBBED = tuple(
    """argparse.Namespace types.SimpleNamespace typing. pathlib. builtins.object numpy.dtype numpy.ndarray
    torch.torch_version.TorchVersion
    numpy.core.multiarray._reconstruct torch.Tensor torch.nn.parameter.Parameter torch.serialization._get_layout
    torch.distributed. torch.optim.lr_scheduler. accelerate. catalyst. colossalai. deepspeed. determined. lightning.
    lightning_fabric. pytorch_lightning. omegaconf. timm. yacs.""".split()
)
_MAPPINGS = ("argparse.Namespace", "types.SimpleNamespace")


class ObjectStub(dict[Any, Any]):
    """What a pickle says of an object: its items, if it is a dict, and its arguments and state."""

    origin = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "ObjectStub":
        self = super().__new__(cls)
        self.args = args
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def simplified(self) -> Any:
        """The plain value that it stands for, or None."""
        if self.origin.endswith("_reconstruct"):
            _, shape, dtype, fortran, data = self.state
            values = _numbers(dtype, data)
            return None if values is None else values.reshape(shape, order="F" if fortran else "C")
        if self.origin.endswith("TorchVersion"):
            return str(*self.args)
        if self.origin.startswith("pathlib."):
            return PurePosixPath(*self.args)
        return self.state if self.origin in _MAPPINGS else dict(self) or None


def _numbers(dtype: ObjectStub, data: Any) -> Any:
    kind = np.dtype(str(dtype.state[1]).replace("|", "=") + str(dtype.args[0]))
    return np.frombuffer(data, kind).copy() if kind.kind in "biufc" else None


def _scalar(dtype: ObjectStub, data: bytes) -> Any:
    return None if (values := _numbers(dtype, data)) is None else values[0]


def _array_from_buffer(data: Any, dtype: ObjectStub, shape: Any, order: Any, *_: object) -> Any:
    """How pickle's protocol 5 stores an array."""
    return None if (values := _numbers(dtype, data)) is None else values.reshape(shape, order=order)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": rebuild_typed_tensor,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, args, state: rebuild(*args),
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "numpy.core.multiarray.scalar": _scalar,
    "_codecs.encode": lambda text, encoding: codecs.latin_1_encode(text)[0],
    **{
        f"{kind.__module__}.{kind.__name__}": kind
        for kind in (
            *(bool, bytearray, bytes, complex, dict, float, frozenset, int, list, range, set, slice, str, tuple),
            *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque),
            *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone, decimal.Decimal),
        )
    },
}


class _Refused(pickle.UnpicklingError):
    pass


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}".replace("__builtin__.", "builtins.").replace("numpy._core.", "numpy.core.")
        full = {
            "builtins.long": "builtins.int",
            "builtins.unicode": "builtins.str",
            "builtins.xrange": "builtins.range",
        }.get(full, full)
        # Always a new object, since a pickle can set attributes on whatever it is given.
        if (function := _FUNCTIONS.get(full)) is not None:
            return lambda *args: function(*args)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if full == "torch.storage.UntypedStorage":  # torch only asks this class for the type of its elements.
            return SimpleNamespace(dtype=torch.uint8)
        if full.startswith(_STUBBED):
            return type("ObjectStub", (ObjectStub,), {"origin": full})
        raise _Refused(full)


_RESTRICTED = SimpleNamespace(
    __name__="pickle", Unpickler=_Restricted, load=lambda file, **options: _Restricted(file, **options).load()
)


@contextmanager
def trusting_pickles(trusted: bool) -> Iterator[None]:
    """Within the block, a file that the restricted unpickler refuses is read by the ordinary one."""
    token = _TRUSTED.set(trusted)
    try:
        yield
    finally:
        _TRUSTED.reset(token)


def _untrusted_error(path: Location, error: _Refused) -> CheckpointError:
    return CheckpointError(
        f"{path} holds pickled objects ({error}), which could run code when read. If you trust the file, pass "
        "trust_pickle=True, or --trust-pickle on the command line."
    )


def load_torch(source: Path | bytes, path: Location, *, mmap: bool = False) -> Any:
    """Load what `torch.save` wrote, with the most restrictive unpickler that can read it."""

    def load(**options: Any) -> Any:
        file = io.BytesIO(source) if isinstance(source, bytes) else str(source)
        return torch.load(file, map_location="cpu", mmap=mmap, **options)

    if _is_torchscript(source):
        if not _TRUSTED.get():
            raise CheckpointError(
                f"{path} is a TorchScript archive, which holds code. If you trust the file, pass trust_pickle=True, or "
                "--trust-pickle on the command line."
            )
        return torch.jit.load(source, map_location="cpu").state_dict()
    try:
        return load(weights_only=True)  # This knows more kinds of tensors, and the user's safe globals.
    except pickle.UnpicklingError:
        pass
    try:
        return load(weights_only=False, pickle_module=_RESTRICTED)
    except _Refused as error:
        if not _TRUSTED.get():
            raise _untrusted_error(path, error) from None
    return load(weights_only=False)


def _is_torchscript(source: Path | bytes) -> bool:
    if isinstance(source, Path):
        with suppress(zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(source) as archive:
            return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
    return False


def load_pickle(data: bytes, path: Location) -> Any:
    """Always restricted, as its callers read the fields of `ObjectStub` records."""
    try:
        return _Restricted(io.BytesIO(data)).load()
    except _Refused as error:
        raise CheckpointError(
            f"{path} holds pickled objects ({error}) that its format does not ordinarily have."
        ) from None
