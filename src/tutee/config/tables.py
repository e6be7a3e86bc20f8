"""Settings as sparse nested tables: reading them from files and options, checking them, and layering them."""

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
from tutee.config.settings import ADDED, FORMAT, Section, Settings
from tutee.system.errors import InputError, unknown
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
    **{name: f"data.{name}" for name in ("val", "layout", "labels", "masks", "ignore", "exclude")},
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
    **{name: f"runtime.{name}" for name in ("devices", "plan", "stages", "schedule")},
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
_MAY_BE_ADDRESSES = {
    OPTIONS[name] for name in ("data", "val", "masks", "labels", "exclude", "init", "teacher", "baseline")
}
# TOML cannot hold the bytes of a path that are not UTF-8, so private-use characters stand in for them.
_STAND_INS = {0xDC00 + byte: 0x10FE00 + byte for byte in range(0x80, 0x100)}


def migrated(stored: Table) -> Table:
    """Stored settings in today's format."""
    if stored.get("format") != 1:
        return stored
    table = copy.deepcopy(stored) | {"format": 2}
    if isinstance(data := table.get("data"), dict):
        data.pop("rules", None)  # It chose among the rules for finding images. A run's own list does that now.
    if isinstance(method := table.get("method"), dict) and isinstance(code := method.get("code"), dict):
        method["code"] = {"labels": [], "ignored_labels": [], "instances": False} | code
    return table


def with_added(stored: Table, options: type[Section]) -> Table:
    """A run's stored settings, with those added since at the values that leave the run as it was."""
    added = {
        name: {key: field.default for key, field in model.model_fields.items() if ADDED in field.metadata}
        for name, model in (SECTIONS | {"method": options}).items()
    }
    return _overlay(added, stored)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """A nested table as {"section.key": value}."""
    flat: Table = {}
    for name, value in table.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def nest(flat: Mapping[str, Any]) -> Table:
    """The inverse of `flatten`."""
    table: Table = {}
    for path, value in flat.items():
        for name in reversed(path.split(".")):
            value = {name: value}
        table = _overlay(table, value)
    return table


