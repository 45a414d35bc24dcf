"""A user's DeepSpeed config: what it asks of Booster, and what of it goes on to DeepSpeed."""

import copy
import difflib
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

T = TypeVar("T")
Source = Mapping[str, Any] | str | os.PathLike[str] | None

_PASSED_ON = """zero_optimization data_types communication_data_type prescale_gradients gradient_predivide_factor
    disable_allgather steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level
    comms_logger flops_profiler timers monitor_config tensorboard wandb csv_monitor comet
    activation_checkpointing""".split()
_READ_HERE = """bf16 bfloat16 fp16 torch_autocast gradient_clipping optimizer scheduler train_batch_size
    train_micro_batch_size_per_gpu gradient_accumulation_steps zero_allow_untested_optimizer
    zero_force_ds_cpu_optimizer managed_gradient_accumulation""".split()
_UNSUPPORTED = """amp sparse_gradients sparse_attention pipeline tensor_parallel expert_parallel
    sequence_parallel_size hybrid_engine compile autotuning elasticity curriculum_learning
    data_efficiency progressive_layer_drop eigenvalue compression_training quantize_training
    weight_quantization quantization""".split()
_UNSAVABLE = {
    "zero_optimization": """zenflow reflow zero_quantized_weights zero_quantized_nontrainable_weights
        zero_quantized_gradients zeropp_loco_param mics_hierarchical_params_gather legacy_stage1""".split(),
    "zero_optimization.offload_optimizer": ["super_offload"],
    "bf16": ["bf16_master_weights_and_grads", "bf16_optimizer_states"],
    "data_types": ["param_dtype", "buffer_dtype", "keep_in_fp32_modules"],
}
_TEXTS = ("_name", "_path", "project", "team", "group", "workspace")
_WORDS = {"true": True, "false": False, "null": None}


