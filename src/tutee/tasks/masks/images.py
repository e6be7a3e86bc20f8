"""The images that have masks, and the reading of those."""

import logging
from typing import NamedTuple

import numpy as np

from tutee.data.catalogue.split import Split
from tutee.data.images.pixels import PixelFormat
from tutee.data.masks.code import MaskCode
from tutee.data.masks.files import NAMES_FILE
from tutee.data.masks.survey import MaskSurvey, survey_masks
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.windows import Windows
from tutee.system import terminal
from tutee.system.errors import InputError, some
from tutee.tasks.windowed import WindowedImages

logger = logging.getLogger(__name__)


class MaskReader(NamedTuple):
    """Reads the masks of a source as class numbers, with -1 for an unlabelled pixel."""

    source: Source
    code: MaskCode
    pixel_format: PixelFormat
    strict: bool = True
    """Whether a value that is no class is an error, or counts as unlabelled."""

    def read(self, number: int, shape: tuple[int, ...]) -> np.ndarray:
        """Return the mask of an image of this shape."""
        path = self.source.path(number)
        classes, unknown = self.code.classes_of(self.source.read_mask(number, self.pixel_format))
        if classes.shape != shape:
            raise InputError(
                f"{path} is {shape[0]}x{shape[1]} and its mask is {classes.shape[0]}x{classes.shape[1]}; a mask needs "
                "its image's size. Correct it, or leave the image out with --exclude"
            )
        if not (unknown and self.strict):
            return classes
        if self.code.labels and unknown[0].isdecimal():
            raise InputError(
                f"the mask of {path} numbers its classes, and the model's have names ({some(self.code.labels)}); "
                f"name each number on a line of {NAMES_FILE} beside the masks"
            )
        raise InputError(
            f"the mask of {path} has {some(unknown)}, which no training mask has; add training "
            f"images of that class, or give --ignore {unknown[0]}"
        )


class MaskedImages(NamedTuple):
    """Those images of one part that have masks and are used."""

    source: Source
    numbers: np.ndarray
    code: MaskCode
    strict: bool = True

    def windowed(
        self, preprocessing: Preprocessing, windows: Windows, workers: int, unreadable: dict[str, str]
    ) -> WindowedImages:
        masks = MaskReader(self.source, self.code, preprocessing.pixel_format, self.strict)
        return WindowedImages(self.source, self.numbers, preprocessing, windows, workers, unreadable, masks)


class MaskedParts(NamedTuple):
    """The training images that have masks, the held-out ones if any has, and the classes."""

    train: MaskedImages
    val: MaskedImages | None
    survey: MaskSurvey

    @classmethod
    def of(cls, split: Split) -> "MaskedParts":
        numbers = split.train.masked()
        if not len(numbers):
            raise InputError(f"no image of {split.train.location} has a mask; give their folder with --masks")
        with terminal.counting("Reading the masks", len(numbers)) as advance:
            survey = survey_masks(split.train, numbers.tolist(), split.layout, advance)
        code = survey.code
        ignored = f", and {some(code.ignored_names)} is unlabelled" if code.ignored else ""
        logger.info(f"The masks have {len(survey.pixels)} classes ({some(code.names, 16)}){ignored}.")

        val = None
        unused = len(split.train) + len(split.val or ()) - len(numbers)
        if split.val and len(split.val.masked()):
            val = MaskedImages(split.val, split.val.masked(), code)
            unused -= len(val.numbers)
        if unused:
            logger.info(f"{unused:,} images have no mask, and are not used.")
        return cls(MaskedImages(split.train, numbers, code), val, survey)

    def check(self, preprocessing: Preprocessing, workers: int, unreadable: dict[str, str]) -> None:
        """Read every image with its mask, so that a bad one is refused before any costly work."""
        tiny = Windows(size=(8, 8))
        with terminal.waiting("Checking the masks"):
            for part in filter(None, (self.train, self.val)):
                labelled = [
                    (image.classes >= 0).any() for image in part.windowed(preprocessing, tiny, workers, unreadable)
                ]
                if not any(labelled):
                    raise InputError(f"every pixel of the masks of {part.source.location} is unlabelled; see --ignore")
