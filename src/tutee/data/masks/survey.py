"""Finding the classes of a data set's masks by reading all its training masks."""

import logging
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tutee.config.settings import Layout
from tutee.data.images.masks import BACKGROUND, COLOUR, UNLABELLED, Mask, packed
from tutee.data.masks.blending import COMPRESSION_ERROR, PixelCounts, colour_distances, painted_values
from tutee.data.masks.code import MaskCode, value_name
from tutee.data.masks.instances import InstanceEvidence
from tutee.data.masks.runs import value_counts
from tutee.data.sources.source import Source
from tutee.data.words import folded
from tutee.system.errors import InputError, UnreadableImage, some
from tutee.system.messages import held_back

logger = logging.getLogger(__name__)

MAX_CLASSES = 1024
_MAX_COLOURS = 300_000


@dataclass
class MaskSurvey:
    """What reading every training mask has found."""

    code: MaskCode
    pixels: list[int]
    """The number of pixels of each class."""
    checksum: int
    """It changes when any of the masks does."""

    @property
    def weights(self) -> list[float]:
        """The weight of each class in the loss.

        mIoU counts every class alike, so rare ones weigh more, though not so much more that they spread.
        """
        shares = np.array(self.pixels) / sum(self.pixels)
        weights = np.maximum(shares, 1e-4) ** -0.3
        return (weights / (weights @ shares)).round(4).tolist()


@dataclass
class _Statistics:
    """What the masks that have been read so far contain."""

    by_value: PixelCounts = field(default_factory=PixelCounts)
    by_colour: PixelCounts = field(default_factory=PixelCounts)
    """The same pixels, with a palette's colours in place of its indices."""
    by_name: Counter[str] = field(default_factory=Counter)
    """The pixels of each class, in the masks that name their classes."""
    spellings: dict[str, str] = field(default_factory=dict)
    """The first spelling that was met of each such name."""
    instances: InstanceEvidence = field(default_factory=InstanceEvidence)
    palette: dict[int, int] = field(default_factory=dict)
    """The colour of each index that is in use."""
    palettes_agree: bool = True
    any_lossy: bool = False
    any_with_1_and_255: bool = False
    checksum: int = 0

    def add(self, mask: Mask) -> None:
        self.checksum = zlib.crc32(np.ascontiguousarray(mask.values).data, self.checksum)
        if mask.names:
            self._add_named(mask)
        else:
            self._add_numbered(mask)

    def _add_named(self, mask: Mask) -> None:
        self.checksum = zlib.crc32(ascii(mask.names).encode(), self.checksum)
        for value, count in value_counts(mask.values).items():
            name = mask.name_of(value)
            spelling = self.spellings.setdefault(folded(name), name)
            self.by_name[spelling] += count

    def _add_numbered(self, mask: Mask) -> None:
        self.by_value.add(mask.values)
        self.instances.add(mask.values)
        self.any_lossy |= mask.lossy
        self.any_with_1_and_255 |= 1 in mask.values and 255 in mask.values
        if mask.palette is None:
            self.by_colour.add(mask.values)
            return

        self.by_colour.add(mask.palette[mask.values])
        for index in value_counts(mask.values):
            colour = int(mask.palette[index])
            if self.palette.setdefault(index, colour) != colour:
                self.palettes_agree = False

    @property
    def must_go_by_colour(self) -> bool:
        """Whether a palette's indices mean nothing, as the palettes differ or other masks have only colours."""
        if not self.palette:
            return False
        return not self.palettes_agree or max(self.by_value.total) >= COLOUR


def _parse_ignored(value: int | str, index_of: Mapping[int, int]) -> int:
    """Parse one value of `--ignore`. A colour becomes its palette index, if `index_of` has one for it."""
    text = str(value).strip()
    if re.fullmatch(r"-?\d+", text):
        return int(text)

    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        bands = list(bytes.fromhex(text[1:]))
    elif re.fullmatch(r"\d{1,3}(, ?\d{1,3}){2}", text):
        bands = [min(int(band), 255) for band in text.split(",")]
    else:
        raise InputError(f"--ignore takes a number, or a colour as #e0e0c0 or 224,224,192; not '{value}'")
    colour = int(packed(np.array(bands)))
    return index_of.get(colour, colour)


