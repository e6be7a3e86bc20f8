"""A backbone, alone or with its head, as an ONNX graph with a free batch size."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tutee.data.images.picture import full_scale
from tutee.data.preprocess import Preprocessing
from tutee.system import migrations
from tutee.system.errors import TrainingError, first_line
from tutee.system.files import strict_json


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """The exporter reports on its own insides. Whether it worked is found by running the result."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def describe_input(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the preprocessing as plain values, for a user who has no tutee."""
    pixel_format = preprocessing.pixel_format
    return {
        "format": migrations.ONNX_PREPROCESSING.version,
        "bands": pixel_format.bands,
        "range": pixel_format.range or (0, full_scale(pixel_format.dtype)),
        "resize": preprocessing.resized,
        "keep_shape": preprocessing.crop_mode != "squash",
        "interpolation": preprocessing.interpolation,
        "input_size": (pixel_format.channels, *preprocessing.size),
        "mean": preprocessing.mean,
        "std": preprocessing.std,
    }


def write_onnx(file: Path, model: nn.Module, outputs: Sequence[str], description: dict[str, Any], card: str) -> None:
    """`description` and the card go into the file's metadata. Weights over 2 GB go to a second file beside it.

    If `description` has a "size_step", the images' sides may be any multiples of that.
    """
    channels, height, width = description["input_size"]
    free: dict[int, Any] = {0: "batch"}
    if step := description.get("size_step"):
        # The exporter would take sides that equal each other, or the model's own, for fixed.
        height, width = height + step, width + 2 * step
        free |= {2: step * torch.export.Dim("rows", min=2), 3: step * torch.export.Dim("columns", min=2)}
    example = torch.zeros(2, channels, height, width)
    with _hushed():
        try:
            program = torch.onnx.export(
                model,
                (example,),
                input_names=["images"],
                output_names=list(outputs),
                dynamic_shapes=(free,),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise TrainingError(
                f"torch cannot export this backbone to ONNX: {first_line(error.__cause__ or error)}"
            ) from error
        assert program
        for node in program.model.graph:  # Stack traces, which name this machine's folders.
            node.metadata_props.clear()
        program.model.doc_string = card
        program.model.metadata_props["preprocessing"] = strict_json(description)
        program.save(file)
