"""A backbone in a folder that timm loads by itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor

from tutee.data.images.picture import full_scale
from tutee.data.preprocess import Preprocessing
from tutee.model_io import own_folder
from tutee.model_io.formats import reading_record
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.own_makers import Maker
from tutee.system.errors import TrainingError, first_line
from tutee.system.files import write_json
from tutee.system.tensor_files import save_checked


def write_timm_folder(
    folder: Path,
    architecture: Architecture,
    state: Mapping[str, Tensor],
    preprocessing: Preprocessing,
    classes: Sequence[str] = (),
) -> None:
    """Write config.json and model.safetensors. If `classes` are given, the state includes timm's classifier."""
    mean, std = preprocessing.folded()
    meta_model = architecture.meta_model
    config: dict[str, Any] = {"architecture": architecture.name, "num_classes": len(classes)}
    if classes:
        config["label_names"] = list(classes)
    config |= {
        "num_features": meta_model.num_features,
        "model_args": {name: value for name, value in architecture.args.items() if name != "num_classes"},
        "pretrained_cfg": {
            "input_size": [preprocessing.pixel_format.channels, *preprocessing.size],
            "fixed_input_size": bool(meta_model.pretrained_cfg.get("fixed_input_size")),
            "mean": mean,
            "std": std,
            "crop_pct": preprocessing.crop_pct,
            "crop_mode": preprocessing.crop_mode,
            "interpolation": preprocessing.interpolation,
            "num_classes": len(classes),
            "first_conv": meta_model.pretrained_cfg.get("first_conv"),
            "classifier": meta_model.pretrained_cfg.get("classifier"),
        },
        # timm ignores this. It lets tutee read files of any depth as the run did.
        "tutee": reading_record(preprocessing),
    }
    write_json(folder / "config.json", config)

    if architecture.own_maker:
        own_folder.write_record(folder, architecture, state, (preprocessing.pixel_format.channels, *preprocessing.size))

    tensors = {}
    for name, tensor in architecture.stored_state(state).items():
        if tensor.is_floating_point():
            tensor = tensor.float()
        tensors[name] = tensor.contiguous()
        if architecture.own_maker:  # Its layers may share a weight, which safetensors would refuse.
            tensors[name] = tensors[name].clone()
    save_checked(tensors, folder / "model.safetensors", {"format": "pt"})


def load_without_tutee(folder: Path, architecture: Architecture) -> Any:
    """Return the folder's model in evaluation mode, as timm loads it or as the user's own network does."""
    if not architecture.own_maker:
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    model = architecture.create()
    model.load_state_dict(architecture.held_state(load_file(folder / "model.safetensors")))
    return model.eval()


@torch.no_grad()
def check_loads_back(
    folder: Path,
    architecture: Architecture,
    state: Mapping[str, Tensor],
    preprocessing: Preprocessing,
    classes: int = 0,
) -> None:
    """Load the folder with timm alone, and raise an error unless that model gives the outputs of `state`."""
    with torch.random.fork_rng(devices=[]):
        images = torch.randn(1, preprocessing.pixel_format.channels, *preprocessing.size)
        if classes:
            own = timm.create_model(architecture.name, **{**architecture.args, "num_classes": classes})
        else:
            own = architecture.create()
        own.load_state_dict(state)
        expected = own.eval()(images)
        del own
        try:
            found = load_without_tutee(folder, architecture)(images)
        except Exception as error:
            raise TrainingError(f"timm cannot load the model that was written ({first_line(error)})") from error
    if found.shape != expected.shape or (found - expected).norm() > 1e-3 * expected.norm():
        raise TrainingError("loaded back by timm, the model that was written gives other outputs; it was not kept")


def loading_snippet(folder: Path, weights: Pretrained) -> str:
    """Return Python code that turns an image file into a feature vector, for the folder that holds `weights`."""
    architecture = weights.architecture
    preprocessing = weights.preprocessing
    location = f"local-dir:{folder.as_posix()}"
    create_model = f"model = timm.create_model({location!r}, pretrained=True).eval()"
    if architecture.own_maker:
        create_model = "\n".join(_own_network_lines(folder, architecture.own_maker))

    write_lines = _pillow_lines if preprocessing.pixel_format.fits_pillow else _array_lines
    lines = write_lines(create_model, preprocessing)
    if architecture.own_maker and architecture.meta_model.gives_map:
        lines[-1] += ".mean((2, 3))"
    return "\n".join(lines)


def _own_network_lines(folder: Path, maker: Maker) -> list[str]:
    return [
        "import json, pathlib, torch",
        "from safetensors.torch import load_file",
        f"folder = pathlib.Path({folder.as_posix()!r})",
        *maker.building_lines("model.load_state_dict(load_file(folder / 'model.safetensors'))"),
        "model.eval().pretrained_cfg = json.loads((folder / 'config.json').read_text())['pretrained_cfg']",
    ]


def _pillow_lines(create_model: str, preprocessing: Preprocessing) -> list[str]:
    mode = "RGB" if preprocessing.pixel_format.channels == 3 else "L"
    return [
        "import timm",
        "from PIL import Image",
        create_model,
        "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
        f"features = model(transform(Image.open('image.png').convert('{mode}'))[None])",
    ]


def _array_lines(create_model: str, preprocessing: Preprocessing) -> list[str]:
    """For images that Pillow, and so timm's transform, cannot hold."""
    pixel_format = preprocessing.pixel_format
    bands = ""
    if pixel_format.bands:
        bands = f"[..., {list(pixel_format.bands)}]"
    black, white = pixel_format.range or (0, full_scale(pixel_format.dtype))
    return [
        "import numpy as np, timm, torch, tutee",
        "from torchvision.transforms.v2 import InterpolationMode, functional as T",
        create_model,
        f"pixels = tutee.read_image('image.tif'){bands}.astype('float32')  # or any height x width x bands array",
        f"pixels = np.nan_to_num(pixels, nan={black}).clip({black}, {white}) / {full_scale(pixel_format.dtype):.0f}",
        "x = torch.from_numpy(pixels).permute(2, 0, 1)",
        *_resize_lines(preprocessing),
        f"x = T.center_crop(x, {list(preprocessing.size)})",
        "features = model(T.normalize(x, model.pretrained_cfg['mean'], model.pretrained_cfg['std'])[None])",
    ]


def _resize_lines(preprocessing: Preprocessing) -> list[str]:
    height, width = preprocessing.resized
    if preprocessing.crop_mode == "squash":
        return [f"x = T.resize(x, [{height}, {width}], InterpolationMode.BICUBIC)"]
    # timm rounds down for a square input, and to the nearest pixel for any other.
    rounding = "int" if preprocessing.size[0] == preprocessing.size[1] else "round"
    return [
        f"zoom = max({height} / x.shape[1], {width} / x.shape[2])",
        f"x = T.resize(x, [{rounding}(zoom * side + 1e-6) for side in x.shape[1:]], InterpolationMode.BICUBIC)",
    ]