def _overlay(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Table:
    merged = copy.deepcopy(dict(lower))
    for name, value in upper.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = _overlay(merged[name], value) if both else copy.deepcopy(value)
    return merged


def merge(*layers: Mapping[str, Any]) -> Table:
    """Later layers win. Epochs, steps and time are three spellings of one setting, so each replaces all.

    The same holds for held-out images and a held-out share.
    """
    merged: Table = {}
    for layer in layers:
        if set(LENGTHS) & set(layer.get("train", ())):
            merged["train"] = {k: v for k, v in merged.get("train", {}).items() if k not in LENGTHS}
        method = merged.get("method", {}).get("name")
        if method and layer.get("method", {}).get("name", method) != method:
            del merged["method"]  # Those were another method's options.
        if layer.get("data", {}).get("val") or layer.get("data", {}).get("val_share"):
            merged["data"] = {k: v for k, v in merged.get("data", {}).items() if k not in ("val", "val_share")}
        merged = _overlay(merged, layer)
    return merged


def read_toml(path: Path) -> Table:
    """A settings file, in the encodings that editors save."""
    try:
        text = re.sub(r"\r\n?", "\n", read_text(path).content)
        return tomllib.loads(text.translate({stand_in: byte for byte, stand_in in _STAND_INS.items()}))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def toml_bytes(table: Table) -> bytes:
    return tomli_w.dumps(table).translate(_STAND_INS).encode()


def parse_assignments(assignments: Iterable[str]) -> Table:
    """`section.key=value` strings. A value is TOML if it parses as such, and text otherwise."""
    flat: Table = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not name:
            raise InputError(f"expected section.key=value, not '{assignment}'")
        try:
            spelt = text.lower() if text in ("True", "False") else text
            flat[name] = tomllib.loads(f"value = {spelt}")["value"]
        except tomllib.TOMLDecodeError:
            flat[name] = text
    return flat


def _invalid(section: str, error: ValidationError) -> InputError:
    problem = error.errors()[0]
    name = ".".join(
        part for part in (section, *problem["loc"][: 1 if section else 2]) if isinstance(part, str) and part
    )
    reason = problem["msg"].removeprefix("Value error, ")
    given = "" if isinstance(problem["input"], dict) else f" = {problem['input']!r}"
    return InputError(f"{name}{given}: {reason[0].lower()}{reason[1:]}")


def validate(model: type[Model], table: Mapping[str, Any], section: str = "") -> Model:
    """Build `model`, turning pydantic's report into one line."""
    prefix = f"{section}." if section else ""
    for name in table.keys() - model.model_fields.keys():
        raise unknown("setting", prefix + name, (prefix + known for known in model.model_fields))
    try:
        return model.model_validate(table)
    except ValidationError as error:
        raise _invalid(section, error) from None


def checked(layer: Mapping[str, Any]) -> Table:
    """The layer with each value in its proper type, so that defaults can be sized from it."""
    known = ["method.name", *(f"{name}.{key}" for name, model in SECTIONS.items() for key in model.model_fields)]
    if layer.get("format", FORMAT) != FORMAT:
        raise InputError(
            f"these settings have format {layer['format']!r}, and this tutee reads {FORMAT}; upgrade tutee"
        )
    typed: Table = {}
    for section, values in layer.items():
        if section == "format":
            continue
        if not isinstance(values, Mapping):
            if meant := OPTIONS.get(section) or next((k for k in known if k.endswith(f".{section}")), None):
                raise InputError(f"unknown setting '{section}'; did you mean '{meant}'?")
            raise unknown("setting", section, known)
        typed[section] = {}
        for name, value in values.items():
            if f"{section}.{name}" in _MAY_BE_ADDRESSES:
                value = list(map(without_secrets, value)) if isinstance(value, list | tuple) else without_secrets(value)
            if section != "method":
                if f"{section}.{name}" not in known:
                    raise unknown("setting", f"{section}.{name}", known)
                field = SECTIONS[section].model_fields[name]
                kind: Any = Annotated[field.annotation, *field.metadata, None]
                try:
                    value = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
                except ValidationError as error:
                    raise _invalid(f"{section}.{name}", error) from None
            if value is not None:
                typed[section][name] = value
    if "preset" in typed.get("views", ()):
        typed["views"] = PRESETS[typed["views"]["preset"]] | typed["views"]
    if len(lengths := [name for name in LENGTHS if name in typed.get("train", ())]) > 1:
        raise InputError(f"give the run's length as {lengths[0]} or as {lengths[1]}, not both")
    return {section: values for section, values in typed.items() if values}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def from_settings(settings: Mapping[str, Any]) -> Table:
    """The layer for {"section.key": value} settings."""
    return checked(nest({name: _plain(value) for name, value in settings.items()}))


def _share(val: Any) -> float | None:
    """0.2, "0.2" or "20%", unless a folder has that name."""
    text = str(val[0] if isinstance(val, list | tuple) and len(val) == 1 else val)
    if not (match := re.fullmatch(r"(-?\d*[.,]?\d+)(%?)", text)) or os.path.exists(text):
        return None
    return float(match[1].replace(",", ".")) / (100 if match[2] else 1)


def from_options(options: Mapping[str, Any]) -> Table:
    """The layer for the command line's options, by name."""
    for name in options.keys() - OPTIONS.keys():
        raise unknown("option", name, [*OPTIONS, "recipe", "config", "settings"])
    settings = {OPTIONS[name]: value for name, value in options.items() if value is not None}
    if (share := _share(settings.get("data.val"))) is not None:
        if not 0 < share < 1:
            raise InputError(f"--val takes images, or the share to hold out, such as 0.2; not {share:g}")
        settings = {name: value for name, value in settings.items() if name != "data.val"} | {"data.val_share": share}
    for option, setting in OPTIONS.items():
        try:
            from_settings({setting: settings[setting]} if setting in settings else {})
        except InputError as error:
            raise InputError(str(error) if option in setting else f"{error} ({option})") from None
    return from_settings(settings)
