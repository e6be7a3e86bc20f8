"""From the name of a model (a run, a folder, a file, a timm name or a Hugging Face id) to its weights."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch

from tutee.model_io.formats import from_timm, read_folder
from tutee.model_io.hub import Repository, cached_commit, download_failed
from tutee.model_io.own_weights import open_own
from tutee.model_io.pretrained import Pretrained
from tutee.model_io.single_file import SUFFIXES, read_file
from tutee.nets.backbones.architecture import AS_INIT, Architecture
from tutee.nets.backbones.own_makers import is_own
from tutee.system.errors import InputError, LaterFormat, NetworkNeeded, first_line, unknown
from tutee.system.files import standing
from tutee.system.urls import without_secrets

_HUB_ID = re.compile(r"(hf-hub:)?\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


class _CheckpointFile(NamedTuple):
    """A model that was named as FILE or as FILE@ARCHITECTURE."""

    path: Path
    architecture: str = ""
    """A timm name, with or without a tag."""


def open_pretrained(
    model: str | os.PathLike[str], backbone: Mapping[str, Any] | None = None, revision: str | None = None
) -> Pretrained:
    """Read the model that a name stands for. Local files and folders come before timm's names and the hub's.

    `backbone` holds the settings of that section, which say what a checkpoint file may be. `revision` is the commit at
    which a Hugging Face id was downloaded before.
    """
    name = without_secrets(os.fspath(model))
    file = _checkpoint_file(name)
    if file:
        with _reading(name):
            return _from_file(name, file, backbone or {})

    folder = standing(Path(name.removeprefix("local-dir:")).expanduser())
    if standing(folder / "backbone").is_dir():
        return _from_run(name, folder)
    if (folder / "run.json").is_file():
        raise InputError(
            f"{name} has no backbone yet: a run writes it at its end, and at each --eval-every. Resume it first"
        )
    if folder.is_dir():
        return _from_folder(name, folder)

    if is_own(name):
        return open_own(name)

    before_at = name.partition("@")[0]
    if before_at.lower().endswith(SUFFIXES):
        raise InputError(f"{before_at} does not exist")
    timm_name = name.removeprefix("timm/")
    if "/" not in timm_name and timm.is_model(timm_name):
        return _from_timm_name(name, timm_name)
    # A name within a folder of runs is a slip, and is not sent to the hub.
    if _HUB_ID.fullmatch(name) and not _holds_runs(folder.parent):
        return _from_hub(name, revision)
    if os.sep in name or "/" in name:
        raise InputError(f"{name} does not exist")
    raise unknown("model", name, timm.list_pretrained())


def check_architecture_is_needed(models: Sequence[str], backbone: Mapping[str, Any]) -> None:
    """Refuse `--backbone` unless it is the user's own network, or one of the models is a checkpoint file."""
    if backbone and not is_own(backbone.get("name", "")) and not any(_checkpoint_file(model) for model in models):
        raise InputError(f"--backbone is for a checkpoint file, and {models[0]} says what it is; leave it out")


def lasting_name(name: str) -> str:
    """Return a folder or a file by its absolute path, so that stored settings work from anywhere."""
    if os.path.isdir(name) or _checkpoint_file(name):
        return os.path.abspath(os.path.expanduser(name))
    return name


def _checkpoint_file(name: str) -> _CheckpointFile | None:
    whole = Path(name).expanduser()
    if whole.is_file():
        return _CheckpointFile(whole)
    before_at, _, architecture = name.rpartition("@")
    path = Path(before_at).expanduser()
    if path.is_file():
        return _CheckpointFile(path, architecture)
    return None


def _holds_runs(folder: Path) -> bool:
    return any(folder.glob("*/run.json")) or any(folder.glob("*/fit.json"))


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn any failure into one line. A damaged file can fail in json, safetensors or torch."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot read the model {name}: {type(error).__name__}: {first_line(error)}") from error


def _from_folder(name: str, folder: Path) -> Pretrained:
    def fetch(file: str) -> Path | None:
        if (folder / file).is_file():
            return folder / file
        return None

    with _reading(name):
        return read_folder(name, fetch)


def _from_run(name: str, run: Path) -> Pretrained:
    try:
        return _from_folder(name, standing(run / "backbone"))
    except (LaterFormat, NetworkNeeded):
        raise
    except InputError as error:
        is_fitted = (run / "fit.json").is_file()
        if not (is_fitted or (run / "run.json").is_file()):
            raise
        # A run has a better remedy than the one at the end of the error.
        cause = str(error).rpartition("; ")[0] or error
        remedy = f"the command that made {run} rebuilds it"
        if is_fitted:
            remedy += ", with --overwrite"
        raise InputError(f"{run / 'backbone'} is damaged: {cause}; {remedy}") from None


def _from_file(name: str, file: _CheckpointFile, backbone: Mapping[str, Any]) -> Pretrained:
    path = file.path
    if path.name in ("model.safetensors", "pytorch_model.bin") and path.with_name("config.json").is_file():
        return _from_folder(name, path.parent)
    if not path.name.lower().endswith(SUFFIXES):
        raise InputError(f"{name} is not a checkpoint; give a {', '.join(SUFFIXES[:5])} file, or a model's folder")

    named = None
    if file.architecture:
        named = Architecture.named(file.architecture.partition(".")[0])
    elif backbone.get("name", AS_INIT) != AS_INIT:
        named = Architecture.named(backbone["name"]).with_args(backbone.get("args", {}))

    if "." not in file.architecture:
        return read_file(name, path, named)
    if file.architecture not in timm.list_pretrained():
        raise unknown("model", file.architecture, timm.list_pretrained())
    return read_file(name, path, named, tag=file.architecture)


def _from_timm_name(name: str, timm_name: str) -> Pretrained:
    architecture = timm_name.partition(".")[0]
    tagged_names = timm.list_pretrained(f"{architecture}.*")
    if "." in timm_name and timm_name not in tagged_names:
        raise unknown("model", timm_name, tagged_names)
    if not tagged_names:
        raise InputError(f"timm has no trained weights for {timm_name}")
    try:
        with torch.random.fork_rng(devices=[]):
            model = timm.create_model(timm_name, pretrained=True)
    except Exception as error:
        raise download_failed(name, error) from None

    pretrained = from_timm(name, Architecture(architecture), model.pretrained_cfg, model.state_dict())
    repository = model.pretrained_cfg.get("hf_hub_id")
    if not repository:
        return pretrained
    return replace(pretrained, revision=cached_commit(repository))


def _from_hub(name: str, revision: str | None) -> Pretrained:
    repository = Repository(name.removeprefix("hf-hub:"), revision)
    with _reading(name):
        pretrained = read_folder(name, repository.fetch)
    return replace(pretrained, revision=repository.commit)
