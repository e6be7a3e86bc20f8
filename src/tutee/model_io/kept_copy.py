"""A run's own copy of a model that it depends on, so that it resumes when the original is gone."""

import json
from dataclasses import replace
from pathlib import Path

from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.model_io.timm_folder import write_timm_folder
from tutee.system.errors import InputError, LaterFormat
from tutee.system.files import check_format, replacing_folder, write_json
from tutee.system.tensor_files import load_checked, save_checked

FORMAT = 1


def keep_copy(folder: Path, model: Pretrained) -> None:
    """A timm folder, and beside it what timm's layout cannot say."""
    with replacing_folder(folder) as draft:
        write_timm_folder(draft, model.architecture, model.state, model.preprocessing)
        about = {"name": model.name, "antialias": model.antialias, "projects": model.projection is not None}
        write_json(draft / "copy.json", {"format": FORMAT} | about)
        if model.projection is not None:
            save_checked({"projection": model.projection.contiguous()}, draft / "projection.safetensors")


def open_copy(folder: Path) -> Pretrained:
    try:
        model, about = open_pretrained(folder), json.loads((folder / "copy.json").read_text())
        check_format(folder, about["format"], FORMAT)
        projected = folder / "projection.safetensors"
        projects = about.get("projects", projected.is_file())
        projection = load_checked(projected, "").tensors["projection"] if projects else None
        return replace(model, name=about["name"], antialias=about["antialias"], projection=projection)
    except LaterFormat:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{folder} is damaged; the run's command copies the model again if it can be read") from None


def is_whole_copy(folder: Path) -> bool:
    try:
        return folder.is_dir() and bool(open_copy(folder))
    except InputError:
        return False