class Config:
    """A value of "auto" counts as absent: Booster's own setting, or DeepSpeed's default, then holds."""

    def __init__(self, source: Source) -> None:
        self.name = "the DeepSpeed config"
        if isinstance(source, str) and source.lstrip().startswith("{"):
            source = self._parse(source)
        elif isinstance(source, str | os.PathLike):
            self.name += f" {os.fspath(source)}"
            source = self._read(Path(source).expanduser())
        if not isinstance(source, Mapping | None):
            raise ValueError(f"{self.name} must be a dict, or a JSON file that holds an object, not {source!r:.60}.")
        self._values: dict[str, Any] = _definite(source or {})
        if "bfloat16" in self._values:
            self._values.setdefault("bf16", self._values.pop("bfloat16"))
        if self._values.get("zero_optimization") is True:
            self._values["zero_optimization"] = {"stage": 1}
        self._check_keys()
        self._refuse_unsupported()

    def _read(self, path: Path) -> Any:
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ValueError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from error
        return self._parse(data.decode(json.detect_encoding(data), "replace"))

    def _parse(self, text: str) -> Any:
        import hjson  # as DeepSpeed does, which allows comments and trailing commas

        def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            keys = [key for key, _ in pairs if not _is_comment(key)]
            if twice := next((key for key in keys if keys.count(key) > 1), None):
                raise ValueError(f"it has the key {twice!r} twice")
            return dict(pairs)

        try:
            if not text.strip():
                raise ValueError("it is empty")
            return hjson.loads(text.replace("\r\n", "\n").replace("\r", "\n"), object_pairs_hook=unique)
        except (ValueError, IndexError, RecursionError) as error:
            raise ValueError(f"Cannot read {self.name}: {error}. It must be a JSON object.") from error

    def get(self, path: str, kind: Any = object) -> Any:
        """The value under a dotted path, or None."""
        value: Any = self._values
        for key in path.split("."):
            if not isinstance(value, dict):
                raise ValueError(f"In {self.name}, what holds {path} must be an object, not {value!r}.")
            if (value := value.get(key)) is None:
                return None
        if not isinstance(value, kind) and not (kind is bool and value in (0, 1)):
            expected = {bool: "true or false", dict: "an object", str: "a string"}.get(kind, "a number")
            raise ValueError(f'In {self.name}, {path} must be {expected} or "auto", not {value!r}.')
        return value

    def agreed(self, option: str, ours: T | None, path: str, theirs: T | None) -> T | None:
        """The value of a setting that Booster and the config can both make."""
        if ours is not None and theirs is not None and ours != theirs:
            raise ValueError(
                f"{option} conflicts with {path}={json.dumps(self.get(path))} in {self.name}. Change one, or set "
                f'{path} to "auto".'
            )
        return theirs if ours is None else ours

    def _check_keys(self) -> None:
        known = [*_PASSED_ON, *_READ_HERE, *_UNSUPPORTED]
        for key in self._values.keys() - known:
            if nearest := difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.85):
                raise ValueError(f"{self.name} has the unknown key {key!r}. Did you mean {nearest[0]!r}?")
            warnings.warn(f"{key!r} in {self.name} has no effect under Booster.", stacklevel=5)

    def _refuse_unsupported(self) -> None:
        def refuse(path: str, why: str) -> None:
            raise ValueError(f"{path}={json.dumps(self.get(path))} in {self.name} is not supported: {why}.")

        for key in _UNSUPPORTED:
            if _is_on(self.get(key)):
                refuse(key, "Booster runs only DeepSpeed's ZeRO. Remove it")
        for path in (f"{section}.{key}" for section, keys in _UNSAVABLE.items() for key in keys):
            if _is_on(self.get(path)):
                refuse(path, "Booster could not save and restore that state exactly. Remove it")
        for path in ("zero_hpz_partition_size", "mics_shard_size", "offload_optimizer.ratio"):
            if self.get(path := f"zero_optimization.{path}") not in (None, 1, -1) and not (
                self.get(path) == 0 and "hpz" in path
            ):
                refuse(path, "Booster could not save state that is divided that way. Remove it")
        for path in ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"):
            if self.get(path) not in (None, "none", "cpu"):
                refuse(path, "Booster can save state only from memory. Use \"cpu\", or the plugin 'gemini' for a disk")
        if self.get("zero_optimization.stage", int) not in (None, 1, 2, 3):
            refuse("zero_optimization.stage", "the stages are 1, 2 and 3. Without ZeRO, use the plugin 'ddp'")
        if self.get("scheduler.params", dict):
            refuse(
                "scheduler",
                "the training loop steps the scheduler, so that it is saved with the run. Remove the section, and "
                f"build deepspeed.runtime.lr_schedules.{self.get('scheduler.type')}(optimizer, ...) or one of torch's",
            )
        if self.get("scheduler"):
            warnings.warn(f"'scheduler' in {self.name} has no effect: the script's own scheduler counts.", stacklevel=5)

    def offload(self, what: str) -> tuple[str, bool | None]:
        """The key that says whether "optimizer" state or "param"s go to the host, and its answer."""
        path = f"zero_optimization.offload_{what}.device"
        if (device := self.get(path)) is not None:
            return path, device == "cpu"
        path = {"optimizer": "zero_optimization.cpu_offload", "param": "zero_optimization.cpu_offload_param"}[what]
        return path, self.get(path, bool)

    def precision(self, option: str, ours: torch.dtype | None) -> torch.dtype | None:
        for key, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
            enabled = self.get(f"{key}.enabled", bool)
            if not self.agreed(option, ours and ours == dtype, f"{key}.enabled", enabled):
                continue
            ours, option = dtype, f"{key}.enabled=true"
        if self.get("torch_autocast.enabled", bool):
            raise ValueError(f"Remove torch_autocast from {self.name}: Booster(mixed_precision=...) autocasts.")
        return ours

    def accumulation(self, ranks: int, batch_size: int | None) -> tuple[str, int] | None:
        """The key that fixes the number of backward passes in a step, and that number. Checks the batch sizes."""
        keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        total, micro, passes = sizes = [self.get(key, int) for key in keys]
        if bad := next((key for key, size in zip(keys, sizes, strict=True) if size is not None and size < 1), None):
            raise ValueError(f"In {self.name}, {bad} must be 1 or more.")
        micro = self.agreed(f"The data loader's batch_size={batch_size}", batch_size, keys[1], micro)
        if total and (
            total % (ranks * (micro or 1) * (passes or 1)) or (micro and passes and total > ranks * micro * passes)
        ):
            raise ValueError(
                f"train_batch_size={total} in {self.name} conflicts with {ranks} ranks, a batch size of "
                f"{micro or 'any'} and gradient_accumulation_steps={passes or 'any'}: it must be their product. Change "
                'it, or set it to "auto".'
            )
        if passes:
            return keys[2], passes
        return (keys[0], total // (ranks * micro)) if total and micro else None

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """The script's optimizer is the one that trains, so a description of another would be silently ignored."""
        ours = type(optimizer).__name__
        if (kind := self.get("optimizer.type", str)) is not None:
            self.agreed(f"The optimizer {ours}", _family(ours), "optimizer.type", _family(kind))
        for key, value in (self.get("optimizer.params", dict) or {}).items():
            # One group that agrees is enough: biases often have a group of their own, without decay.
            values = [group.get(f"initial_{key}", group[key]) for group in optimizer.param_groups if key in group]
            values = [
                _plain(each) for each in (*values, *([optimizer.defaults[key]] if key in optimizer.defaults else []))
            ]
            if values and _plain(value) not in values:
                self.agreed(f"The optimizer's {key}={values[0]}", values[0], f"optimizer.params.{key}", _plain(value))
            elif not values:
                warnings.warn(f"optimizer.params.{key} in {self.name} has no effect on {ours}.", stacklevel=5)

    def for_engine(self, stage: int, offload: dict[str, bool], bf16: bool, elements: int) -> dict[str, Any]:
        config = copy.deepcopy({key: self._values[key] for key in _PASSED_ON if key in self._values})
        zero = config["zero_optimization"] = {**(config.get("zero_optimization") or {}), "stage": stage}
        for key in ("cpu_offload", "cpu_offload_param", "cpu_offload_params", "cpu_offload_use_pin_memory"):
            zero.pop(key, None)
        for what, wanted in offload.items():
            section = zero.pop(f"offload_{what}", None) or {}
            if wanted:
                zero[f"offload_{what}"] = {**section, "device": "cpu"}
        for key in ("stage3_module_granularity_threshold", "module_granularity_threshold"):
            if zero.pop(key, 0):  # it can make leaves of modules whose gradients DeepSpeed then never reduces
                warnings.warn(f"{key} in {self.name} has no effect under Booster.", stacklevel=5)
        zero.setdefault("reduce_bucket_size", max(1, min(elements, 500_000_000)))  # DeepSpeed allocates all of it
        # Its timer of throughput synchronises the device twice a step, and reports only with `steps_per_print`.
        config.setdefault("timers", {"throughput": {"enabled": "steps_per_print" in config}})
        types = config["data_types"] = {**(config.get("data_types") or {}), "keep_in_fp32_modules": []}
        if stage == 1:  # it reduces after the backward pass, so that ranks may use different parameters
            for section, key in ((zero, "overlap_comm"), (types, "grad_accum_dtype")):
                if (value := section.pop(key, None)) and (key == "overlap_comm" or (value == "fp32" and not bf16)):
                    warnings.warn(f"{key} in {self.name} has no effect under stage 1.", stacklevel=5)
                elif value and value != ("bf16" if bf16 else "fp32"):
                    raise ValueError(f"data_types.grad_accum_dtype in {self.name} needs stage 2 or 3.")
        return config | {
            "bf16": {"enabled": bf16},
            # The loop decides when to step, and Booster clips. DeepSpeed would clip to 1 unless told not to.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }


def _is_comment(key: str) -> bool:
    return key.lower().startswith(("_", "#", "//", "$", "comment"))


def _definite(value: Any) -> Any:
    """Without "auto", nulls and comment keys, and with numbers and booleans that were typed as strings converted."""
    if isinstance(value, Mapping):
        items = ((str(key), item if str(key).endswith(_TEXTS) else _definite(item)) for key, item in value.items())
        return {key: item for key, item in items if item is not None and not _is_comment(key)}
    if isinstance(value, list | tuple):
        items_in_order = [_definite(item) for item in value]
        return None if None in items_in_order else items_in_order
    if isinstance(value, str):
        if (word := value.strip().lower()) in _WORDS or word == "auto":
            return _WORDS.get(word)
        try:
            value = float(word)
        except ValueError:
            return word if word in ("cpu", "nvme", "none") else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_on(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value["enabled"]) if "enabled" in value else any(map(_is_on, value.values()))
    return value is True or (bool(value) and value != 1)


def _family(optimizer_name: str) -> str:
    """DeepSpeed's "Adam" decays weights as AdamW does, so the two count as one."""
    name = optimizer_name.lower().removeprefix("deepspeedcpu").removeprefix("fused").removeprefix("hybrid")
    return "adam" if name == "adamw" else name


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return float(f"{float(value):.6g}") if isinstance(value, int | float | torch.Tensor) else value
