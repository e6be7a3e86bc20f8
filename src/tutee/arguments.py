"""Refusing arguments of the wrong type in the Python API. Those that stand for settings are checked as settings."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

from tutee.system.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(name := os.fspath(value), str) and "\0" not in name


def _are_paths(value: Any) -> bool:
    several = isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
    return all(map(_is_path, value)) if several else _is_path(value)


def _are_names(value: Any) -> bool:
    return _are_paths(value) and all(isinstance(name, str) for name in (value if isinstance(value, Iterable) else [0]))


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


_KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "a path or a name": (_is_path, "model run out report table record against config path"),
    "text": (lambda value: isinstance(value, str), "recipe task format backbone"),
    "a name or a list of names": (_are_names, "probe only"),
    "a path, a name or a list of them": (_are_paths, "several"),
    "a dict with text as keys": (_is_table, "settings tolerances"),
    "a number": (lambda value: isinstance(value, Real), "max_pixels lr layer_decay"),
    "True or False": (lambda value: isinstance(value, bool), "overwrite"),
    "a whole number": (lambda value: isinstance(value, Integral), "steps epochs batch_size"),
    "a name or a subclass of tutee.Method": (lambda value: isinstance(value, str | type), "method"),
}
_WANTED = {name: (kind, fits) for kind, (fits, names) in _KINDS.items() for name in names.split()}
_BY_KEYWORD = ("config", "recipe", "overwrite")
"""Of a function's further options, those that are not settings."""


def checking_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*given: Arguments.args, **named: Arguments.kwargs) -> Result:
        arguments = signature.bind(*given, **named).arguments | {n: named[n] for n in _BY_KEYWORD if n in named}
        for name, value in arguments.items():
            parameter = signature.parameters.get(name)
            if name not in _WANTED or (value is None and (parameter is None or parameter.default is None)):
                continue
            several = parameter and "Sequence" in str(parameter.annotation) and _WANTED[name][1] is _is_path
            kind, fits = _WANTED["several" if several else name]
            if not fits(value):
                raise InputError(f"{name} must be {kind}, not {value!r:.60}")
        return function(*given, **named)

    return checked
