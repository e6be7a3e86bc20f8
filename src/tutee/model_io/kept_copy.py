"""A run's own copy of a model that it depends on, so that it resumes when the original is gone."""

import json
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file, save_file

from tutee.files import check_format, replacing_folder, write_json
from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.model_io.timm_folder import write_timm_folder

FORMAT = 1


def keep_copy(folder: Path, model: Pretrained) -> None:
    """A timm folder, and beside it what timm's layout cannot say."""
    with replacing_folder(folder) as draft:
        write_timm_folder(draft, model.architecture, model.state, model.preprocessing)
        write_json(draft / "copy.json", {"format": FORMAT, "name": model.name, "antialias": model.antialias})
        if model.projection is not None:
            save_file({"projection": model.projection.contiguous()}, draft / "projection.safetensors")


def open_copy(folder: Path) -> Pretrained:
    model, about = open_pretrained(folder), json.loads((folder / "copy.json").read_text())
    check_format(folder, about["format"], FORMAT)
    projected = folder / "projection.safetensors"
    projection = load_file(projected)["projection"] if projected.is_file() else None
    return replace(model, name=about["name"], antialias=about["antialias"], projection=projection)
