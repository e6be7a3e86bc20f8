"""The short README that travels with an export."""

import os
from pathlib import Path

from tutee.data.images.picture import full_scale
from tutee.data.preprocess import Preprocessing
from tutee.model_io.timm_folder import loading_snippet

_LIBRARIES = {"timm": "timm", "hf": "transformers", "onnx": "onnx"}


def usage(kind: str, path: Path, preprocessing: Preprocessing, family: str, output: str = "features") -> str:
    """Return Python code that runs the export at `path`. `kind` is its format, and `output` names what it gives."""
    if kind == "timm":
        return loading_snippet(path, preprocessing).replace("features =", f"{output} =")
    if kind == "onnx":
        return (
            f"import onnxruntime\nsession = onnxruntime.InferenceSession({path.as_posix()!r})\n"
            f"{output} = session.run(None, {{'images': images}})[0]  # images: preprocessed float32, N x C x H x W"
        )
    return _transformers_usage(path, preprocessing, family)


def _transformers_usage(path: Path, preprocessing: Preprocessing, family: str) -> str:
    pixel_format = preprocessing.pixel_format
    image_type = "from Pillow"
    if not pixel_format.fits_pillow:
        arguments = "image, input_data_format='channels_last'"
        image_type = "a height x width x bands array"
    elif pixel_format.channels == 3:
        arguments = "image"
    else:
        arguments = "image.convert('L')"

    where = repr(path.as_posix())
    pooled = "pooler_output" if family == "vit" else "last_hidden_state.mean((2, 3))"
    return (
        "from transformers import AutoImageProcessor, AutoModel\n"
        f"processor, model = AutoImageProcessor.from_pretrained({where}), AutoModel.from_pretrained({where})\n"
        f"inputs = processor({arguments}, return_tensors='pt')  # image: {image_type}\n"
        f"features = model(**inputs).{pooled}"
    )


def _preprocessing_steps(kind: str, preprocessing: Preprocessing) -> list[str]:
    pixel_format = preprocessing.pixel_format
    height, width = preprocessing.resized
    black, white = pixel_format.range or (0, full_scale(pixel_format.dtype))
    fit = "to" if preprocessing.crop_mode == "squash" else "in proportion to cover"
    bands = f"{pixel_format.channels} channels"
    if pixel_format.bands:
        bands = f"bands {list(pixel_format.bands)}"
    steps = [
        f"Take {bands} of the upright image. Scale {black:g} to 0 and {white:g} to 1, and clip to that range.",
        f"Resize ({preprocessing.interpolation}, antialiased) {fit} {height} x {width} pixels.",
        f"Cut out the central {preprocessing.size[0]} x {preprocessing.size[1]}.",
        f"Subtract {list(preprocessing.mean)} and divide by {list(preprocessing.std)}.",
    ]
    lines = [f"{number}. {step}" for number, step in enumerate(steps, 1)]
    if kind == "hf" and height != width and preprocessing.crop_mode != "squash":
        lines.append("\nThe processor stretches images of other proportions, so crop those first.")
    if kind == "hf" and (pixel_format.range or pixel_format.bands):
        lines.append("\nThe processor scales, but does not choose bands or clip, so do that first.")
    return lines


def public_name(model: str) -> str:
    """Return a model's name without its local folder, as cards get published."""
    if os.path.isabs(model) or os.path.exists(model):
        return Path(os.path.abspath(model)).name
    return model


def model_card(kind: str, *, title: str, tag: str, description: str, preprocessing: Preprocessing, snippet: str) -> str:
    """Return the card as Markdown. `tag` is the hub's name for the model's task, and `snippet` says how to run it."""
    return "\n".join(
        [
            f"---\nlibrary_name: {_LIBRARIES[kind]}\npipeline_tag: {tag}\ntags: [tutee]\n---\n",
            f"# {title}\n",
            f"{description}\n",
            "## Preprocessing\n",
            *_preprocessing_steps(kind, preprocessing),
            f"\n## Use\n\n```python\n{snippet}\n```\n",
        ]
    )
