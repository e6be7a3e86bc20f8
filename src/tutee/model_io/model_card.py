"""The short README that travels with an export."""

import os
from pathlib import Path

from tutee.data.images.picture import full_scale
from tutee.data.preprocess import Preprocessing
from tutee.model_io.pretrained import Pretrained
from tutee.model_io.timm_folder import loading_snippet

_LIBRARIES = {"timm": "timm", "hf": "transformers", "onnx": "onnx"}


def usage(kind: str, path: Path, weights: Pretrained, family: str, output: str = "features") -> str:
    """Return Python code that runs the export at `path`. `kind` is its format, and `output` names what it gives."""
    if kind == "timm":
        return loading_snippet(path, weights).replace("features =", f"{output} =")
    if kind == "onnx":
        return (
            f"import onnxruntime\nsession = onnxruntime.InferenceSession({path.as_posix()!r})\n"
            f"{output} = session.run(None, {{'images': images}})[0]  # images: preprocessed float32, N x C x H x W"
        )
    return _transformers_usage(path, weights.preprocessing, family)


def onnx_usage(path: Path, preprocessing: Preprocessing, predicting: str) -> str:
    """Return a whole program for the ONNX file at `path`. `predicting` defines `predict(image)` within it."""
    pixel_format = preprocessing.pixel_format
    black, white = pixel_format.range or (0, full_scale(pixel_format.dtype))
    scaled = "covering(*image.shape[:2])"
    if preprocessing.crop_mode == "squash":
        scaled = "size[::-1]" if preprocessing.crop_pct == 1 else str(preprocessing.resized[::-1])
    resizing = f"resize({scaled}, Image.{preprocessing.interpolation.upper()})"
    lines = [
        "import numpy as np",
        "import onnxruntime",
        "from PIL import Image",
        "",
        f"session = onnxruntime.InferenceSession({path.as_posix()!r})",
        "",
    ]
    if preprocessing.crop_mode != "squash":
        lines += [
            "def covering(height, width):",
            f"    scale = max({preprocessing.resized[0]} / height, {preprocessing.resized[1]} / width)",
            "    return int(width * scale + 1e-6), int(height * scale + 1e-6)",
            "",
        ]
    lines += [
        "def prepare(image, size):",
        f"    image = np.atleast_3d(image)[..., {list(pixel_format.bands or ()) or ':'}]",
    ]
    if pixel_format.dtype != "uint8":
        lines.append(f"    image = np.nan_to_num((image.astype('float32') - {black!r}) / {white - black!r}).clip(0, 1)")
    lines += [
        f"    bands = np.stack([Image.fromarray(band).{resizing} for band in np.moveaxis(image, 2, 0)])",
        "    top, left = round((bands.shape[1] - size[0]) / 2), round((bands.shape[2] - size[1]) / 2)",
        "    bands = bands[:, top : top + size[0], left : left + size[1]]",
        f"    bands = bands{' / 255' if pixel_format.dtype == 'uint8' else '.clip(0, 1)'}",
        f"    mean, deviation = np.array([{list(preprocessing.mean)}, {list(preprocessing.std)}])[..., None, None]",
        "    return (bands - mean) / deviation",
        "",
        f"def run(image, size={preprocessing.size}):",
        "    images = prepare(image, size)[None].astype('float32')",
        "    return [output[0] for output in session.run(None, {'images': images})]",
        "",
        predicting.strip(),
        "",
        f"# Give predict() an upright array of height x width x bands, as {pixel_format.dtype}.",
    ]
    return "\n".join(lines)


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
