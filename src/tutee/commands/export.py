"""`tutee export`: write a model for another library, load it back there, and keep it only if it agrees."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from tutee.commands.named_model import NamedModel
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_images
from tutee.features.quantising import Agreement, Quantised, quantised
from tutee.model_io import loading_back
from tutee.model_io.fitted_folder import state_with_classifier, write_fitted
from tutee.model_io.hf_folder import write_hf_folder
from tutee.model_io.locate import check_architecture_is_needed
from tutee.model_io.model_card import model_card, onnx_usage, public_name, usage
from tutee.model_io.onnx_file import describe_input, write_onnx
from tutee.model_io.timm_folder import write_timm_folder
from tutee.nets.backbones.families import adaptor_for, fitted
from tutee.runs.verdict import verdict
from tutee.system import messages
from tutee.system.errors import InputError, TrainingError, require, unknown
from tutee.system.files import check_holds_weights, write_json
from tutee.system.outputs import OutputFile, OutputFolder
from tutee.tasks.base import Task

logger = logging.getLogger(__name__)

TOLERANCE = 1e-3  # LayerNorm's epsilon does not travel between libraries.
_INT8_TOLERANCE = 0.2  # A last bit can round a value the other way, and every later layer then rounds otherwise too.
_PACKAGES = {"timm": (), "hf": ("transformers",), "onnx": ("onnx", "onnxscript", "onnxruntime")}
_ONE_FILE_BYTES = 1536 * 2**20
_ONNX_NAME = "model.onnx"


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The model, and where and in which format it is written."""

    model: str
    out: Path
    format: str | None
    backbone: str | None
    """The timm architecture of a checkpoint file."""
    overwrite: bool
    precision: str | None = None
    data: Sequence[str] = ()
    """The images that calibrate int8, in place of the run's own."""

    @property
    def architecture(self) -> dict[str, str]:
        return {"name": self.backbone} if self.backbone else {}

    @property
    def one_file(self) -> bool:
        return self.out.suffix.lower() == ".onnx"

    @property
    def kind(self) -> str:
        """The format, which follows from the name of `out` unless it was given."""
        return self.format or ("onnx" if self.one_file else "timm")


class ExportResult(BaseModel):
    """What was written."""

    out: str
    format: str
    error: float
    """The largest relative difference of the outputs, once the export was loaded back."""
    usage: str
    """Code that loads it."""
    agreement: Agreement | None
    notices: list[str]


