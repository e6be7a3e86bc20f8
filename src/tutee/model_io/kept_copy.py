"""A run's own copy of a model that it depends on, so that it resumes when the original is gone."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.model_io.timm_folder import write_timm_folder
from tutee.system.errors import InputError, LaterFormat, NetworkNeeded
from tutee.system.files import replacing_folder, write_json
from tutee.system.migrations import MODEL_COPY
from tutee.system.stored import Damaged
from tutee.system.tensor_files import load_checked, save_checked

_DETAILS_FILE = "copy.json"
_PROJECTION_FILE = "projection.safetensors"


class _Details(BaseModel):
    """What timm's layout cannot say about the model."""

    name: str
    antialias: bool
    projects: bool = False
    """Whether the model has a projection, so that the loss of that file is noticed."""


def keep_copy(folder: Path, model: Pretrained) -> None:
    """Write the model as a timm folder, with the details that `open_copy` needs to restore it exactly."""
    details = _Details(name=model.name, antialias=model.antialias, projects=model.projection is not None)
    with replacing_folder(folder) as draft:
        write_timm_folder(draft, model.architecture, model.state, model.preprocessing)
        write_json(draft / _DETAILS_FILE, MODEL_COPY.stamped(details.model_dump()))
        if model.projection is not None:
            save_checked({"projection": model.projection.contiguous()}, draft / _PROJECTION_FILE)


def open_copy(folder: Path) -> Pretrained:
    """Return the model that `keep_copy` wrote, under its original name."""
    try:
        model = open_pretrained(folder)
        details = MODEL_COPY.read(folder / _DETAILS_FILE, _Details)
        projection = None
        if details.projects or (folder / _PROJECTION_FILE).is_file():
            projection = load_checked(folder / _PROJECTION_FILE, "").tensors["projection"]
    except (LaterFormat, NetworkNeeded):
        raise
    except (InputError, OSError, KeyError):
        raise Damaged(f"{folder} is damaged; the run's command copies the model again if it can be read") from None
    return replace(model, name=details.name, antialias=details.antialias, projection=projection)


def is_whole_copy(folder: Path) -> bool:
    """Whether `open_copy` would succeed."""
    if not folder.is_dir():
        return False
    try:
        open_copy(folder)
    except InputError:
        return False
    return True
