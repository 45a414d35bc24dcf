"""Plugins by name: "zero3", or with options, "zero3:max_norm=1.0,precision=bf16"."""

import ast
import difflib
import inspect
import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import Any, TypeVar, overload

from booster.plugins.base import Plugin

ENTRY_POINT_GROUP = "booster.plugins"

Factory = Callable[..., Plugin]
F = TypeVar("F", bound=Factory)


class _BuiltIn:
    """One of Booster's own plugins. It is imported when it is first used, as some take as long as torch to import."""

    def __init__(self, path: str, *args: Any, **options: Any) -> None:
        self._path, self._args, self._options = path, args, options

    def load(self) -> Factory:
        plugin: Factory = resolve_name(f"booster.plugins.{self._path}")
        return partial(plugin, *self._args, **self._options) if self._args or self._options else plugin


_factories: dict[str, Factory | _BuiltIn] = {
    "single": _BuiltIn("single:SingleDevicePlugin"),
    "ddp": _BuiltIn("ddp:TorchDDPPlugin"),
    "zero1": _BuiltIn("zero:LowLevelZeroPlugin", 1),
    "zero2": _BuiltIn("zero:LowLevelZeroPlugin", 2),
    "zero3": _BuiltIn("fsdp:TorchFSDPPlugin"),
    "fsdp": _BuiltIn("fsdp:TorchFSDPPlugin"),
    "deepspeed": _BuiltIn("deepspeed:DeepSpeedPlugin"),
    "gemini": _BuiltIn("gemini:GeminiPlugin"),
    "gemini_auto": _BuiltIn("gemini:GeminiPlugin", placement_policy="auto"),
    "hybrid": _BuiltIn("hybrid:HybridParallelPlugin"),
    "moe": _BuiltIn("hybrid:MoeHybridParallelPlugin"),
}


def _fold(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).lower()


def _find(name: str, among: Iterable[str]) -> str | None:
    return next((each for each in among if _fold(each) == _fold(name)), None)


def _unknown(what: str, name: str, valid: Iterable[str]) -> ValueError:
    folded = {_fold(each): each for each in valid}
    nearest = difflib.get_close_matches(_fold(name), folded, n=1, cutoff=0.5)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    return ValueError(f"Unknown {what} {name!r}.{hint} Valid: {', '.join(sorted(folded.values())) or 'none'}.")


@overload
def register_plugin(name: str, factory: F, *, replace: bool = False) -> F: ...


@overload
def register_plugin(name: str, *, replace: bool = False) -> Callable[[F], F]: ...


def register_plugin(name: str, factory: Any = None, *, replace: bool = False) -> Any:
    """Give a plugin class, or a function that returns a plugin, a name. It also works as a decorator."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]*[^\W_][\w.-]*", name):
        raise ValueError(f"{name!r} cannot be a plugin's name. Use letters, digits, '-', '_' and '.'.")
    if factory is None:
        return partial(register_plugin, name, replace=replace)
    if not callable(factory):
        raise TypeError(f"register_plugin takes a plugin's class or a function, not a {type(factory).__name__}.")
    taken = _find(name, _factories)
    if taken is not None and not replace and _factory(taken) is not factory:
        raise ValueError(f"A plugin named {taken!r} exists. Choose another name, or pass replace=True.")
    _factories[taken or name] = factory
    return factory


def _installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def plugin_names() -> list[str]:
    """The names that `get_plugin` knows, those of installed packages included."""
    return sorted({_fold(name): name for name in (*_installed(), *_factories)}.values())


def _factory(name: str) -> Factory:
    if (known := _find(name, _factories)) is not None:
        registered = _factories[known]
        return registered.load() if isinstance(registered, _BuiltIn) else registered
    installed = _installed()
    if (known := _find(name, installed)) is None:
        raise _unknown("plugin", name, plugin_names())
    try:
        factory: Factory = installed[known].load()
    except Exception as error:
        raise ImportError(
            f"The plugin {known!r} ({installed[known].value}) is installed but fails to load: {error}"
        ) from error
    return factory


def describe_plugins() -> dict[str, dict[str, Any]]:
    """Each plugin's options with their defaults, and whether it can be built here."""
    plugins: dict[str, dict[str, Any]] = {}
    for name in plugin_names():
        entry: dict[str, Any] = {"available": True, "problem": None, "options": {}}
        plugins[name] = entry
        try:
            parameters = inspect.signature(_factory(name)).parameters.values()
            entry["options"] = {p.name: None if p.default is p.empty else repr(p.default) for p in parameters}
            if None not in entry["options"].values():
                get_plugin(name)
        except ImportError as error:
            entry.update(available=False, problem=str(error))
    return plugins


def get_plugin(name: str, **options: Any) -> Plugin:
    """Build a plugin from its name, which may carry options. Case, `-` and `_` do not matter."""
    name, _, text = name.partition(":")
    factory = _factory(name.strip())
    parameters = inspect.signature(factory).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    # ColossalAI's options are accepted, but not advertised.
    unlisted = getattr(getattr(getattr(factory, "func", factory), "__init__", None), "more_options", ())
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    arguments: dict[str, Any] = {}
    for key, value in (*_parse_options(text), *options.items()):
        option = _find(key, [*named, *unlisted])
        if option is None and not open_ended:
            raise _unknown(f"{name.strip()} option", key, named)
        option = option or key.replace("-", "_")
        if option in arguments:
            raise ValueError(f"The option {option} is given twice. Keep one.")
        arguments[option] = value
    plugin = factory(**arguments)
    if not isinstance(plugin, Plugin):
        raise TypeError(
            f"The plugin {name!r} gave a {type(plugin).__name__}, which does not extend booster.plugins.Plugin."
        )
    return plugin


def _parse_options(text: str) -> list[tuple[str, Any]]:
    options = []
    for item in filter(str.strip, re.split(r",(?![^\[]*\]|[^{]*\})", text)):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not key or (equals and not value):
            raise ValueError(f"Cannot read the plugin option {item.strip()!r}. Write 'name:option=value,option=value'.")
        options.append((key, _parse_value(value) if equals else True))
    return options


_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None, "null": None}


def _parse_value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.startswith("[") and text.endswith("]"):
        return [_parse_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    if power := re.fullmatch(r"(\d{1,3})\*\*(\d{1,3})", text):
        return int(power[1]) ** int(power[2])
    for convert in (int, float, ast.literal_eval, json.loads):
        try:
            return convert(text)
        except (ValueError, SyntaxError):
            continue
    return text
