"""What checkpoints need to know of transformers models, private names included.

Saves and loads never import transformers first: without it, no model can be one of its own.
"""

import copy
import fnmatch
import re
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from booster.checkpoint_io.core.dtypes import dtype_name
from booster.checkpoint_io.core.torch_internals import is_fsdp_class
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import read_object
from booster.checkpoint_io.formats.manifest import current_version
from booster.checkpoint_io.formats.stored import FunctionReader, StoredTensor, read_box
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location

_COMPANIONS = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "*tokenizer*",
    "*_tokens*.json",
    "*chat_template*",
    "*.jinja",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.spm",
    "*.tiktoken",
)
"""A folder may also hold a run's data and scripts, so only files of these kinds are copied from it."""


INCIDENTAL_SETTINGS = {"dtype", "torch_dtype", "transformers_version", "use_cache"}
"""Two configs of one model may differ in these."""


def is_pretrained(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _is_transformers_5() -> bool:
    """Version 4 is supported too, because ColossalAI requires it."""
    return not sys.modules["transformers"].__version__.startswith("4.")


def user_class(module: nn.Module) -> type:
    """A module's class as it was before FSDP or a parametrization replaced it."""
    kinds = (kind for kind in type(module).__mro__ if issubclass(kind, nn.Module) and not is_fsdp_class(kind))
    return next(kind for kind in kinds if kind.__module__ != parametrize.__name__)


@contextmanager
def _users_classes(model: nn.Module) -> Iterator[None]:
    """transformers looks a model's conversions up by its class, which FSDP and parametrizations replace."""
    classes = {module: type(module) for module in model.modules() if is_pretrained(module)}
    try:
        for module in classes:
            module.__class__ = user_class(module)
        yield
    finally:
        for module, kind in classes.items():
            module.__class__ = kind


def prepare_generation_config(model: Any, folder: Location) -> Callable[[], None]:
    """A function that gives a model the generation settings saved beside its weights, as `from_pretrained` would.

    A model that was built from its config has only defaults. Any setting that the script has changed stays.
    """
    path = folder / "generation_config.json"
    if not is_pretrained(model) or getattr(model, "generation_config", None) is None or not path.is_file():
        return lambda: None
    settings = model.generation_config
    try:
        saved = type(settings).from_dict(read_object(current_version(path)))
    except (CheckpointError, TypeError, ValueError) as error:  # The weights are worth loading all the same.
        warnings.warn(f"The generation settings in {path} were not loaded: {error}", stacklevel=1)
        return lambda: None
    defaults = type(settings).from_model_config(model.config).to_dict()
    own = {key: value for key, value in settings.to_dict().items() if value != defaults.get(key)}
    return lambda: vars(settings).update({key: value for key, value in vars(saved).items() if key not in own})


def side_files(model: Any, dtype: torch.dtype | None, *, untie: bool = False) -> dict[str, bytes]:
    """The files that `from_pretrained` needs beside the weights. With `untie`, the config declares no tied weights."""
    config = copy.deepcopy(model.config)
    for each in (config, config.get_text_config()) if untie else ():
        each.tie_word_embeddings = False
    config.architectures = [user_class(model).__name__]
    # Older versions of transformers have another name for the type.
    setattr(config, "torch_dtype" if "torch_dtype" in vars(config) else "dtype", dtype_name(dtype or model.dtype))
    vars(config).pop("transformers_weights", None)  # It names the file that the model was loaded from.
    if "_attn_implementation_autoset" in vars(config):  # Version 4 would take the choice of attention as made.
        config._attn_implementation_autoset = False
    files = {}
    if getattr(model, "_auto_class", None):
        from transformers.dynamic_module_utils import custom_object_save

        with tempfile.TemporaryDirectory() as folder:
            for owner in (object.__new__(user_class(model)), config):
                if getattr(owner, "_auto_class", None):
                    custom_object_save(owner, folder, config=config)
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    files["config.json"] = config.to_json_string(use_diff=True).encode()
    if model.can_generate() and model.generation_config is not None:
        options = {"keys_to_pop": ["compile_config"]} if _is_transformers_5() else {}
        text = model.generation_config.to_json_string(use_diff=True, **options)
        files["generation_config.json"] = text.encode()
    return files


def restored_ties(model: Any) -> set[str]:
    """The names that `from_pretrained` ties again by itself."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    # Before transformers 5, ties were listed in another attribute.
    if not hasattr(model, "all_tied_weights_keys") and model.config.tie_word_embeddings:
        return set(model._tied_weights_keys or ())
    return {*ties, *ties.values()}


def tied_copies(model: Any) -> set[str]:
    """The names of tied weights that `save_pretrained` leaves out, because `from_pretrained` fills them from others."""
    return set(model.all_tied_weights_keys) if hasattr(model, "all_tied_weights_keys") else restored_ties(model)


def never_saved(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def kept_in_fp32(model: Any, names: Collection[str], dtype: torch.dtype | None) -> set[str]:
    """The weights that `from_pretrained` does not round to a half-precision `dtype`, such as some routers' biases."""
    patterns: list[str] = []
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    if dtype in (torch.float16, torch.bfloat16):
        patterns += getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return {name for name in names if any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)}


