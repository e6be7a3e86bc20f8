"""Running an export in the library that it was written for, to see that it gives the source's outputs."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import timm
import torch
from torch import Tensor

from tutee.data.images.picture import full_scale
from tutee.data.preprocess import Preprocessing
from tutee.model_io.pretrained import Pretrained
from tutee.model_io.timm_folder import load_without_tutee
from tutee.system.errors import TrainingError, some


def _check_preprocessing(found: Tensor, preprocessing: Preprocessing) -> None:
    """`found` is the target library's input for an image that is grey halfway between black and white."""
    expected = preprocessing.normalise(torch.full((1, preprocessing.pixel_format.channels, *preprocessing.size), 0.5))
    if found.shape != expected.shape or not torch.allclose(found.float(), expected, rtol=1e-2, atol=1e-2):
        raise TrainingError("the exported preprocessing differs from the model's own; nothing was written")


def _mid_grey(preprocessing: Preprocessing) -> Tensor:
    pixel_format = preprocessing.pixel_format
    value = np.mean(pixel_format.range or (0, full_scale(pixel_format.dtype)))
    return torch.full((pixel_format.channels, *preprocessing.resized), float(value))


def run_timm(folder: Path, images: Tensor, weights: Pretrained) -> Tensor:
    preprocessing = weights.preprocessing
    model = load_without_tutee(folder, weights.architecture)
    if weights.architecture.own_maker:
        model.pretrained_cfg = json.loads((folder / "config.json").read_bytes())["pretrained_cfg"]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    unit = _mid_grey(preprocessing) / full_scale(preprocessing.pixel_format.dtype)
    _check_preprocessing(transform(unit)[None], preprocessing)
    return model(images)


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def run_hf(folder: Path, images: Tensor, preprocessing: Preprocessing) -> Tensor:
    from transformers import AutoImageProcessor, AutoModel

    with _without_bars():
        model, info = AutoModel.from_pretrained(folder, output_loading_info=True, local_files_only=True)
    if stray := [*info["missing_keys"], *info["unexpected_keys"]]:
        raise TrainingError(f"transformers did not load the export whole ({some(stray)}); nothing was written")
    processor = AutoImageProcessor.from_pretrained(folder, local_files_only=True)
    grey = processor(_mid_grey(preprocessing), input_data_format="channels_first", return_tensors="pt")
    _check_preprocessing(grey["pixel_values"], preprocessing)
    output = model(pixel_values=images)
    if "pooler_output" in output:
        return output.pooler_output
    return output.last_hidden_state.mean((2, 3))


def run_onnx(file: Path, images: Tensor) -> Tensor:
    """The images go in batches of sizes that the exporter never saw."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(os.fspath(file), providers=["CPUExecutionProvider"])
    batches = (session.run(None, {"images": some.numpy()}) for some in images.split(3))
    return torch.cat([side_by_side(list(map(torch.from_numpy, outputs))) for outputs in batches])


def side_by_side(outputs: Tensor | Sequence[Tensor]) -> Tensor:
    """Return a model's one or several outputs as a row for each image."""
    several = [outputs] if isinstance(outputs, Tensor) else outputs
    return torch.cat([output.reshape(len(output), -1) for output in several], 1)


def probe_images(preprocessing: Preprocessing) -> Tensor:
    """Return four normalised images that are smooth with some noise, as photographs are."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(4, preprocessing.pixel_format.channels, 6, 6, generator=generator)
    smooth = torch.nn.functional.interpolate(coarse, preprocessing.size, mode="bilinear")
    return preprocessing.normalise(0.8 * smooth + 0.2 * torch.rand(smooth.shape, generator=generator))
