"""Finding the transformers model that stored weights belong to, so that it can say how they are exported."""

import copy
import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io.errors import CheckpointError, join_truncated
from booster.checkpoint_io.formats.checksummed_json import parse_object
from booster.checkpoint_io.formats.contents import RankInfo
from booster.checkpoint_io.formats.stored import StoredTensor, read_box
from booster.checkpoint_io.handlers import huggingface
from booster.checkpoint_io.load.discovery import find_tensors
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.tools.verify import slices_of

Stored = dict[str, StoredTensor]


class Architecture(NamedTuple):
    model: Any
    """The model, on the meta device."""
    is_file_layout: bool
    """Whether the tensors differ from its `state_dict` in the way that transformers' own files do."""


def find_architecture(settings: dict[str, Any], tensors: Stored, config: Location) -> Architecture | None:
    """The model that the tensors belong to. `settings` is what its `config` holds.

    Returns None if the model has code of its own, to which transformers applies no conversion. If no model fits for any
    other reason, it also warns.
    """
    if settings.get("auto_map"):
        return None
    named = settings.get("architectures") or ()
    fitting: dict[Architecture, tuple[int, bool, bool]] = {}
    problem = f"transformers has no model for {config}"
    try:
        for number, model in enumerate(_candidates(settings)):
            shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
            translated = huggingface.translate(model, tensors, shapes)
            if wrong := _missing_or_misshapen(model, shapes, translated):
                if number == 0:
                    problem = f"a {type(model).__name__} finds these missing or misshapen: {join_truncated(wrong, 4)}"
                continue
            found = Architecture(model, any(tensors.get(name) is not each for name, each in translated.items()))
            is_named, unused = type(model).__name__ in named, len(translated.keys() - shapes.keys())
            if is_named and not (found.is_file_layout and unused):
                return found
            # A base model also fits the weights of a model with a head, so the one that uses most of them is taken.
            fitting[found] = (unused, not is_named, found.is_file_layout)
    except Exception as error:  # transformers may be absent or too old, and raises many kinds of error for a config.
        problem = f"transformers cannot build the model of {config} ({type(error).__name__}: {error})"
    if fitting:
        return min(fitting, key=fitting.__getitem__)
    warnings.warn(
        f"The weights keep their stored names, which may not be those that other tools look for: {problem}. Check "
        "--config and the version of transformers.",
        stacklevel=1,
    )
    return None


def _parse_config(settings: dict[str, Any]) -> Any:
    import transformers

    with tempfile.TemporaryDirectory() as folder:  # transformers decodes infinite values only as it reads a file.
        (path := Path(folder, "config.json")).write_text(json.dumps(settings))
        return transformers.CONFIG_MAPPING[settings["model_type"]].from_json_file(path)


def warn_of_replaced_settings(own: dict[str, bytes], given: dict[str, bytes]) -> None:
    """Name the settings in the files beside the weights that those of --config replace with other values."""
    changed = []
    for name in own.keys() & given.keys() & {"config.json", "generation_config.json"}:
        old, new = (parse_object(files[name], name) for files in (own, given))
        with suppress(Exception):  # transformers, if it knows the model, spells old and new configs in the same way.
            old, new = (_parse_config(each).to_dict() for each in (old, new))
        keys = (old.keys() & new.keys()) - {"architectures", *huggingface.INCIDENTAL_SETTINGS}
        changed += [f"{key}={old[key]!r:.60}" for key in keys if old[key] != new[key] and not key.startswith("_")]
    if changed:
        warnings.warn(
            f"--config replaces these settings of the run: {join_truncated(sorted(set(changed)), 8)}. To keep them, "
            "leave out --config, and copy the tokenizer's files yourself.",
            stacklevel=1,
        )


def _candidates(settings: dict[str, Any]) -> Iterator[Any]:
    """The model that the config names, and then the others of its type, as the weights may have another head."""
    import transformers
    from transformers.models.auto import modeling_auto

    config = _parse_config(settings)
    names = list(settings.get("architectures") or ())
    for table in (table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")):
        found = table.get(config.model_type, ())
        names += [found] if isinstance(found, str) else found
    for name in dict.fromkeys(names):
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            with torch.device("meta"):
                model = kind(copy.deepcopy(config))
            yield model


def _missing_or_misshapen(model: Any, shapes: dict[str, tuple[int, ...]], tensors: Stored) -> list[str]:
    copies = huggingface.tied_copies(model)
    missing = [name for name in shapes if name not in tensors and name not in copies]
    misshapen = [name for name, shape in shapes.items() if name in tensors and tensors[name].shape != shape]
    return [name for name in missing if not huggingface.may_be_missing(model, name)] + misshapen


def equal_ties(model: Any, tensors: Stored) -> dict[str, str]:
    """The names that the model ties to another and that were stored apart, with the same values, each with that one."""
    first: dict[torch.Tensor, str] = {}
    aliases = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in tensors and (original := first.setdefault(parameter, name)) != name:
            ours, theirs = tensors[name], tensors[original]
            if all(read_box(ours, box).equal(read_box(theirs, box)) for box in slices_of(ours)):
                aliases[name] = original
    return aliases


def follow_weights_in(folder: Location, model: Any) -> None:
    """Have the model save under the names of the weights in a folder, if it has any, as if it were loaded from them."""
    with suppress(CheckpointError):
        stored = find_tensors(folder, "model", None, RankInfo())
        is_training_checkpoint = stored.kind is not None and stored.tensors.keys() <= model.state_dict().keys()
        if not is_training_checkpoint:
            huggingface.adopt_file_layout(model, stored.tensors)
