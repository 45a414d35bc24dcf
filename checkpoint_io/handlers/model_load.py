"""How a stored model maps onto a live one."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.geometry import range_boxes
from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.core.torch_internals import module_versions
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError, CheckpointMismatchError, join_truncated, mismatched
from booster.checkpoint_io.formats.checksummed_json import parsing
from booster.checkpoint_io.formats.json_codec import decode
from booster.checkpoint_io.formats.stored import Fill, StoredTensor, StoredTensorSet, read_box
from booster.checkpoint_io.handlers import huggingface
from booster.checkpoint_io.handlers.load_options import LoadOptions, common_fills
from booster.checkpoint_io.handlers.loading_code import load_through_module, prefixes_with_code
from booster.checkpoint_io.layouts.layout import ModelLayout, canonical_fqn, without_wrappers
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.load.pipeline import LoadRequest


class IncompatibleKeys(NamedTuple):
    """The keys that `load_model(strict=False)` skipped."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _Match:
    """A checkpoint's entries beside a model's, by name."""

    def __init__(self, layout: ModelLayout, stored: StoredTensorSet, options: LoadOptions) -> None:
        self.shapes, module = layout.shapes(), layout.module
        self.names = {name: [name] for name in self.shapes}
        """All the names of each of the model's tensors."""
        for alias, original in layout.aliases.items():
            self.names[original].append(alias)
        elsewhere, everything = layout.ownership.elsewhere, _renamed(layout, stored, options)
        self.tensors = tensors = {name: tensor for name, tensor in everything.items() if name not in elsewhere}
        for name, tied in self.names.items():
            tensors |= {each: tensors[each].as_shape(self.shapes[name]) for each in tied if each in tensors}
        with parsing(stored.path):
            self.extra = dict(decode(stored.content.get("extra", {})))
        self.extra = {new: self.extra[name] for name, new in options.rename(self.extra).items() if new not in elsewhere}
        self.found = {name: [tensors[each] for each in tied if each in tensors] for name, tied in self.names.items()}
        self.used = {tensor for candidates in self.found.values() for tensor in candidates}
        of_other_stages = {everything[name] for name in everything.keys() & elsewhere}
        self.nbytes = sum(tensor.nbytes for tensor in self.used | of_other_stages)

        self.absent = [name for name, candidates in self.found.items() if not candidates]
        if stored.content.get("omits_frozen"):
            self.absent = [name for name in self.absent if layout.tensors[name].requires_grad]
        self.absent += [name for name in layout.extra if name not in self.extra]
        self.unused = [
            name for name, tensor in tensors.items() if tensor not in self.used and tensor not in of_other_stages
        ]
        self.unused += [name for name in self.extra if name not in layout.extra]
        if huggingface.is_pretrained(module):
            self.absent = [name for name in self.absent if not huggingface.may_be_missing(module, name)]
            self.unused = [name for name in self.unused if not huggingface.may_be_unused(module, name)]
        self.misshapen = {
            name: f"'{name}' is {list(tensor.shape)} in the checkpoint and {list(self.shapes[name])} in the model"
            for name, candidates in self.found.items()
            for tensor in candidates
            if tensor.shape != self.shapes[name]
        }

    def set_aside(self, names: list[str]) -> dict[str, StoredTensor]:
        """Take these tensors of the wrong shape out of the match, as if neither side had them."""
        aside = {name: self.found[name][0] for name in names}
        for name in names:
            self.found[name] = []
            del self.misshapen[name]
            for each in self.names[name]:
                self.tensors.pop(each, None)
        return aside


