"""Networks that the user gives as an nn.Module or as package.module:function, turned into names.

Only the arguments of a verb pass through here. Settings and stored files do not, so nothing in them is ever imported.
"""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tutee.nets.backbones import own_makers
from tutee.nets.backbones.own_makers import Maker
from tutee.system.errors import InputError, first_line
from tutee.system.tensor_files import checksum

_FUNCTION = re.compile(r"(?:(?P<model>.+)@)?(?P<module>[A-Za-z_][\w.]*):(?P<function>[A-Za-z_]\w*)")
_MODEL_OPTIONS = ("init", "teacher", "baseline")

GIVEN_WEIGHTS: dict[str, dict[str, Tensor]] = {}
"""The weights of the networks that were given as models, by name."""


def architecture_name(given: Any) -> Any:
    """Return the name of a network that is given as `backbone`. Any other value is returned as it is."""
    maker = _maker(given)
    return own_makers.register(maker) if maker else given


def model_name(given: Any) -> Any:
    """The same for a network that is given with its weights. MODEL@package.module:function gives a model's code."""
    if isinstance(given, list | tuple):
        return list(map(model_name, given))
    if isinstance(given, str) and (found := _function_in(given)) and found["model"]:
        architecture = architecture_name(given.rpartition("@")[2])
        return f"{found['model']}@{architecture}" if os.path.isfile(found["model"]) else found["model"]
    maker = _maker(given)
    if maker is None:
        return given

    architecture = own_makers.register(maker)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # A function that leaves weights random gives the same ones each time.
        state = maker.backbone({}).state_dict()
    name = f"{architecture}@{checksum(state):08x}"
    GIVEN_WEIGHTS[name] = state
    return name


def with_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a verb's options, with a name in place of each network."""
    named = dict(options)
    for option in _MODEL_OPTIONS:
        if option in named:
            named[option] = model_name(named[option])
    if "backbone" in named:  # It comes last, so that new backbones start from its weights and not from a twin's.
        named["backbone"] = architecture_name(named["backbone"])
    return named


def _function_in(text: str) -> re.Match[str] | None:
    return None if os.path.exists(text) else _FUNCTION.fullmatch(text)


def _maker(given: Any) -> Maker | None:
    if isinstance(given, nn.Module):
        return own_makers.copying(given)
    found = _function_in(given) if isinstance(given, str) else None
    if not found or found["model"]:
        return None
    if os.getcwd() not in sys.path:  # As `python -m` has it.
        sys.path.append(os.getcwd())
    try:
        function = getattr(importlib.import_module(found["module"]), found["function"])
    except Exception as error:  # The user's module may fail in any way.
        raise InputError(f"{given} cannot be imported: {type(error).__name__}: {first_line(error)}") from None
    if isinstance(function, nn.Module):
        return own_makers.copying(function)
    return Maker(given, function)


@contextlib.contextmanager
def forgetting_weights() -> Iterator[None]:
    """Around a verb. A program that gives a network at every epoch would otherwise keep all of those weights."""
    before = set(GIVEN_WEIGHTS)
    for maker in own_makers.GIVEN.values():
        maker.is_in_use = False
    try:
        yield
    finally:
        for name in GIVEN_WEIGHTS.keys() - before:
            del GIVEN_WEIGHTS[name]


class GivenNetworks:
    """The networks that have been given, in a form that travels to the processes of other ranks."""

    def __init__(self) -> None:
        self._weights = dict(GIVEN_WEIGHTS)
        self._makers = {name: maker for name, maker in own_makers.GIVEN.items() if maker.is_in_use}

    def install(self) -> None:
        own_makers.GIVEN.update(self._makers)
        GIVEN_WEIGHTS.update(self._weights)
