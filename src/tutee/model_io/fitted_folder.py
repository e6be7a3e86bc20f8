"""A backbone with the head that `tutee fit` gave it: a timm folder, and head.safetensors beside its weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import timm
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional as F

from tutee.data.masks.code import MaskCode
from tutee.data.windows import Windows
from tutee.model_io.pretrained import Pretrained
from tutee.model_io.timm_folder import check_loads_back, write_timm_folder
from tutee.system.errors import InputError
from tutee.system.files import check_format, standing
from tutee.system.tensor_files import load_checked, save_checked

FORMAT = 2
_FILE = "head.safetensors"
TaskName = Literal["classification", "segmentation"]


class Task(BaseModel):
    """What a head answers, as its file's metadata holds it."""

    format: int = FORMAT
    name: TaskName
    classes: list[str]
    calibrated: bool = False
    commonest: int | None = None
    """The class that most training images, or their pixels, have."""
    tile: tuple[int, int] | None = None
    """A classifier of tiles has their size here."""
    code: MaskCode | None = None
    windows: Windows | None = None


@dataclass(frozen=True)
class Head:
    """A classifier's `weight` and `bias`, or a `SegmentationHead`'s state."""

    task: Task
    state: Mapping[str, Tensor]


@torch.no_grad()
def timm_classifier(backbone: Pretrained, head: Head) -> dict[str, Tensor] | None:
    """timm's own classifier with this head's weights; None for the few models whose classifier is not linear."""
    architecture, weight, bias = backbone.architecture, head.state["weight"], head.state["bias"]
    with torch.random.fork_rng(devices=[]):
        model = timm.create_model(architecture.name, **{**architecture.args, "num_classes": len(bias)}).eval()
        images = torch.randn(2, backbone.channels, *backbone.preprocessing.size)
    state = dict(backbone.state)
    for name, like in model.state_dict().items():
        own = weight if like.ndim > 1 else bias
        if name not in state and own.numel() == like.numel():
            state[name] = own.reshape(like.shape).clone()
    if state.keys() != model.state_dict().keys():
        return None
    model.load_state_dict(state)
    expected = F.linear(backbone.create()(images), weight, bias)
    return state if (model(images) - expected).norm() <= 1e-3 * expected.norm() else None


def write_fitted(folder: Path, backbone: Pretrained, head: Head) -> bool:
    """Returns whether timm loads the head too."""
    whole = timm_classifier(backbone, head) if head.task.name == "classification" else None
    classes = head.task.classes if whole else ()
    write_timm_folder(folder, backbone.architecture, whole or backbone.state, backbone.preprocessing, classes)
    check_loads_back(folder, backbone.architecture, whole or backbone.state, backbone.preprocessing, len(classes))
    state = {name: x.float().cpu().contiguous() for name, x in head.state.items()}
    save_checked(state, folder / _FILE, {"task": json.dumps(head.task.model_dump(mode="json"))})
    return bool(whole)


def read_head(model: str) -> Head | None:
    """Of a fitted run, its backbone/ or an export of it; None for any other model."""
    folder = standing(Path(model.removeprefix("local-dir:")).expanduser())
    file = (inner if (inner := standing(folder / "backbone")).is_dir() else folder) / _FILE
    if not (file.is_file() or (file.parent.name == "backbone" and file.parent.with_name("fit.json").is_file())):
        return None
    state, metadata = load_checked(file, "run `tutee fit` again, with --overwrite")
    try:
        task = json.loads(metadata["task"])
        check_format(file, task["format"], FORMAT)
        return Head(Task.model_validate(task), state)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file} is damaged; run `tutee fit` again, with --overwrite") from None


def no_head(model: str) -> InputError:
    return InputError(f"{model} is a backbone without a head; give it one with `tutee fit {model} DATA --out RUN`")