def prepare_model_load(
    layout: ModelLayout, stored: StoredTensorSet, comm: Communicator, options: LoadOptions, *, strict: bool
) -> tuple[LoadRequest, IncompatibleKeys]:
    match = _Match(layout, stored, options)
    resized_buffers = [name for name in match.misshapen if not isinstance(layout.tensors[name], nn.Parameter)]
    unmatched = [*match.absent, *match.unused, *resized_buffers]
    with_code = prefixes_with_code(layout.module, unmatched) if layout.allows_loading_code else ()
    # A buffer of a module with loading code is left to that code, which may resize it.
    adaptable = [name for name in match.misshapen if not (name in resized_buffers and name.startswith(with_code))]
    reshaped = match.set_aside(adaptable if options.on_shape_mismatch != "raise" else [])
    pieces = [piece for piece in layout.pieces() if match.found[piece.name] and piece.name not in match.misshapen]
    _refuse_mismatches(stored, match, pieces, with_code, strict)
    fills = [(match.found[piece.name][0], piece) for piece in pieces]
    partly = {name: each for name, each in reshaped.items() if options.fills_partly(each.shape, match.shapes[name])}
    partial_fills = _partial_fills(layout, partly, stored)
    left_out = [name for name in reshaped if name not in partly]
    _report_reshaped(comm, stored, left_out, list(partly))
    adopt_settings = huggingface.prepare_generation_config(layout.module, stored.path.parent)
    if options.key_mapping is None and not reshaped and not stored.tensors.keys() <= match.tensors.keys():
        adopt_settings = partial(
            _both, adopt_settings, partial(huggingface.adopt_prefixes, layout.module, stored.tensors)
        )
    nbytes = match.nbytes

    if with_code:
        skipped = IncompatibleKeys(left_out, [])
        load = partial(_run_loading_code, layout, stored, comm, match, skipped, strict)
        verified = fills + _whole_tensors(
            [each for name, each in match.tensors.items() if name in match.unused or name in match.misshapen]
        )
        if partly:
            load = partial(_both, partial(layout.after_load, set(partly), None), load)
        return LoadRequest(
            stored.identity, partial_fills, partial(_both, load, adopt_settings), nbytes, verified
        ), skipped

    skipped = IncompatibleKeys(match.absent + left_out, match.unused)
    if match.shapes and not match.used:
        warnings.warn(f"No key of {stored.path} matches the model, so nothing was loaded.", stacklevel=2)
    _log_skipped(comm, stored, skipped)
    loaded = {name for name, candidates in match.found.items() if candidates} | partly.keys()
    extra = {name: value for name, value in match.extra.items() if name in layout.extra}
    finish = partial(_both, partial(layout.after_load, loaded, extra), adopt_settings)
    return LoadRequest(stored.identity, fills + partial_fills, finish, nbytes), skipped


def _partial_fills(layout: ModelLayout, tensors: dict[str, StoredTensor], stored: StoredTensorSet) -> list[Fill]:
    fills = []
    for name, tensor in tensors.items():
        pieces = layout.pieces_of(name, layout.tensors[name])
        if any(piece.view.numel() and piece.view.amax().isnan() for piece in pieces):
            problem = f"'{name}' has no values yet, and the checkpoint fills only a part of it"
            raise mismatched(stored.path, "model", [problem], "Initialise a model from the meta device first.")
        fills += common_fills(tensor, pieces)
    return fills


def _report_reshaped(comm: Communicator, stored: StoredTensorSet, left_out: list[str], partly: list[str]) -> None:
    for names, outcome in ((left_out, "keep their present values"), (partly, "are filled where the shapes overlap")):
        if names and comm.is_coordinator:
            warnings.warn(
                f"These have other shapes in {stored.path}, and {outcome}: {join_truncated(names)}.", stacklevel=1
            )


def _both(first: Callable[[], None], second: Callable[[], None]) -> None:
    first()
    second()


def _renamed(layout: ModelLayout, stored: StoredTensorSet, options: LoadOptions) -> dict[str, StoredTensor]:
    """The stored tensors, under the model's names where the user, a wrapper or transformers has changed those."""
    wanted = {*layout.tensors, *layout.aliases, *layout.ownership.elsewhere}
    with parsing(stored.path):
        tensors = {canonical_fqn(name): tensor for name, tensor in stored.tensors.items()}
        tensors |= {alias: tensors[original] for alias, original in stored.content.get("aliases", {}).items()}
    tensors = {new: tensors[name] for name, new in options.rename(tensors).items()}
    if wanted.isdisjoint(tensors):  # One side may have the prefix of DistributedDataParallel or AveragedModel.
        prefix = "module." if all(name.startswith("module.") for name in wanted) else ""
        names = without_wrappers(list(tensors))
        tensors = {prefix + name: tensor for name, tensor in zip(names, tensors.values(), strict=True)}
    if (
        stored.kind is None
        and wanted.isdisjoint(tensors)
        and all(f"model.{name}" in tensors for name in layout.tensors)
    ):
        # A LightningModule adds this prefix.
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    if huggingface.is_pretrained(layout.module):
        return huggingface.translate(layout.module, tensors, wanted)
    return tensors


