"""The images that have masks, checked, for `tutee fit` and `tutee eval`."""

from tutee.data.catalogue.split import Split
from tutee.data.masks.survey import MaskSurvey, survey_masks
from tutee.data.preprocess import Preprocessing
from tutee.data.windows import Windows
from tutee.evaluation.segmenter import WindowedImages
from tutee.runs.terminal import Terminal
from tutee.system.errors import InputError, some


def masked_parts(
    split: Split, preprocessing: Preprocessing, windows: Windows, workers: int, terminal: Terminal
) -> tuple[WindowedImages, WindowedImages | None, MaskSurvey]:
    """The training images, the held-out ones if any has a mask, and the classes."""
    if not len(numbers := split.train.masked()):
        raise InputError(f"no image of {split.train.location} has a mask; give their folder with --masks")
    with terminal.counting("Reading the masks", len(numbers)) as advance:
        masks = survey_masks(split.train, numbers.tolist(), split.layout, advance)
    ignored = f", and {some(masks.code.ignored_names)} is unlabelled" if masks.code.ignored else ""
    masks.notices.append(f"The masks have {len(masks.pixels)} classes ({some(masks.code.names, 16)}){ignored}.")
    train, val = WindowedImages(split.train, numbers, preprocessing, windows, masks.code, workers), None
    if split.val and len(held_out := split.val.masked()):
        val = WindowedImages(split.val, held_out, preprocessing, windows, masks.code, workers)
    if bare := len(split.train) + len(split.val or ()) - len(numbers) - (len(val.numbers) if val else 0):
        masks.notices.append(f"{bare:,} images have no mask, and are not used.")
    with terminal.waiting("Checking the masks"):
        for part in filter(None, (train, val)):
            part.check()
    return train, val, masks
