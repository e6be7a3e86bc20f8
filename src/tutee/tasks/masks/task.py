"""The task itself. Its parts are in the other files of this folder."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from tutee.config.settings import Reading
from tutee.data.catalogue.split import Split
from tutee.data.images.picture import Picture
from tutee.data.masks.code import MaskCode
from tutee.data.masks.survey import ignoring
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.windows import Windows
from tutee.evaluation.confusion import MEAN_IOU
from tutee.evaluation.scores import HeldOut
from tutee.features.extractor import Extractor
from tutee.features.network import DENSE, FeatureSpec
from tutee.nets.segmentation_head import SegmentationHead
from tutee.system.errors import some
from tutee.tasks.answer_files import Row
from tutee.tasks.base import Claim, FitJob, Fitted, Task
from tutee.tasks.masks.fitting import fit_segmenter
from tutee.tasks.masks.images import MaskReader
from tutee.tasks.masks.judge import MaskJudge
from tutee.tasks.masks.mask_folder import MaskFolder
from tutee.tasks.masks.objective import PixelCrossEntropy
from tutee.tasks.masks.prober import MaskProber
from tutee.tasks.masks.segmenting import PixelClasses, Segmenter, segment
from tutee.tasks.masks.tally import MaskTally, SegmenterScores
from tutee.tasks.tally import Answer
from tutee.tasks.windowed import WindowedImages

_CLASSES_ON_CARD = 20


class Segmentation(Task):
    """A small head on the grids of three depths, run on windows that cover the image."""

    name = "segmentation"
    target = "mask"
    metric = MEAN_IOU
    own_settings = ("ignore", "mask_values", "shrink")
    reads_masks = True
    writer = MaskFolder()
    scores_type = SegmenterScores
    objective = PixelCrossEntropy
    prober = MaskProber
    judge = MaskJudge

    code: MaskCode
    windows: Windows
    commonest: int | None = None
    """The class that most training pixels have."""

    @classmethod
    def has_targets(cls, images: Source) -> np.ndarray:
        return images.has_mask()

    @classmethod
    def claim(cls, split: Split, data: Reading) -> Claim:
        if data.ignore or data.mask_values or data.masks not in ((), ("none",)):
            return Claim.ASKED
        return super().claim(split, data)

    @classmethod
    def fit(cls, job: FitJob) -> Fitted:
        found = fit_segmenter(job)
        task = cls(
            state=found.head,
            classes=found.masks.code.names,
            code=found.masks.code,
            windows=found.windows,
            commonest=int(np.argmax(found.masks.pixels)),
        )
        return Fitted(task, found.backbone, found.train_images, found.dropout)

    @property
    def features(self) -> FeatureSpec:
        return DENSE

    def head(self) -> nn.Module:
        levels = sum(name.startswith("projections.") and name.endswith(".weight") for name in self.state)
        widths = [self.state[f"projections.{level}.weight"].shape[1] for level in range(levels)]
        with torch.device("meta"):
            head = SegmentationHead(widths, len(self.classes), hidden=len(self.state["mix.bias"]))
        head.load_state_dict(self.state, assign=True)
        return head.requires_grad_(False).eval()

    def answers(
        self, extractor: Extractor, images: Source, numbers: np.ndarray, unreadable: dict[str, str]
    ) -> Iterator[Answer]:
        preprocessing = extractor.backbone.preprocessing
        windowed = WindowedImages(images, numbers, preprocessing, self.windows, extractor.placement.workers, unreadable)
        for image, pixels in segment(extractor, self.head(), windowed):
            yield Answer(image.number, pixels)

    def describe(self, output: PixelClasses) -> Row:
        return {"mask": self.code.image_of(output.classes), "names": self.code.labels}

    def tally(self, images: Source, held_out: HeldOut, data: Reading, preprocessing: Preprocessing) -> MaskTally:
        masks = MaskReader(images, ignoring(self.code, data.ignore), preprocessing.pixel_format)
        return MaskTally(masks, held_out, self.classes, self.commonest)

    def module(self, backbone: nn.Module, preprocessing: Preprocessing) -> Segmenter:
        return Segmenter(backbone, self.head(), preprocessing, self.windows).eval()

    def predict_picture(self, module: nn.Module, picture: Picture, preprocessing: Preprocessing) -> np.ndarray:
        assert isinstance(module, Segmenter)
        return self.code.values_of(module.segment(picture).classes)

    def onnx_metadata(self) -> dict[str, Any]:
        return {"classes": self.classes, "window_span": self.windows.span}

    def hub_tag(self) -> str:
        return "image-segmentation"

    def purpose(self) -> str:
        height, width = self.windows.span or self.windows.size
        return (
            f"A segmenter, exported by tutee, that gives logits for {len(self.classes)} classes "
            f"({some(self.classes, _CLASSES_ON_CARD)}) at each pixel. Give it parts of about {height} x {width} "
            "pixels of a larger image, and resize its logits bilinearly to each part's size."
        )
