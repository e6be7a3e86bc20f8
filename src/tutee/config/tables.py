"""Settings as sparse nested tables: reading them from files and options, checking them, and layering them.

A layer is such a table from one source, such as a recipe, a file or the command line. It holds only what that source
gave.
"""

import copy
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tomli_w
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from tutee.config.presets import PRESETS
from tutee.config.settings import Section, Settings
from tutee.system.errors import InputError, unknown
from tutee.system.migrations import SETTINGS
from tutee.system.text import read_text
from tutee.system.urls import without_secrets

Table = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)

# The command line's options, and the settings they stand for.
OPTIONS = {
    "method": "method.name",
    "backbone": "backbone.name",
    "init": "backbone.init",
    "teacher": "teacher.model",
    "data": "data.train",
    "val": "data.val",
    "layout": "data.layout",
    "labels": "data.labels",
    "masks": "data.masks",
    "ignore": "data.ignore",
    "exclude": "data.exclude",
    "frame_rate": "data.frame_rate",
    "epochs": "train.epochs",
    "steps": "train.steps",
    "time": "train.time",
    "baseline": "monitor.baselines",
    "batch_size": "train.batch_size",
    "seed": "train.seed",
    "image_size": "views.size",
    "lr": "optimizer.lr",
    "micro_batch_size": "runtime.micro_batch_size",
    "workers": "runtime.workers",
    "device": "runtime.device",
    "precision": "runtime.precision",
    "compile": "runtime.compile",
    "fast": "runtime.fast",
    "devices": "runtime.devices",
    "plan": "runtime.plan",
    "stages": "runtime.stages",
    "schedule": "runtime.schedule",
    "checkpoint_every": "checkpoint.every",
    "eval_every": "monitor.eval_every",
    "stop_on_collapse": "monitor.stop_on_collapse",
    "wandb": "monitor.wandb",
}

SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Settings.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}

LENGTHS = ("epochs", "steps", "time")
"""The three ways to give a run's length, as keys of `train`."""
_HELD_OUT = ("val", "val_share")

# Each method has options of its own, so these are not known here.
_KNOWN = ["method.name", *(f"{section}.{name}" for section, model in SECTIONS.items() for name in model.model_fields)]
_MAY_BE_ADDRESSES = {
    OPTIONS[name] for name in ("data", "val", "masks", "labels", "exclude", "init", "teacher", "baseline")
}

# TOML cannot hold the bytes of a path that are not UTF-8, so private-use characters stand in for them.
_TO_STAND_INS = {0xDC00 + byte: 0x10FE00 + byte for byte in range(0x80, 0x100)}
_FROM_STAND_INS = {stand_in: escaped for escaped, stand_in in _TO_STAND_INS.items()}


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """Return a nested table as {"section.key": value}."""
    flat: Table = {}
    for name, value in table.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def nest(flat: Mapping[str, Any]) -> Table:
    """Return {"section.key": value} as a nested table."""
    table: Table = {}
    for path, value in flat.items():
        for name in reversed(path.split(".")):
            value = {name: value}
        table = _overlay(table, value)
    return table