def ignoring(code: MaskCode, ignore: Sequence[int | str]) -> MaskCode:
    """Return a fitted model's code with further unlabelled values, which new masks may have."""
    if code.labels:
        names = list(map(str, ignore))
        classes = [name for name in names if name in code.labels]
        extended = code.model_copy(update={"ignored_labels": (*code.ignored_labels, *names)})
    else:
        index_of = {colour: index for index, colour in enumerate(code.palette)}
        values = [_parse_ignored(value, index_of) for value in ignore]
        classes = [value_name(value) for value in values if value in code.values]
        extended = code.model_copy(update={"ignored": (*code.ignored, *values)})
    if classes:
        raise InputError(f"--ignore names {some(classes)}, which is one of the model's classes; leave it out")
    return extended


def _check_class_count(names: Sequence[str]) -> None:
    if 2 <= len(names) <= MAX_CLASSES:
        return
    message = f"segmentation takes 2 to {MAX_CLASSES:,} classes, and the training masks have {len(names):,}"
    if names:
        message += f" ({some(names)})"
    raise InputError(message)


def _survey_named(statistics: _Statistics, ignore: Sequence[int | str]) -> MaskSurvey:
    """Find the classes of masks that name them. The background comes first."""
    if statistics.by_value.total:
        raise InputError("some masks name their classes and others only number them; give all of them one form")
    pixels = statistics.by_name
    ignored = tuple(map(str, ignore))
    for name in ignored:
        if name not in pixels:
            raise InputError(f"--ignore takes one of the masks' classes ({some(sorted(pixels), 16)}); not '{name}'")

    labels = sorted(pixels.keys() - {UNLABELLED, *ignored}, key=lambda name: (name != BACKGROUND, name))
    _check_class_count(labels)
    code = MaskCode(values=tuple(range(len(labels))), labels=tuple(labels), ignored_labels=ignored)
    return MaskSurvey(code, [pixels[name] for name in labels], statistics.checksum)


def _nearest_painted(value: int, painted: Sequence[int]) -> int:
    """Return the value that compression has made of a colour that the user knows, or else that colour itself."""
    distances = colour_distances(painted, value)
    if distances.min() > COMPRESSION_ERROR:
        return value
    return painted[int(distances.argmin())]


def _ignored_by_user(statistics: _Statistics, found: Sequence[int], blended: bool, layout: Layout) -> list[int]:
    """Return the values that `--ignore` means."""
    index_of = {}
    if not statistics.must_go_by_colour:
        index_of = {colour: index for index, colour in statistics.palette.items()}
    ignored = [_parse_ignored(value, index_of) for value in layout.ignore]
    if blended:
        ignored = [_nearest_painted(value, found) for value in ignored]

    absent = [value_name(value) for value in ignored if value not in found]
    if absent:
        logger.info(f"No training mask has {some(absent)}, which --ignore names.")
    return ignored


def _ignored_by_convention(found: Sequence[int]) -> list[int]:
    """Return those of the sorted values that usually mean "unlabelled": negative ones, or 255 after class numbers."""
    if 254 in found:  # The numbers simply go on.
        return []
    if found[0] < 0:
        return [value for value in found if value < 0]
    if len(found) <= 2 or found[-1] != 255:
        return []

    highest = found[-2]
    if highest < 50 or (1 in found and highest < 200):
        logger.info("The masks number their classes, so 255 is taken for unlabelled; --ignore names other values.")
        return [255]
    logger.info("255 is taken for a class; if it marks unlabelled pixels, give --ignore 255.")
    return []


def _are_instances(statistics: _Statistics, ignored: Sequence[int], layout: Layout) -> bool:
    if layout.mask_values:
        return layout.mask_values == "instances"
    guess = statistics.instances.guess(ignored)
    if guess.is_certain:
        logger.info(
            "Each object has its own number, so the masks hold instances, and all objects are one class against the "
            "background. If the numbers are classes, give --set data.mask_values=classes."
        )
    elif guess.max_objects >= 4:
        logger.info(
            f"The values 1 to {guess.max_objects} are taken for classes, but look like instances: each is one region. "
            "To fit objects against the background, give --set data.mask_values=instances."
        )
    return guess.is_certain


