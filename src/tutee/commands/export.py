"""`tutee export`: write a model for another library, load it back there, and keep it only if it agrees."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor

from tutee.commands.loaded_model import LoadedModel
from tutee.data.images.picture import full_scale
from tutee.data.preprocess import Preprocessing
from tutee.evaluation.predictors import classifier, segmenter
from tutee.model_io.fitted_folder import Task, timm_classifier, write_fitted
from tutee.model_io.hf_folder import write_hf_folder
from tutee.model_io.locate import check_architecture_is_needed
from tutee.model_io.model_card import model_card, public_name, usage
from tutee.model_io.onnx_file import describe_input, write_onnx
from tutee.model_io.timm_folder import write_timm_folder
from tutee.nets.backbones.families import adaptor_for
from tutee.runs.fitted import FittedRun
from tutee.runs.verdict import verdict
from tutee.system.errors import InputError, TrainingError, require, some, unknown
from tutee.system.files import write_json
from tutee.system.outputs import OutputFile, OutputFolder

TOLERANCE = 1e-3  # LayerNorm's epsilon does not travel between libraries.
_PACKAGES = {"timm": (), "hf": ("transformers",), "onnx": ("onnx", "onnxscript", "onnxruntime")}
_ONE_FILE_BYTES = 1536 * 2**20
_ONNX_NAME = "model.onnx"


def _check_preprocessing(found: Tensor, preprocessing: Preprocessing) -> None:
    """`found` is the target library's input for an image that is grey halfway between black and white."""
    expected = preprocessing.normalise(torch.full((1, preprocessing.pixel_format.channels, *preprocessing.size), 0.5))
    if found.shape != expected.shape or not torch.allclose(found.float(), expected, rtol=1e-2, atol=1e-2):
        raise TrainingError("the exported preprocessing differs from the model's own; nothing was written")


def _mid_grey(preprocessing: Preprocessing) -> Tensor:
    pixel_format = preprocessing.pixel_format
    value = np.mean(pixel_format.range or (0, full_scale(pixel_format.dtype)))
    return torch.full((pixel_format.channels, *preprocessing.resized), float(value))


def _run_timm(folder: Path, images: Tensor, preprocessing: Preprocessing) -> Tensor:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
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


def _run_hf(folder: Path, images: Tensor, preprocessing: Preprocessing) -> Tensor:
    from transformers import AutoImageProcessor, AutoModel

    with _without_bars():
        model, info = AutoModel.from_pretrained(folder, output_loading_info=True, local_files_only=True)
    if stray := [*info["missing_keys"], *info["unexpected_keys"]]:
        raise TrainingError(f"transformers did not load the export whole ({some(stray)}); nothing was written")
    processor = AutoImageProcessor.from_pretrained(folder, local_files_only=True)
    grey = processor(_mid_grey(preprocessing), input_data_format="channels_first", return_tensors="pt")
    _check_preprocessing(grey["pixel_values"], preprocessing)
    output = model(pixel_values=images)
    return output.pooler_output if "pooler_output" in output else output.last_hidden_state.mean((2, 3))