class _Exported(NamedTuple):
    """The model as the format can hold it."""

    backbone: nn.Module
    whole: nn.Module
    task: Task | None
    """Its head, if `whole` includes it."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.task.output_names if self.task else ("features",)


def export(options: ExportOptions) -> ExportResult:
    _check_options(options)
    output: OutputFile | OutputFolder
    if options.one_file:
        output = OutputFile(options.out, "export", options.overwrite)
    else:
        output = OutputFolder(options.out, "export", options.overwrite, reads=[options.model])

    with output.claimed(), messages.recorded() as said, torch.no_grad():
        model = NamedModel(options.model, architecture=options.architecture)
        integers = _in_int8(model, options) if options.precision == "int8" else None
        agreement = integers.agreement if integers else None
        exported = _as_format_holds_it(model, options, integers.backbone.module if integers else model.weights.create())
        images = loading_back.probe_images(model.weights.preprocessing)
        expected = loading_back.side_by_side(exported.whole(images))
        card = _card(model, exported, options, expected.shape[1], agreement)
        with output.writing() as draft, torch.random.fork_rng(devices=[]):
            error = _relative_error(_write_and_run(draft, model, exported, options, card, images), expected)
            tolerance = _INT8_TOLERANCE if agreement else TOLERANCE
            if not error <= tolerance:
                raise TrainingError(
                    f"loaded back, the export differs from {options.model} by {error:.1e}, over {tolerance:g}; "
                    "nothing was written"
                )
            if not options.one_file:
                (draft / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
    snippet = _usage(model, exported, options.kind, _opened_path(options))
    return ExportResult(
        out=os.fspath(options.out),
        format=options.kind,
        error=error,
        usage=snippet,
        agreement=agreement,
        notices=said.texts,
    )


def _check_options(options: ExportOptions) -> None:
    check_holds_weights(options.out)
    if options.kind not in _PACKAGES:
        raise unknown("format", options.kind, _PACKAGES)
    require(f"--format {options.kind}", *_PACKAGES[options.kind])
    if options.one_file and options.kind != "onnx":
        raise InputError(f"--format {options.kind} writes a folder, and {options.out} is named like an ONNX file")
    if options.precision not in (None, "fp32", "int8"):
        raise unknown("precision of an export", options.precision, ("fp32", "int8"))
    if options.precision == "int8" and options.kind != "onnx":
        raise InputError("--precision int8 is for --format onnx")
    if options.data and options.precision != "int8":
        raise InputError("--data calibrates --precision int8; leave it out here")
    check_architecture_is_needed([options.model], options.architecture)


def _in_int8(model: NamedModel, options: ExportOptions) -> Quantised:
    if model.task:
        model.task.check_takes_int8()
    data = {"train": options.data} if options.data else model.own_data()
    if not data.get("train"):
        raise InputError(f"int8 is calibrated on your images, and {options.model} names none; give some with --data")
    reading = model.reading(Reading.of(data))
    with messages.held_back():  # Only their pixels are wanted.
        try:
            images = open_images(reading).source
        except InputError as error:
            raise InputError(f"{error}; int8 is calibrated on your images, so give some with --data") from None
    return quantised(model.backbone_for(images, Reading()), images, portable=True)


def _as_format_holds_it(model: NamedModel, options: ExportOptions, backbone: nn.Module) -> _Exported:
    if options.one_file and sum(tensor.nbytes for tensor in backbone.state_dict().values()) > _ONE_FILE_BYTES:
        raise InputError("this model is too large for one ONNX file; give a folder as --out")
    task = model.task
    if task is None:
        return _Exported(backbone, backbone, None)

    classifier = task.timm_classifier() if options.kind == "timm" else None
    if options.kind == "onnx":
        return _Exported(backbone, task.module(backbone, model.weights.preprocessing), task)
    if classifier and state_with_classifier(model.weights, classifier):
        return _Exported(backbone, nn.Sequential(backbone, classifier.layer()), task)
    logger.info(f"The {options.kind} format holds the backbone alone; --format onnx includes the head.")
    return _Exported(backbone, backbone, None)


def _write_and_run(
    draft: Path, model: NamedModel, exported: _Exported, options: ExportOptions, card: str, images: Tensor
) -> Tensor:
    """Write the export, and return what the target library makes of `images` with it."""
    weights = model.weights
    preprocessing = weights.preprocessing
    if options.kind == "hf":
        write_hf_folder(draft, exported.backbone, preprocessing)
        return loading_back.run_hf(draft, images, preprocessing)

    if options.kind == "timm":
        if model.task:
            write_fitted(draft, weights, model.task.stored(), model.task.timm_classifier())
        else:
            architecture = fitted(weights.architecture, preprocessing.size, weights.channels)
            write_timm_folder(draft, architecture, exported.backbone.state_dict(), preprocessing)
        return loading_back.run_timm(draft, images, weights)

    description = describe_input(preprocessing) | (exported.task.onnx_metadata() if exported.task else {})
    file = draft if options.one_file else draft / _ONNX_NAME
    write_onnx(file, exported.whole, exported.output_names, description, card)
    if not options.one_file:
        write_json(draft / "preprocessing.json", description)
    return loading_back.run_onnx(file, images)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    differences = (found - expected).norm(dim=1)
    return float((differences / expected.norm(dim=1).clamp_min(1e-30)).max())


def _opened_path(options: ExportOptions) -> Path:
    """Return the path that the target library is given."""
    if options.kind == "onnx" and not options.one_file:
        return options.out / _ONNX_NAME
    return options.out


def _usage(model: NamedModel, exported: _Exported, kind: str, path: Path) -> str:
    preprocessing = model.weights.preprocessing
    if kind == "onnx" and exported.task and (predicting := exported.task.onnx_usage(preprocessing)):
        return onnx_usage(path, preprocessing, predicting)
    return usage(kind, path, model.weights, adaptor_for(exported.backbone).family, exported.output_names[0])


def _card(
    model: NamedModel, exported: _Exported, options: ExportOptions, width: int, agreement: Agreement | None
) -> str:
    # A card gets published, so it names no local folder.
    name = _opened_path(options).name if options.kind == "onnx" else options.out.resolve().name
    tag = "image-feature-extraction"
    purpose = f"A vision backbone, exported by tutee, that gives {width} features for an image."
    if exported.task:
        tag = exported.task.hub_tag()
        purpose = exported.task.purpose()
    origin = _origin(model, options.kind)
    if agreement:
        origin += f" Any score above was measured in fp32. {agreement.sentence()}"
    return model_card(
        options.kind,
        title=model.summary.backbone if model.summary else public_name(model.name),
        tag=tag,
        description=f"{purpose} {origin}",
        preprocessing=model.weights.preprocessing,
        snippet=_usage(model, exported, options.kind, Path(name)),
    )


def _origin(model: NamedModel, kind: str) -> str:
    """Say how the model was made."""
    if fit := model.fitted_run.read():
        score = fit.timm_sentence() if kind == "timm" else fit.verdict.sentence
        return f"It was fitted on `{public_name(fit.model)}`, whose licence applies. {score}"
    summary = model.summary
    if not (model.settings and summary):
        return f"It was converted from `{public_name(model.weights.name)}`, whose licence applies."

    sentence = verdict(summary, model.run.read_assessment(summary)).sentence
    steps = summary.kept_step
    if not steps:  # The starting weights were kept.
        return sentence
    items = "images"
    if tile := model.settings.data.tile:
        items = f"tiles of {tile[0]} x {tile[1]} pixels (so give it such tiles)"
    start = f", starting from `{public_name(summary.init)}`" if summary.init else ""
    return (
        f"It was trained without labels by {summary.method} on {summary.images:,} {items} for "
        f"{steps:,} steps{start}.\n\n{sentence}"
    )
