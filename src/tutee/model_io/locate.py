"""From the name of a model (a run, a folder, a file, a timm name or a Hugging Face id) to its weights."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch

from tutee.model_io.formats import Fetch, from_timm, read_folder
from tutee.model_io.hub import Repository, cached_commit, download_failed
from tutee.model_io.pretrained import Pretrained
from tutee.model_io.single_file import SUFFIXES, read_file
from tutee.nets.backbones.architecture import AS_INIT, Architecture
from tutee.system.errors import InputError, LaterFormat, first_line, unknown
from tutee.system.files import standing
from tutee.system.urls import without_secrets


def _local(folder: Path) -> Fetch:
    return lambda file: folder / file if (folder / file).is_file() else None


def _from_timm_name(name: str, short: str) -> Pretrained:
    architecture = short.partition(".")[0]
    tags = timm.list_pretrained(f"{architecture}.*")
    if "." in short and short not in tags:
        raise unknown("model", short, tags)
    if not tags:
        raise InputError(f"timm has no trained weights for {short}")
    try:
        with torch.random.fork_rng(devices=[]):
            model = timm.create_model(short, pretrained=True)
    except Exception as error:
        raise download_failed(name, error) from None
    found = from_timm(name, Architecture(architecture), model.pretrained_cfg, model.state_dict())
    repository = model.pretrained_cfg.get("hf_hub_id")
    return replace(found, revision=cached_commit(repository) if repository else None)


def _from_hub(name: str, revision: str | None) -> Pretrained:
    repository = Repository(name.removeprefix("hf-hub:"))
    repository.commit = revision
    return replace(_reading(name, lambda: read_folder(name, repository)), revision=repository.commit)


def _holds_runs(folder: Path) -> bool:
    """Then a name in it is a slip, and is not sent to the hub."""
    return any(folder.glob("*/run.json")) or any(folder.glob("*/fit.json"))


def _from_file(name: str, file: Path, architecture: str, backbone: Mapping[str, Any]) -> Pretrained:
    if file.name in ("model.safetensors", "pytorch_model.bin") and file.with_name("config.json").is_file():
        return read_folder(name, _local(file.parent))
    if not file.name.lower().endswith(SUFFIXES):
        raise InputError(f"{name} is not a checkpoint; give a {', '.join(SUFFIXES[:5])} file, or a model's folder")
    named = Architecture.named(architecture.partition(".")[0]) if architecture else None
    if not named and backbone.get("name", AS_INIT) != AS_INIT:
        named = Architecture.named(backbone["name"]).with_args(backbone.get("args", {}))
    if (tag := architecture if "." in architecture else None) and tag not in timm.list_pretrained():
        raise unknown("model", tag, timm.list_pretrained())
    return read_file(name, file, named, tag)


def _reading(name: str, read: Callable[[], Pretrained]) -> Pretrained:
    try:
        return read()
    except InputError:
        raise
    except Exception as error:  # A damaged file can fail in json, safetensors or torch.
        raise InputError(f"cannot read the model {name}: {type(error).__name__}: {first_line(error)}") from error


def _from_run(name: str, run: Path) -> Pretrained:
    try:
        return _reading(name, lambda: read_folder(name, _local(standing(run / "backbone"))))
    except InputError as error:
        if isinstance(error, LaterFormat) or not any((run / file).is_file() for file in ("run.json", "fit.json")):
            raise
        cause = str(error).rpartition("; ")[0] or error
        again = f"the command that made {run} rebuilds it" + ", with --overwrite" * (run / "fit.json").is_file()
        raise InputError(f"{run / 'backbone'} is damaged: {cause}; {again}") from None


def _file_of(name: str) -> tuple[Path, str] | None:
    """A checkpoint file, and the architecture in FILE@ARCHITECTURE."""
    for file, architecture in ((name, ""), name.rpartition("@")[::2]):
        if Path(file).expanduser().is_file():
            return Path(file).expanduser(), architecture
    return None


def check_architecture_is_needed(models: Sequence[str], backbone: object) -> None:
    if backbone and not any(map(_file_of, models)):
        raise InputError(f"--backbone is for a checkpoint file, and {models[0]} says what it is; leave it out")


def open_pretrained(
    model: str | os.PathLike[str], backbone: Mapping[str, Any] | None = None, revision: str | None = None
) -> Pretrained:
    """`backbone` holds the settings of that name, which say what a checkpoint file may be.

    `revision` is the commit at which a Hugging Face id was downloaded before.
    """
    name = without_secrets(os.fspath(model))
    if found := _file_of(name):
        return _reading(name, lambda: _from_file(name, *found, backbone or {}))
    folder, short = standing(Path(name.removeprefix("local-dir:")).expanduser()), name.removeprefix("timm/")
    if standing(folder / "backbone").is_dir():
        return _from_run(name, folder)
    if (folder / "run.json").is_file():
        raise InputError(
            f"{name} has no backbone yet: a run writes it at its end, and at each --eval-every. Resume it first"
        )
    if folder.is_dir():
        return _reading(name, lambda: read_folder(name, _local(folder)))
    if name.partition("@")[0].lower().endswith(SUFFIXES):
        raise InputError(f"{name.partition('@')[0]} does not exist")
    if "/" not in short and timm.is_model(short):
        return _from_timm_name(name, short)
    if re.fullmatch(r"(hf-hub:)?\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name) and not _holds_runs(folder.parent):
        return _from_hub(name, revision)
    if os.sep in name or "/" in name:
        raise InputError(f"{name} does not exist")
    raise unknown("model", name, timm.list_pretrained())


def lasting_name(name: str) -> str:
    """A folder or a file by its absolute path, so that stored settings work from anywhere."""
    return os.path.abspath(os.path.expanduser(name)) if os.path.isdir(name) or _file_of(name) else name
