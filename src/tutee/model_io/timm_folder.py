"""A backbone in a folder that timm loads by itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import timm
import torch
from torch import Tensor

from tutee.data.images.picture import full_scale
from tutee.data.preprocess import Preprocessing
from tutee.model_io.formats import reading_record
from tutee.nets.backbones.architecture import Architecture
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
    """With `classes`, the state includes timm's classifier."""
    mean, std = preprocessing.folded()
    meta_model = architecture.meta_model
    config = {
        "architecture": architecture.name,
        "num_classes": len(classes),
        **({"label_names": list(classes)} if classes else {}),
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
    tensors = {name: (x.float() if x.is_floating_point() else x).contiguous() for name, x in state.items()}
    save_checked(tensors, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def check_loads_back(
    folder: Path,
    architecture: Architecture,
    state: Mapping[str, Tensor],
    preprocessing: Preprocessing,
    classes: int = 0,
) -> None:
    """timm alone must make of the folder a model with the outputs of this state."""
    with torch.random.fork_rng(devices=[]):
        images = torch.randn(1, preprocessing.pixel_format.channels, *preprocessing.size)
        own = timm.create_model(architecture.name, **{**architecture.args, "num_classes": classes})
        own.load_state_dict(state)
        expected = own.eval()(images)
        del own
        try:
            found = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(images)
        except Exception as error:
            raise TrainingError(f"timm cannot load the model that was written ({first_line(error)})") from error
    if found.shape != expected.shape or (found - expected).norm() > 1e-3 * expected.norm():
        raise TrainingError("loaded back by timm, the model that was written gives other outputs; it was not kept")


def loading_snippet(folder: Path, preprocessing: Preprocessing) -> str:
    """Python that turns an image file into a feature vector without tutee."""
    pixel_format = preprocessing.pixel_format
    model = f"model = timm.create_model({f'local-dir:{folder.as_posix()}'!r}, pretrained=True).eval()"
    if pixel_format.fits_pillow:
        mode = "RGB" if pixel_format.channels == 3 else "L"
        return (
            f"import timm\nfrom PIL import Image\n{model}\n"
            "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))\n"
            f"features = model(transform(Image.open('image.png').convert('{mode}'))[None])"
        )
    # Pillow, and so timm's transform, cannot hold these images.
    size = list(preprocessing.size)
    resized = preprocessing.resized
    whole = "int" if size[0] == size[1] else "round"  # As timm rounds in each case.
    bands = f"[..., {list(pixel_format.bands)}]" if pixel_format.bands else ""
    black, white = pixel_format.range or (0, full_scale(pixel_format.dtype))
    resize = f"x = T.resize(x, {list(resized)}, InterpolationMode.BICUBIC)\n"
    if preprocessing.crop_mode != "squash":
        resize = (
            f"zoom = max({resized[0]} / x.shape[1], {resized[1]} / x.shape[2])\n"
            f"x = T.resize(x, [{whole}(zoom * side + 1e-6) for side in x.shape[1:]], InterpolationMode.BICUBIC)\n"
        )
    return (
        "import numpy as np, timm, torch, tutee\n"
        f"from torchvision.transforms.v2 import InterpolationMode, functional as T\n{model}\n"
        f"pixels = tutee.read_image('image.tif'){bands}.astype('float32')  # or any height x width x bands array\n"
        f"pixels = np.nan_to_num(pixels, nan={black}).clip({black}, {white}) / {full_scale(pixel_format.dtype):.0f}\n"
        "x = torch.from_numpy(pixels).permute(2, 0, 1)\n"
        f"{resize}x = T.center_crop(x, {size})\n"
        "features = model(T.normalize(x, model.pretrained_cfg['mean'], model.pretrained_cfg['std'])[None])"
    )
