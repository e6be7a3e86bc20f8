"""The protocol of a task: its targets and features, and how it fits, answers, scores, writes and exports."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from tutee.config.settings import LabelType, Reading
from tutee.data.catalogue.split import Split
from tutee.data.images.picture import Picture
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.evaluation.scores import HeldOut, Metric
from tutee.evaluation.suspects import Ranked
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet, FeatureTable, none_readable
from tutee.features.extractor import Extractor
from tutee.features.network import POOLED, FeatureSpec, PooledFeatures
from tutee.features.placement import Placement
from tutee.model_io.fitted_folder import StoredHead, TimmClassifier
from tutee.system import terminal
from tutee.system.errors import InputError
from tutee.tasks.answer_files import AnswerTable, AnswerWriter, Row
from tutee.tasks.judge import Judge
from tutee.tasks.objective import FineTuner, Objective
from tutee.tasks.panels import ReportPanel
from tutee.tasks.prober import Prober
from tutee.tasks.tally import Answer, Scores, Tally


class Claim(enum.IntEnum):
    """How strongly some data and its settings call for a task."""

    NONE = 0
    HAS_TARGETS = 1
    ASKED = 2


@dataclass(frozen=True, kw_only=True)
class HeadJob:
    """What a head on a frozen backbone is fitted from."""

    train: Source
    data: Reading
    survey: Survey
    """Of the training images."""
    backbone: Backbone
    size_was_asked: bool
    """Whether the user chose the backbone's input size."""
    placement: Placement
    seed: int
    quick: bool = False
    """Whether the head only has to tell backbones apart, so that a rough one will do."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The task adds the images that it had to skip."""

    def pooled_features(self, numbers: np.ndarray, backbone: Backbone, spec: FeatureSpec = POOLED) -> FeatureTable:
        """Return the features of those of these training images that can be read, by way of the cache."""
        images = CropSet(self.train, numbers, backbone.preprocessing, self.placement.workers)
        with terminal.counting("Embedding", len(numbers)) as advance:
            table = Extractor(backbone, self.placement, spec, cached=True).table(images, advance)
        self.unreadable.update(images.unreadable)
        if not len(table.numbers):
            raise none_readable(images.source, images.unreadable)
        return table


@dataclass(frozen=True, kw_only=True)
class FitJob(HeadJob):
    """What `tutee fit` gives a task. The held-out images are there to be checked, and must choose nothing."""

    split: Split
    earlier: "Task | None"
    """The head that the model came with, if it is a fitted run."""
    fine_tuner: FineTuner | None
    """None unless the backbone is to be trained too."""
    download: Backbone | None
    """The model that the backbone was adapted from, or else the backbone itself. None asks for no comparison."""
    unlabelled: int | None = None
    """The most images without a target that may be learnt from, if the user has said so."""
    resumed_images: np.ndarray | None = None
    """The images that an interrupted fine-tuning trains on, where they were not drawn as they would be today."""


class Fitted(NamedTuple):
    """The model to keep, and what its record says of the fit."""

    task: "Task"
    backbone: Backbone
    train_images: int
    regularisation: float | None = None
    """What the training images chose for the head, such as an L2 strength."""
    cross_validated: float | None = None
    """The score on training images that the head was not fitted to."""
    description: str = ""
    """A sentence on what the head reads and has learnt from, where the fit had a choice."""
    rivals: Sequence["Rival"] = ()
    to_label: Ranked | None = None
    """The training images whose targets would tell most."""
    panels: Sequence[ReportPanel] = ()
    """What the report shows of the training images."""
    unlabelled: Sequence[int] = ()
    """The training images without a target that it has learnt from."""


TIMM_RIVAL = "backbone/ as timm loads it"
"""The title of the rival that takes the head's place where timm cannot run that."""


class Rival(NamedTuple):
    """A simpler model from the same targets, which the report sets beside the kept one."""

    title: str
    """As it stands within a sentence."""
    task: "Task"
    backbone: Backbone
    cross_validated: float | None