def may_be_missing(model: Any, name: str) -> bool:
    patterns = (*(model._keys_to_ignore_on_load_missing or ()), *map(re.escape, model._keys_to_ignore_on_save or ()))
    return any(re.search(pattern, name) for pattern in patterns)


def may_be_unused(model: Any, name: str) -> bool:
    """Whether `from_pretrained` would ignore a key without a warning, as it does with some old buffers."""
    legacy = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")
    return any(re.search(pattern, name) for pattern in (*(model._keys_to_ignore_on_load_unexpected or ()), *legacy))


def translate(model: Any, tensors: dict[str, StoredTensor], wanted: Collection[str]) -> dict[str, StoredTensor]:
    """Give stored tensors the names and shapes that they have in the model's memory, as `from_pretrained` would."""
    if all(name in wanted for name in tensors) or not _is_transformers_5():
        return tensors
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    with _users_classes(model):
        transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    known = dict.fromkeys(wanted, True)
    result: dict[str, StoredTensor] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, known)
        if pattern is None:
            result[name] = tensors[key]
        else:
            groups.setdefault(name, []).append((key, pattern))
    for name, members in groups.items():
        converter = next(each for each in converters if members[0][1] in each.source_patterns)
        result.update(_converted(model, converter, name, [(key, pattern, tensors[key]) for key, pattern in members]))
    return result


_converting = threading.Lock()


def _converted(
    model: Any, converter: Any, name: str, members: list[tuple[str, str, StoredTensor]]
) -> dict[str, StoredTensor]:
    """Describe tensors that are built from several stored ones, such as fused experts. Each is built when read."""

    def convert(read: Callable[[StoredTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        with _converting:
            instance = copy.deepcopy(converter)
            for key, pattern, tensor in members:
                instance.add_tensor(name, key, pattern, read(tensor))
            results = instance.convert(name, model=model, config=model.config)
            return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    reader = FunctionReader(lambda key: convert(read_box)[key])
    meta_tensors = convert(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    return {
        key: StoredTensor.whole(value.dtype, tuple(value.shape), reader, key) for key, value in meta_tensors.items()
    }


def to_file_layout(model: Any, whole: dict[str, torch.Tensor], tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Give some of a model's tensors the names and shapes that `save_pretrained` would. It undoes `translate`.

    `whole` has all the model's tensors, for their shapes: those of the live parameters may be a shard's.
    """
    if not _is_transformers_5():
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    with _users_classes(model):
        stand_in = copy.copy(model)
        stand_in.get_parameter = whole.__getitem__
        return dict(revert_weight_conversion(stand_in, tensors))


def _conversions_tried_on(model: Any, names: Collection[str]) -> list[Any]:
    """A model's conversions, each of which knows by `was_used()` whether it applies to any of these stored names."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    with _users_classes(model):
        transforms: list[Any] = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    for name in sorted(names, key=dot_natural_key):
        rename_source_key(name, renamings, converters)
    return transforms


def adopt_file_layout(model: Any, names: Collection[str]) -> None:
    """Make a model that was built from its config save as it would if `from_pretrained` had read these names."""
    if _is_transformers_5():
        model._weight_conversions = [each for each in _conversions_tried_on(model, names) if each.was_used()]


def adopt_prefixes(model: Any, names: Collection[str]) -> None:
    """Make a model that was built from its config save under the prefixes that it has just been loaded from.

    transformers restores one, such as `vision_model.` in LLaVA, only if it knows that the original files had it.
    """
    if not is_pretrained(model) or not _is_transformers_5() or hasattr(model, "_weight_conversions"):
        return
    from transformers.core_model_loading import PrefixChange

    kept = [each for each in _conversions_tried_on(model, names) if each.was_used() or type(each) is not PrefixChange]
    if PrefixChange in map(type, kept):
        model._weight_conversions = kept


def processor_files(processor: Any) -> dict[str, bytes]:
    """What a tokenizer or a processor saves, by each file's path within the folder."""
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def read_companions(folder: Location) -> dict[str, bytes]:
    """The files beside a transformers model's weights that serve it, its tokenizer and its processor."""
    return _read_companions(folder, _COMPANIONS) if (folder / "config.json").is_file() else {}


def _read_companions(folder: Location, patterns: Collection[str]) -> dict[str, bytes]:
    names, files = fs.listdir(folder), {}
    patterns = [*patterns, *_files_named_by_configs(folder, names)]
    for name in sorted({name for pattern in patterns for name in fnmatch.filter(names, pattern)}):
        if (folder / name).is_file():
            files[name] = fs.read_bytes(folder / name, 1 << 28)
        elif (folder / name).is_dir():  # Further chat templates and tokenizers have folders of their own.
            inner = _read_companions(folder / name, _COMPANIONS)
            files |= {f"{name}/{inner_name}": data for inner_name, data in inner.items()}
    return files


def _files_named_by_configs(folder: Location, names: list[str]) -> Iterator[str]:
    """Patterns for the code of custom classes, and for the vocabulary files that the tokenizer's class declares."""
    for name in fnmatch.filter(names, "*config.json"):
        with suppress(CheckpointError, ImportError):  # A file is still copied if it cannot be understood.
            settings = read_object(folder / name)
            if settings.get("auto_map"):
                yield "*.py"
            if class_name := settings.get("tokenizer_class"):
                import transformers

                yield from getattr(getattr(transformers, str(class_name), None), "vocab_files_names", {}).values()
