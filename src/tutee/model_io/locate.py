"""From the name of a model (a run, a folder, a timm name or a Hugging Face id) to its weights."""

import os
import re
from pathlib import Path

import huggingface_hub
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from tutee.errors import InputError, first_line, unknown
from tutee.model_io.formats import Fetch, from_timm, read_folder
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.architecture import Architecture


def _download_failed(name: str, error: Exception) -> InputError:
    return InputError(
        f"{name} is not a folder and could not be downloaded ({first_line(error)}); check the name and the "
        "connection, run `hf auth login` for a gated model, or download it elsewhere and give its folder"
    )


def _local(folder: Path) -> Fetch:
    return lambda file: folder / file if (folder / file).is_file() else None


def _hub(name: str) -> Fetch:
    def fetch(file: str) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(name, file))
        except LocalEntryNotFoundError as error:
            if file == "config.json":
                raise _download_failed(name, error) from None
            return None  # Offline, with the model's other files in the cache.
        except EntryNotFoundError:
            return None
        except Exception as error:  # The hub client passes on its HTTP library's errors.
            raise _download_failed(name, error) from None

    return fetch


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
        raise _download_failed(name, error) from None
    return from_timm(name, Architecture(architecture), model.pretrained_cfg, model.state_dict())


def open_pretrained(model: str | os.PathLike[str]) -> Pretrained:
    name = os.fspath(model)
    folder, short = Path(name.removeprefix("local-dir:")).expanduser(), name.removeprefix("timm/")
    if (folder / "run.json").is_file() and not (folder / "backbone").is_dir():
        raise InputError(
            f"{name} has no backbone yet: a run writes it at its end, and at each --eval-every. Resume it first"
        )
    if folder.is_dir():
        fetch = _local(folder / "backbone" if (folder / "backbone").is_dir() else folder)
    elif folder.exists():
        raise InputError(f"{name} is a file; give the folder that holds config.json and model.safetensors")
    elif "/" not in short and timm.is_model(short):
        return _from_timm_name(name, short)
    elif re.fullmatch(r"(hf-hub:)?\w[\w.-]*/\w[\w.-]*", name) and not folder.parent.is_dir():
        fetch = _hub(name.removeprefix("hf-hub:"))
    elif os.sep in name or "/" in name:
        raise InputError(f"{name} does not exist")
    else:
        raise unknown("model", name, timm.list_pretrained())
    try:
        return read_folder(name, fetch)
    except InputError:
        raise
    except Exception as error:  # A damaged file can fail in json, safetensors or torch.
        raise InputError(f"cannot read the model {name}: {type(error).__name__}: {first_line(error)}") from error


def lasting_name(name: str) -> str:
    """A folder by its absolute path, so that stored settings work from anywhere."""
    return os.path.abspath(name) if os.path.isdir(name) else name