def _overlay(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Table:
    merged = copy.deepcopy(dict(lower))
    for name, value in upper.items():
        if isinstance(value, Mapping) and isinstance(merged.get(name), Mapping):
            merged[name] = _overlay(merged[name], value)
        else:
            merged[name] = copy.deepcopy(value)
    return merged


def _without(section: Mapping[str, Any], names: Iterable[str]) -> Table:
    return {name: value for name, value in section.items() if name not in names}


def merge(*layers: Mapping[str, Any]) -> Table:
    """Lay tables over one another, so that later ones win.

    Epochs, steps and time are three spellings of one setting, so each replaces all three. The same holds for held-out
    images and a held-out share. A layer that names another method drops the earlier method's options.
    """
    merged: Table = {}
    for layer in layers:
        if any(name in layer.get("train", ()) for name in LENGTHS):
            merged["train"] = _without(merged.get("train", {}), LENGTHS)

        earlier_method = merged.get("method", {}).get("name")
        method = layer.get("method", {}).get("name", earlier_method)
        if earlier_method and method != earlier_method:
            del merged["method"]

        if any(layer.get("data", {}).get(name) for name in _HELD_OUT):
            merged["data"] = _without(merged.get("data", {}), _HELD_OUT)

        merged = _overlay(merged, layer)
    return merged


def read_toml(path: Path) -> Table:
    """Read a TOML file, in any of the encodings and line endings that editors save."""
    text = re.sub(r"\r\n?", "\n", read_text(path).content)
    try:
        return tomllib.loads(text.translate(_FROM_STAND_INS))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def read_config(path: Path) -> Table:
    """Read the file that `--config` names. A run's own config.toml has a version, and is brought up to date."""
    table = read_toml(path)
    if "format" not in table:
        return table
    return SETTINGS.upgrade(table, path, "correct it, or remove its `format` line")


def toml_bytes(table: Table) -> bytes:
    return tomli_w.dumps(table).translate(_TO_STAND_INS).encode()


def parse_assignments(assignments: Iterable[str]) -> Table:
    """Turn `section.key=value` strings into {"section.key": value}."""
    flat: Table = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or not name.strip():
            raise InputError(f"expected section.key=value, not '{assignment}'")
        flat[name.strip()] = _parse_value(text.strip())
    return flat


def _parse_value(text: str) -> Any:
    """A value is TOML if it parses as such, and text otherwise. Python's True and False count too."""
    if text in ("True", "False"):
        return text == "True"
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _invalid(prefix: str, error: ValidationError) -> InputError:
    """Put pydantic's first complaint in one line. `prefix` names what was validated, and is empty for all settings."""
    problem = error.errors()[0]
    location = problem["loc"][:2]
    if prefix:
        location = (prefix, *problem["loc"][:1])
    subject = ".".join(part for part in location if isinstance(part, str) and part)
    if not isinstance(problem["input"], dict):
        subject += f" = {problem['input']!r}"
    reason = problem["msg"].removeprefix("Value error, ")
    return InputError(f"{subject}: {reason[0].lower()}{reason[1:]}")


def validate(model: type[Model], table: Mapping[str, Any], section: str = "") -> Model:
    """Build `model` from a table, or refuse it in one line that names the setting within `section`."""
    prefix = f"{section}." if section else ""
    for name in table:
        if name not in model.model_fields:
            raise unknown("setting", prefix + name, [prefix + known for known in model.model_fields])
    try:
        return model.model_validate(table)
    except ValidationError as error:
        raise _invalid(section, error) from None


def checked(layer: Mapping[str, Any]) -> Table:
    """Return a layer with each value in its proper type, so that defaults can be sized from it.

    Unknown settings and bad values are refused. Values of None are dropped, secrets are taken out of addresses, and a
    preset of the views is spelt out.
    """
    if "format" in layer:
        layer = SETTINGS.upgrade(layer, "the table of settings", "correct it, or leave out its `format`")

    typed: Table = {}
    for section, values in layer.items():
        if section == "format":
            continue
        if not isinstance(values, Mapping):
            raise _outside_a_section(section)
        section_table = _checked_section(section, values)
        if section_table:
            typed[section] = section_table

    if "preset" in typed.get("views", ()):
        typed["views"] = PRESETS[typed["views"]["preset"]] | typed["views"]

    lengths = [name for name in LENGTHS if name in typed.get("train", ())]
    if len(lengths) > 1:
        raise InputError(f"give the run's length as {lengths[0]} or as {lengths[1]}, not both")
    return typed


def _outside_a_section(name: str) -> InputError:
    """The error for a setting such as `lr` that was given without its section."""
    candidates = [setting for setting in _KNOWN if setting.endswith(f".{name}")]
    if name in OPTIONS:
        candidates.insert(0, OPTIONS[name])
    if candidates:
        return InputError(f"unknown setting '{name}'; did you mean '{candidates[0]}'?")
    return unknown("setting", name, _KNOWN)


def _checked_section(section: str, values: Mapping[str, Any]) -> Table:
    typed = {}
    for name, value in values.items():
        if f"{section}.{name}" in _MAY_BE_ADDRESSES:
            value = _without_secrets(value)
        if section != "method":  # A method checks its own options, once it is known which one runs.
            value = _checked_value(section, name, value)
        if value is not None:
            typed[name] = value
    return typed


def _without_secrets(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    return without_secrets(value)


def _checked_value(section: str, name: str, value: Any) -> Any:
    setting = f"{section}.{name}"
    if setting not in _KNOWN:
        raise unknown("setting", setting, _KNOWN)
    field = SECTIONS[section].model_fields[name]
    # Annotated needs a second argument, and a field may have no constraints.
    annotation: Any = Annotated[field.annotation, *field.metadata, None]
    try:
        return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as error:
        raise _invalid(setting, error) from None


def _plain(value: Any) -> Any:
    """Return a value as TOML would give it, with text for paths and lists for tuples."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def from_settings(settings: Mapping[str, Any]) -> Table:
    """Return the checked layer for {"section.key": value} settings."""
    return checked(nest({name: _plain(value) for name, value in settings.items()}))


def from_options(options: Mapping[str, Any]) -> Table:
    """Return the checked layer for the command line's options, by name. An option that is None was not given."""
    for option in options:
        if option not in OPTIONS:
            raise unknown("option", option, [*OPTIONS, "recipe", "config", "settings"])
    settings = {OPTIONS[option]: value for option, value in options.items() if value is not None}

    share = _held_out_share(settings.get("data.val"))
    if share is not None:
        del settings["data.val"]
        settings["data.val_share"] = share

    for option, setting in OPTIONS.items():
        if setting in settings:
            _check_option(option, setting, settings[setting])
    return from_settings(settings)


def _held_out_share(val: Any) -> float | None:
    """Return the share that `--val` gives as 0.2, "0,2" or "20%", or None if it names images."""
    if isinstance(val, list | tuple) and len(val) == 1:
        val = val[0]
    match = re.fullmatch(r"(-?\d*[.,]?\d+)(%?)", str(val))
    if not match or os.path.exists(str(val)):
        return None

    number, percent_sign = match.groups()
    share = float(number.replace(",", "."))
    if percent_sign:
        share /= 100
    if not 0 < share < 1:
        raise InputError(f"--val takes images, or the share to hold out, such as 0.2; not {share:g}")
    return share


def _check_option(option: str, setting: str, value: Any) -> None:
    """Check one value alone, so that its error can name the option where the setting has another name."""
    try:
        from_settings({setting: value})
    except InputError as error:
        if option in setting:
            raise
        raise InputError(f"{error} ({option})") from None