class Task(BaseModel, ABC):
    """One kind of answer. The class knows how to fit a head, and an instance is a fitted head.

    The fields are stored in the metadata of head.safetensors. A subclass must define `name`, `target`, `metric` and
    the four abstract methods. All else has a default that suits one linear layer on pooled features, with one row of
    a table for each image.
    """

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    name: ClassVar[str]
    """As --task and the stored files spell it."""
    target: ClassVar[str]
    """What one image's target is called, such as "label"."""
    metric: ClassVar[Metric]
    own_settings: ClassVar[tuple[str, ...]] = ("tile",)
    """The `data` settings that it takes, among those that some tasks have no use for."""
    reads_masks: ClassVar[bool] = False
    """If not, a file that looks like a mask but belongs to no image gets an answer like any other image."""
    writer: ClassVar[AnswerWriter] = AnswerTable({"prediction": float})
    scores_type: ClassVar[type[Scores]] = Scores
    label_type: ClassVar[LabelType | None] = None
    """What a table's cells are taken for when this task is asked for."""
    output_names: ClassVar[tuple[str, ...]] = ("logits",)
    """Of the exported model."""
    draws_maps: ClassVar[bool] = False
    """Whether `heat_map` can draw its answers."""
    objective: ClassVar[type[Objective] | None] = None
    """The head and the loss for --finetune."""
    prober: ClassVar[type[Prober] | None] = None
    """Measures any backbone by these targets, for `tutee eval --probe`."""
    judge: ClassVar[type[Judge] | None] = None
    """Does so while a run trains, to choose its weights and to give its verdict."""

    state: Mapping[str, Tensor] = Field(exclude=True, repr=False)
    """The head's weights."""
    classes: list[str] = []
    tile: tuple[int, int] | None = None
    """The size of the tiles that it was fitted on, if any."""

    # Targets and fitting.

    @classmethod
    def plural(cls) -> str:
        return cls.target + ("es" if cls.target.endswith("x") else "s")

    @classmethod
    @abstractmethod
    def has_targets(cls, images: Source) -> np.ndarray:
        """Return whether each image has a target in this task's column of the catalogue."""

    @classmethod
    def learns_from(cls, images: Source) -> np.ndarray:
        """Return whether a fit may have learnt from each training image, whose twins are then never scored."""
        return cls.has_targets(images)

    @classmethod
    def claim(cls, split: Split, data: Reading) -> Claim:
        """Say how strongly the data calls for this task, for a `fit` that was given no --task."""
        if cls.has_targets(split.train).any():
            return Claim.HAS_TARGETS
        return Claim.NONE

    @classmethod
    def classes_in(cls, images: Source) -> list[str]:
        """Return the classes that a fit would have, if they are known without reading any file."""
        return []

    @classmethod
    @abstractmethod
    def fit(cls, job: FitJob) -> Fitted:
        """Fit a head on the training images."""

    def stored(self) -> StoredHead:
        return StoredHead({"name": self.name, **self.model_dump(mode="json")}, self.state)

    # Answers.

    @property
    def features(self) -> FeatureSpec:
        """What the head reads of the backbone."""
        return POOLED

    def head(self) -> nn.Module:
        """Return the module that takes the features to the output."""
        outputs, width = self.state["weight"].shape
        layer = nn.Linear(width, outputs, device="meta")
        layer.load_state_dict({name: self.state[name] for name in ("weight", "bias")}, assign=True)
        return layer.requires_grad_(False).eval()

    def answers(
        self, extractor: Extractor, images: Source, numbers: np.ndarray, unreadable: dict[str, str]
    ) -> Iterator[Answer]:
        """Yield an answer for each of these images in turn. One that cannot be read goes to `unreadable` instead."""
        crops = CropSet(images, numbers, extractor.backbone.preprocessing, extractor.placement.workers)
        crops.unreadable = unreadable
        head = self.head().to(extractor.placement.device)
        for batch, features in extractor.stream(crops):
            yield from map(Answer, batch.numbers.tolist(), self.outputs(head, *features))

    def outputs(self, head: nn.Module, features: Tensor) -> Iterable[Any]:
        """Return the output for each row of features: by default the head's, on the CPU."""
        return head(features).float().cpu()

    @abstractmethod
    def describe(self, output: Any) -> Row:
        """Turn one answer's output into what `writer` writes for it: by default, a value for each of its columns."""

    def with_threshold(self, threshold: float) -> Self:
        """Return the same head with the user's own --threshold."""
        raise InputError(f"{self.name} has no threshold; leave out --threshold")

    def heat_map(self, output: Any) -> Image.Image:
        """Return one answer's output as a picture of its image's size."""
        raise NotImplementedError

    def caveats(self) -> Iterable[str]:
        """Return what `predict` should say of all this head's answers."""
        return ()

    # Scores.

    def scorable(self, images: Source, chosen: np.ndarray) -> np.ndarray:
        """Return whether each image is among the chosen ones and has a target that this head could get right."""
        return chosen & self.has_targets(images)

    def why_unscorable(self, images: Source, chosen: np.ndarray) -> str:
        """Say why `scorable` found none."""
        return f"no image of {images.location} has a {self.target}"

    @abstractmethod
    def tally(self, images: Source, held_out: HeldOut, data: Reading, preprocessing: Preprocessing) -> Tally:
        """Return an empty tally, which compares answers for these images with their targets."""

    # `tutee.load` and exports.

    def module(self, backbone: nn.Module, preprocessing: Preprocessing) -> nn.Module:
        """Return the timm model and the head as one module, which takes normalised images."""
        if self.features.depths:
            backbone = PooledFeatures(backbone, preprocessing, self.features, fast=False)
        return nn.Sequential(backbone, self.head()).eval()

    def predict_picture(self, module: nn.Module, picture: Picture, preprocessing: Preprocessing) -> Any:
        """Return what `tutee.load(RUN).predict` gives for one image. `module` comes from `self.module`."""
        return self.describe(self.output_for(module, picture, preprocessing))

    def output_for(self, module: nn.Module, picture: Picture, preprocessing: Preprocessing) -> Any:
        if self.tile and any(side > 2 * tile for side, tile in zip(picture.size, self.tile, strict=True)):
            raise InputError(f"the model takes tiles of {self.tile[0]}x{self.tile[1]}; give one, or use tutee.predict")
        crops = torch.from_numpy(preprocessing.crop(picture).copy())[None]
        reader, head = module.children()
        (output,) = self.outputs(head, reader(preprocessing.inputs(crops, next(module.parameters()))))
        return output

    def timm_classifier(self) -> TimmClassifier | None:
        """Return the head in the form in which timm could load it with the backbone."""
        return None

    def onnx_metadata(self) -> dict[str, Any]:
        """Return what a user of the ONNX file needs beside the preprocessing."""
        return {}

    def scored_by(self, data: Reading) -> Self:
        """Return the task as it reads the targets of new images under these settings."""
        return self

    def check_takes_int8(self) -> None:
        """Refuse a backbone in int8, if its rounding would break what the answers promise."""

    def onnx_usage(self, preprocessing: Preprocessing) -> str | None:
        """Return the code of `predict(image)` for the model card, where an answer is more than the graph's output.

        It may use `np` and `run`, which `model_io.model_card.onnx_usage` defines.
        """
        return None

    def hub_tag(self) -> str:
        """Return the `pipeline_tag` of the model card."""
        return "other"

    def purpose(self) -> str:
        """Return the first sentence of the model card."""
        return f"A model for {self.name}, exported by tutee."


def checked_probability(threshold: float) -> float:
    if not 0 <= threshold <= 1:
        raise InputError(f"this model's --threshold lies between 0 and 1, and {threshold:g} does not")
    return threshold