def _check_class_values(values: Sequence[int]) -> None:
    """Refuse classes that a predicted mask could not be written with."""
    _check_class_count(list(map(value_name, values)))
    unwritable = [value_name(value) for value in values if value < 0 or 2**16 <= value < COLOUR]
    if unwritable:
        raise InputError(f"a mask's classes are 0 to 65,535 or colours; renumber or --ignore {some(unwritable)}")


def _find_code(statistics: _Statistics, layout: Layout) -> MaskCode:
    """Decide which values of numbered or coloured masks are classes."""
    by_colour = statistics.must_go_by_colour
    counts = statistics.by_colour if by_colour else statistics.by_value
    painted = painted_values(counts, statistics.any_lossy)
    blended = painted is not None
    found = sorted(painted or counts.total)

    ignored = _ignored_by_user(statistics, found, blended, layout)
    white_is_one = not ignored and found == [0, 1, 255] and not statistics.any_with_1_and_255
    if white_is_one:
        found = [0, 1]
        logger.info("Some masks have 1 and others 255, so those are one class; --ignore 255 takes 255 for unlabelled.")
    if not ignored:
        ignored = _ignored_by_convention(found)

    instances = not blended and _are_instances(statistics, ignored, layout)
    palette: tuple[int, ...] = ()
    if instances:
        values: tuple[int, ...] = (0, 1)
        by_colour = False
    else:
        values = tuple(value for value in found if value not in ignored)
        if statistics.palette and not by_colour:
            palette = tuple(statistics.palette.get(index, index) for index in range(256))
    _check_class_values(values)

    if blended:
        logger.info(
            f"The masks' edges are blended, so each pixel is the nearest of {some(map(value_name, found), 16)}. A "
            "class only a few pixels wide may be lost that way; PNG files without smoothing keep it."
        )
    return MaskCode(
        values=values,
        ignored=tuple(ignored),
        by_colour=by_colour,
        blended=blended,
        palette=palette,
        white_is_one=white_is_one,
        instances=instances,
    )


def _survey_numbered(statistics: _Statistics, layout: Layout) -> MaskSurvey:
    code = _find_code(statistics, layout)
    counts = statistics.by_colour if code.by_colour else statistics.by_value

    # A mask with one pixel of each value shows which class each value's pixels belong to.
    every_value = Mask(np.array([list(counts.total)]))
    classes = code.classes_of(every_value).classes[0]
    with_ignored = np.bincount(classes + 1, list(counts.total.values()), len(code.values) + 1)
    return MaskSurvey(code, with_ignored[1:].astype(int).tolist(), statistics.checksum)


def _read_statistics(source: Source, numbers: Iterable[int], advance: Callable[[int], None] | None) -> _Statistics:
    statistics = _Statistics()
    last_failure = ""
    for number in numbers:
        try:
            statistics.add(source.read_mask(number))
        except UnreadableImage as error:  # Each is reported when its image is used.
            last_failure = f"; {source.path(number)}: {error}"
        if len(statistics.by_value.total) > _MAX_COLOURS:
            raise InputError(f"the masks have very many colours, as pictures do; see the mask of {source.path(number)}")
        if advance:
            advance(1)
    if not statistics.by_value.total and not statistics.by_name:
        raise InputError(f"no mask of {source.location} can be read{last_failure}")
    return statistics


def survey_masks(
    source: Source, numbers: Iterable[int], layout: Layout, advance: Callable[[int], None] | None = None
) -> MaskSurvey:
    """Read the masks of these images and return their classes. What had to be assumed is logged.

    `advance` is called with 1 after each mask, for a progress bar.
    """
    statistics = _read_statistics(source, numbers, advance)
    # A caller may go on without masks that are refused, and what was assumed about them then does not matter.
    with held_back() as messages:
        if statistics.by_name:
            survey = _survey_named(statistics, layout.ignore)
        else:
            survey = _survey_numbered(statistics, layout)
    messages.pass_on()
    return survey
