"""A backbone in a folder that timm loads by itself."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from tutee.data.preprocess import Preprocessing
from tutee.nets.architecture import Architecture
from tutee.outputs.atomic import write_json
from tutee.pretrained.formats import BACKBONE_FORMAT


def write_timm_folder(
    folder: Path, architecture: Architecture, state: Mapping[str, Tensor], preprocessing: Preprocessing
) -> None:
    mean, std = preprocessing.folded()
    sketch = architecture.sketch
    config = {
        "architecture": architecture.name,
        "num_classes": 0,
        "num_features": sketch.num_features,
        "model_args": dict(architecture.args),
        "pretrained_cfg": {
            "input_size": [preprocessing.pixel_format.channels, *preprocessing.size],
            "fixed_input_size": bool(sketch.pretrained_cfg.get("fixed_input_size")),
            "mean": mean,
            "std": std,
            "crop_pct": preprocessing.crop_pct,
            "crop_mode": preprocessing.crop_mode,
            "interpolation": preprocessing.interpolation,
            "num_classes": 0,
            "first_conv": sketch.pretrained_cfg.get("first_conv"),
            "classifier": sketch.pretrained_cfg.get("classifier"),
        },
        # timm ignores this. It lets tutee read files of any depth as the run did.
        "tutee": {
            "format": BACKBONE_FORMAT,
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            **asdict(preprocessing.pixel_format),
        },
    }
    write_json(folder / "config.json", config)
    tensors = {name: (x.float() if x.is_floating_point() else x).contiguous() for name, x in state.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def loading_snippet(folder: Path, preprocessing: Preprocessing) -> str:
    """Python that turns image.png into a feature vector without tutee."""
    pixel_format = preprocessing.pixel_format
    mode = "RGB" if pixel_format.channels == 3 else "L"
    return (
        "import timm\n"
        "from PIL import Image\n"
        f"model = timm.create_model({f'local-dir:{folder.as_posix()}'!r}, pretrained=True).eval()\n"
        "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))\n"
        f"features = model(transform(Image.open('image.png').convert('{mode}'))[None])"
    )