def _run_onnx(file: Path, images: Tensor) -> Tensor:
    """In batches of sizes that the exporter never saw."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(os.fspath(file), providers=["CPUExecutionProvider"])
    return torch.cat([torch.from_numpy(session.run(None, {"images": x.numpy()})[0]) for x in images.split(3)])


def _test_images(preprocessing: Preprocessing) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(4, preprocessing.pixel_format.channels, 6, 6, generator=generator)
    smooth = torch.nn.functional.interpolate(coarse, preprocessing.size, mode="bilinear")
    return preprocessing.normalise(0.8 * smooth + 0.2 * torch.rand(smooth.shape, generator=generator))


def _origin(loaded: LoadedModel) -> str:
    """How the model was made, for its card."""
    if fit := FittedRun(loaded.run.path).read():
        return f"It was fitted on `{public_name(fit.model)}`, whose licence applies. {fit.verdict.sentence}"
    if not (loaded.settings and (summary := loaded.summary)):
        return f"It was converted from `{public_name(loaded.weights.name)}`, whose licence applies."
    tile = loaded.settings.data.tile
    items = f"tiles of {tile[0]} x {tile[1]} pixels (so give it such tiles)" if tile else "images"
    start = f", starting from `{public_name(summary.init)}`" if summary.init else ""
    judged = verdict(summary, loaded.run.read_assessment(summary))
    if (selection := summary.selection) and not selection.step:
        return judged.sentence
    steps = selection.step if selection else summary.backbone_step or summary.steps
    return (
        f"It was trained without labels by {summary.method} on {summary.images:,} {items} for "
        f"{steps:,} steps{start}.\n\n{judged.sentence}"
    )


def _with_head(loaded: LoadedModel, kind: str, backbone: Any) -> tuple[Any, Task | None]:
    """The model as this format can hold it."""
    if (head := loaded.head) is None:
        return backbone, None
    if kind == "onnx" and head.task.name == "segmentation":
        return segmenter(backbone, loaded.weights.preprocessing, head, fast=False), head.task
    if kind == "onnx" or (
        kind == "timm" and head.task.name == "classification" and timm_classifier(loaded.weights, head)
    ):
        return classifier(backbone, head), head.task
    loaded.notices.append(f"The {kind} format holds the backbone alone; --format onnx includes the head.")
    return backbone, None


def export(name: str, kind: str | None, out: Path, backbone: str | None, overwrite: bool) -> dict[str, Any]:
    one_file = out.suffix.lower() == ".onnx"
    if (kind := kind or ("onnx" if one_file else "timm")) not in _PACKAGES:
        raise unknown("format", kind, _PACKAGES)
    require(f"--format {kind}", *_PACKAGES[kind])
    if one_file and kind != "onnx":
        raise InputError(f"--format {kind} writes a folder, and {out} is named like an ONNX file")
    output = OutputFile(out, "export", overwrite) if one_file else OutputFolder(out, "export", overwrite, reads=[name])
    check_architecture_is_needed([name], backbone)
    with output.claimed():
        return _export(name, kind, output, backbone)


@torch.no_grad()
def _export(name: str, kind: str, door: OutputFile | OutputFolder, backbone: str | None) -> dict[str, Any]:
    out, one_file = door.path, isinstance(door, OutputFile)
    loaded = LoadedModel(name, backbone={"name": backbone} if backbone else None)
    model, preprocessing = loaded.weights.create(), loaded.weights.preprocessing
    if one_file and sum(x.nbytes for x in model.state_dict().values()) > _ONE_FILE_BYTES:
        raise InputError("this model is too large for one ONNX file; give a folder as --out")
    images = _test_images(preprocessing)
    family, (whole, task) = adaptor_for(model).family, _with_head(loaded, kind, model)
    expected, output = whole(images), "logits" if task else "features"
    opened = out / _ONNX_NAME if kind == "onnx" and not one_file else out
    target = out.resolve()
    title = loaded.summary.backbone if loaded.summary else public_name(name)
    snippet = usage(kind, Path(opened.name if kind == "onnx" else target.name), preprocessing, family, output)
    card = model_card(kind, title, _origin(loaded), expected.shape[1], preprocessing, snippet, task)
    with door.writing() as draft, torch.random.fork_rng(devices=[]):
        if kind == "timm" and loaded.head:
            write_fitted(draft, loaded.weights, loaded.head)
            found = _run_timm(draft, images, preprocessing)
        elif kind == "timm":
            write_timm_folder(draft, loaded.architecture, model.state_dict(), preprocessing)
            found = _run_timm(draft, images, preprocessing)
        elif kind == "hf":
            write_hf_folder(draft, model, preprocessing)
            found = _run_hf(draft, images, preprocessing)
        else:
            write_onnx(file := draft if one_file else draft / _ONNX_NAME, whole, preprocessing, card, task)
            found = _run_onnx(file, images)
            if not one_file:
                write_json(draft / "preprocessing.json", describe_input(preprocessing, task))
        error = float(
            ((found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1).clamp_min(1e-30)).max()
        )
        if not error <= TOLERANCE:
            raise TrainingError(
                f"loaded back, the export differs from {name} by {error:.1e}, over {TOLERANCE:g}; nothing was written"
            )
        if not one_file:
            (draft / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
    return {
        "out": os.fspath(out),
        "format": kind,
        "error": error,
        "usage": usage(kind, opened, preprocessing, family, output),
        "notices": loaded.notices,
    }