def _refuse_mismatches(
    stored: StoredTensorSet, match: _Match, pieces: list[Piece], with_code: tuple[str, ...], strict: bool
) -> None:
    """Raise before anything changes. Names that start with one of `with_code` are left to the model's loading code."""
    absent, unused = (
        [name for name in each if not name.startswith(with_code)] for each in (match.absent, match.unused)
    )
    misshapen = [text for name, text in match.misshapen.items() if not name.startswith(with_code)]
    if misshapen:
        problems = [f"wrong shape: {join_truncated(misshapen)}"]
    else:
        plain = [piece for piece in pieces if not piece.name.startswith(with_code)]
        problems = _value_problems(plain, match.found, match.names, strict)
    if strict and absent:
        problems.append(f"missing from the checkpoint: {join_truncated(absent)}")
    if strict and unused:
        problems.append(f"not in the model: {join_truncated(unused)}")
    if problems:
        hint = " strict=False passes over missing and unexpected keys." if strict and (absent or unused) else ""
        hint += " on_shape_mismatch='skip' or 'partial' allows other shapes." if misshapen else ""
        raise mismatched(stored.path, "model", problems, f"Build the model as it was when saved.{hint}")


def _run_loading_code(
    layout: ModelLayout,
    stored: StoredTensorSet,
    comm: Communicator,
    match: _Match,
    skipped: IncompatibleKeys,
    strict: bool,
) -> None:
    entries: dict[str, Any] = {
        name: each for name, each in match.tensors.items() if each in match.used or name in match.unused
    }
    entries |= {
        each: found[0]
        for name, found in match.found.items()
        if found
        for each in match.names[name]
        if each not in entries
    }
    tolerated = [
        each
        for name, found in match.found.items()
        if not found and name not in match.absent
        for each in match.names[name]
    ]
    with parsing(stored.path):
        versions = decode(stored.content.get("versions"))
    if versions is None and not match.absent and not match.unused:  # Equal keys are the best sign of equal versions.
        versions = module_versions(layout.entries)
    try:
        result = load_through_module(layout, comm, entries | match.extra, versions, keep=tolerated, strict=strict)
    except RuntimeError as error:
        if isinstance(error, CheckpointError) or "Error(s) in loading state_dict" not in str(error):
            raise
        raise CheckpointMismatchError(
            f"{stored.path} does not fit this model, whose own loading code may have changed it already. Build the "
            f"model as it was when saved. {error}"
        ) from None
    skipped.missing_keys.extend(map(canonical_fqn, getattr(result, "missing_keys", ())))
    skipped.unexpected_keys.extend(map(canonical_fqn, getattr(result, "unexpected_keys", ())))
    _log_skipped(comm, stored, skipped)


def _whole_tensors(tensors: list[StoredTensor]) -> list[Fill]:
    """Fills that serve to verify the tensors. They have no memory to read into."""
    return [
        (each, Piece("", each.shape, (0,) * len(each.shape), torch.empty(each.shape, dtype=each.dtype, device="meta")))
        for each in tensors
    ]


def _log_skipped(comm: Communicator, stored: StoredTensorSet, skipped: IncompatibleKeys) -> None:
    if any(skipped) and comm.is_coordinator:
        missing, unexpected = (join_truncated(names) or "none" for names in skipped)
        logger.info("Skipped weights of %s. Missing: %s. Unexpected: %s.", stored.path, missing, unexpected)


def _value_problems(
    pieces: list[Piece], found: dict[str, list[StoredTensor]], names: dict[str, list[str]], strict: bool
) -> list[str]:
    """Find the tensors that could be loaded only by losing information."""
    problems = []
    for piece in pieces:
        first, *others = dict.fromkeys(found[piece.name])
        if not torch.can_cast(first.dtype, piece.view.dtype) and piece.view.dtype != torch.bool:
            problems.append(f"'{piece.name}' is {first.dtype} in the checkpoint and {piece.view.dtype} in the model")
        elif strict and not all(_same_values(first, other, piece) for other in others):
            problems.append(f"{join_truncated(names[piece.name])} are tied in the model but differ in the checkpoint")
    return problems


def _same_values(first: StoredTensor, second: StoredTensor, piece: Piece) -> bool:
    size = piece.box.numel
    return all(
        torch.allclose(read_box(first, box), read_box(second, box).to(first.dtype), rtol=0, atol=0, equal_nan=True)
        for start in range(0, size, CHUNK_BYTES)
        for box in range_boxes(piece.box, start, min(size, start + CHUNK_BYTES))
    )
