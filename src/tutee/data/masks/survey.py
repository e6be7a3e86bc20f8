"""Finding the classes of a data set's masks from a look at all its training masks."""

import logging
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from tutee.config.settings import Layout
from tutee.data.images.masks import BACKGROUND, COLOUR, UNLABELLED, Mask, packed, unpacked
from tutee.data.images.picture import Pixels
from tutee.data.masks.code import MaskCode, runs, value_name
from tutee.data.sources.source import Source
from tutee.data.words import folded
from tutee.system.errors import InputError, UnreadableImage, some
from tutee.system.messages import held_back

logger = logging.getLogger(__name__)

MOST_CLASSES = 1024
_SOLID = 0.25  # Of a class's pixels, at least this share lies within a region of its own value.
_NEAR = 24  # Lossy compression moves a colour by less than this.
_CLOSE_LOOKS = 32


def _parsed(value: int | str, index_of: Mapping[int, int]) -> int:
    """A number, or a colour, which a palette may give an index."""
    text = str(value).strip()
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if (hexadecimal := re.fullmatch(r"#[0-9a-fA-F]{6}", text)) or re.fullmatch(r"\d{1,3}(, ?\d{1,3}){2}", text):
        bands = list(bytes.fromhex(text[1:])) if hexadecimal else text.split(",")
        colour = int(packed(np.array(bands, int).clip(max=255)))
        return index_of.get(colour, colour)
    raise InputError(f"--ignore takes a number, or a colour as #e0e0c0 or 224,224,192; not '{value}'")


def ignoring(code: MaskCode, ignore: Sequence[int | str]) -> MaskCode:
    """A fitted model's code, for new masks that have further unlabelled values."""
    more: dict[str, object]
    if code.labels:
        more, own = {"ignored_labels": (*code.ignored_labels, *map(str, ignore))}, set(code.labels)
        clashing = [str(name) for name in ignore if str(name) in own]
    else:
        values = [_parsed(value, {colour: index for index, colour in enumerate(code.palette)}) for value in ignore]
        more, clashing = {"ignored": (*code.ignored, *values)}, [value_name(x) for x in values if x in code.values]
    if clashing:
        raise InputError(f"--ignore names {some(clashing)}, which is one of the model's classes; leave it out")
    return code.model_copy(update=more)


def _distances(values: Sequence[int], value: int) -> Pixels:
    return np.abs(unpacked(np.array(values, np.int64)) - unpacked(np.array(value))).max(1)


def _counts(values: Pixels) -> dict[int, int]:
    distinct, places, lengths = runs(values)
    return dict(zip(distinct.tolist(), np.bincount(places, lengths).astype(int).tolist(), strict=True))


@dataclass
class MaskSurvey:
    """What a look at every training mask found."""

    code: MaskCode
    pixels: list[int]
    """Of each class."""
    checksum: int
    notices: list[str] = field(default_factory=list)  # BRIDGE: they are logged.

    @property
    def weights(self) -> list[float]:
        """For the loss. mIoU counts every class alike, so rare ones weigh more, though not so much that they spread."""
        shares = np.array(self.pixels) / sum(self.pixels)
        weights = np.maximum(shares, 1e-4) ** -0.3
        return (weights / (weights @ shares)).round(4).tolist()


@dataclass
class _Tally:
    """The pixels of each value, and those among them that equal their neighbours."""

    pixels: Counter[int] = field(default_factory=Counter)
    inner: Counter[int] = field(default_factory=Counter)
    between: Counter[int] = field(default_factory=Counter)
    """Grey pixels that have both a darker and a brighter neighbour, as those of a smoothed edge do."""

    def add(self, values: Pixels) -> None:
        corner = values[:-1, :-1]
        self.pixels.update(_counts(values))
        self.inner.update(_counts(corner[(corner == values[1:, :-1]) & (corner == values[:-1, 1:])]))
        if values.dtype == np.uint8 or 0 <= values.min() <= values.max() < 256:
            grey, around = values.astype(np.uint8), np.ones((3, 3), np.uint8)
            self.between.update(_counts(grey[(cv2.erode(grey, around) < grey) & (grey < cv2.dilate(grey, around))]))

    def blended_from(self, lossy: bool) -> list[int] | None:
        """The values that were painted, if most values come from smoothing or compressing the edges between those."""
        ranked = [value for value, _ in self.pixels.most_common()]
        solid = [value for value in ranked if self.inner[value] >= _SOLID * self.pixels[value]]
        thin = set(ranked) - set(solid)
        on_ramps = sum(self.between[value] for value in thin) >= 0.95 * sum(self.pixels[value] for value in thin)
        if len(thin) >= 2 and len(solid) == 2 and on_ramps and abs(solid[0] - solid[1]) > 127:
            return solid
        numbered = max(value for value in (0, *ranked) if value != 255) < 200
        if len(thin) < max(3, len(solid) / 2) or (not lossy and (numbered or len(ranked) <= 16)):
            return None
        near, painted = min(_NEAR, int(np.ptp(unpacked(np.array(ranked)))) // 6), list[int]()

        def take(values: Sequence[int]) -> None:
            for value in values[: 4 * MOST_CLASSES]:
                common = self.pixels[value] > 1e-3 * self.pixels[solid[1:2][0] if painted and solid[1:] else value]
                if common and (_distances(painted, value) > near).all():
                    painted.append(value)

        take(solid)
        if painted:  # A thin line forms no region, but no mixture lies outside the range of what is mixed.
            low, high = (end(unpacked(np.array(painted)), 0) for end in (np.min, np.max))
            colours = unpacked(np.array(ranked))
            take(np.array(ranked)[((colours < low - 3 * near) | (colours > high + 3 * near)).any(1)][:1].tolist())
        return painted if len(painted) > 1 else None


@dataclass
class _Objects:
    """The signs that masks number their objects, and not their classes."""

    values: list[frozenset[int]] = field(default_factory=list)
    """Of each mask, without 0."""
    regions: int = 0
    whole_regions: int = 0

    def add(self, values: Pixels) -> None:
        self.values.append(frozenset(_counts(values)) - {0})
        for value in sorted(self.values[-1])[:_CLOSE_LOOKS] if len(self.values) <= _CLOSE_LOOKS else ():
            self.regions += 1
            self.whole_regions += cv2.connectedComponents((values == value).astype(np.uint8))[0] == 2

    def most_counted(self, ignored: Sequence[int]) -> tuple[int, bool]:
        """The most objects in a mask, if each may be one; and whether that is the only way to read them."""
        each = [own for values in self.values if (own := values - set(ignored))]
        if len(each) < 2 or self.whole_regions < 0.9 * self.regions:
            return 0, False
        counts, uses = set(map(len, each)), Counter(value for own in each for value in own)
        if len(uses) > 8 and len(uses) >= 0.9 * uses.total():  # Hardly any value is in two masks.
            return max(counts), True
        if sum(max(own) == len(own) for own in each) >= 0.9 * len(each):  # Each mask counts from 1, without gaps.
            return max(counts), max(counts) >= 8 and len(counts) >= 4
        return 0, False


@dataclass
class _Seen:
    """What the masks that were read so far have."""

    stored: _Tally = field(default_factory=_Tally)
    shown: _Tally = field(default_factory=_Tally)
    """With a palette's colours in place of its indices."""
    objects: _Objects = field(default_factory=_Objects)
    named: Counter[str] = field(default_factory=Counter)
    """The pixels of each class, in masks that name theirs."""
    spellings: dict[str, str] = field(default_factory=dict)
    palette: dict[int, int] = field(default_factory=dict)
    palettes_agree: bool = True
    lossy: bool = False
    white_beside_one: bool = False
    checksum: int = 0

    def add(self, mask: Mask) -> None:
        self.checksum = zlib.crc32(np.ascontiguousarray(mask.values).data, self.checksum)
        if mask.names:
            self.checksum = zlib.crc32(ascii(mask.names).encode(), self.checksum)
            for value, count in _counts(mask.values).items():
                name = mask.name_of(value)
                self.named[self.spellings.setdefault(folded(name), name)] += count
            return
        self.stored.add(mask.values)
        self.shown.add(mask.values if mask.palette is None else mask.palette[mask.values])
        self.objects.add(mask.values)
        self.lossy |= mask.lossy
        self.white_beside_one |= 1 in mask.values and 255 in mask.values
        for index in _counts(mask.values) if mask.palette is not None else ():
            assert mask.palette is not None
            self.palettes_agree &= self.palette.setdefault(index, int(mask.palette[index])) == mask.palette[index]


def _check_count(names: Sequence[str]) -> None:
    if not 2 <= len(names) <= MOST_CLASSES:
        raise InputError(
            f"segmentation takes 2 to {MOST_CLASSES:,} classes, and the training masks have {len(names):,}"
            + (f" ({some(names)})" if names else "")
        )


def _by_names(seen: _Seen, ignore: Sequence[int | str]) -> MaskSurvey:
    if seen.stored.pixels:
        raise InputError("some masks name their classes and others only number them; give all of them one form")
    ignored = tuple(map(str, ignore))
    if absent := [name for name in ignored if name not in seen.named]:
        raise InputError(
            f"--ignore takes one of the masks' classes ({some(sorted(seen.named), 16)}); not '{absent[0]}'"
        )
    labels = sorted(seen.named.keys() - {UNLABELLED, *ignored}, key=lambda name: (name != BACKGROUND, name))
    _check_count(labels)
    code = MaskCode(values=tuple(range(len(labels))), labels=tuple(labels), ignored_labels=ignored)
    return MaskSurvey(code, [seen.named[name] for name in labels], seen.checksum)


def _unlabelled(found: Sequence[int]) -> list[int]:
    """By custom: negative values, and 255 among numbered classes."""
    if found[0] < 0:
        return [value for value in found if value < 0]
    if len(found) <= 2 or found[-1] != 255:
        return []
    if found[-2] < 50 or (1 in found and found[-2] < 200):
        logger.info("The masks number their classes, so 255 is taken for unlabelled; --ignore names other values.")
        return [255]
    logger.info("255 is taken for a class; if it marks unlabelled pixels, give --ignore 255.")
    return []


def _are_instances(seen: _Seen, ignored: Sequence[int], layout: Layout) -> bool:
    if layout.mask_values:
        return layout.mask_values == "instances"
    most, sure = seen.objects.most_counted(ignored)
    if sure:
        logger.info(
            "Each object has its own number, so the masks hold instances, and all objects are one class against the "
            "background. If the numbers are classes, give --set data.mask_values=classes."
        )
    elif most >= 4:
        logger.info(
            f"The values 1 to {most} are taken for classes, but look like instances: each is one region. To fit "
            "objects against the background, give --set data.mask_values=instances."
        )
    return sure


def _by_values(seen: _Seen, layout: Layout) -> MaskSurvey:
    palette = seen.palette
    by_colour = bool(palette) and (not seen.palettes_agree or max(seen.stored.pixels) >= COLOUR)
    tally = seen.shown if by_colour else seen.stored
    solid = tally.blended_from(seen.lossy)
    found = sorted(solid or tally.pixels)
    index_of = {} if by_colour else {colour: index for index, colour in palette.items()}
    ignored = [_parsed(value, index_of) for value in layout.ignore]
    if solid:  # Compression has moved the colours that the user knows.
        ignored = [found[d.argmin()] if (d := _distances(found, value)).min() <= _NEAR else value for value in ignored]
    if absent := [value_name(value) for value in ignored if value not in found]:
        logger.info(f"No training mask has {some(absent)}, which --ignore names.")
    if white_is_one := not ignored and found == [0, 1, 255] and not seen.white_beside_one:
        found = [0, 1]
        logger.info("Some masks have 1 and others 255, so those are one class; --ignore 255 takes 255 for unlabelled.")
    if not ignored and 254 not in found:  # With 254, the numbers simply go on.
        ignored = _unlabelled(found)
    instances = not solid and _are_instances(seen, ignored, layout)
    values = (0, 1) if instances else tuple(value for value in found if value not in ignored)
    _check_count(list(map(value_name, values)))
    if unwritable := [value_name(value) for value in values if not (0 <= value < 2**16 or value >= COLOUR)]:
        raise InputError(f"a mask's classes are 0 to 65,535 or colours; renumber or --ignore {some(unwritable)}")
    if solid:
        logger.info(
            f"The masks' edges are blended, so each pixel is the nearest of {some(map(value_name, found), 16)}. A "
            "class only a few pixels wide may be lost that way; PNG files without smoothing keep it."
        )
    keeps_palette = palette and not (by_colour or instances)
    code = MaskCode(
        values=values,
        ignored=tuple(ignored),
        by_colour=by_colour and not instances,
        blended=bool(solid),
        palette=tuple(palette.get(index, index) for index in range(256)) if keeps_palette else (),
        white_is_one=white_is_one,
        instances=instances,
    )
    pixels = (seen.stored if instances else tally).pixels
    classes, _ = code.classes_of(Mask(np.array([list(pixels)])))
    counts = np.bincount(classes[0] + 1, list(pixels.values()), len(values) + 1)[1:]
    return MaskSurvey(code, counts.astype(int).tolist(), seen.checksum)


def survey_masks(
    source: Source, numbers: Iterable[int], layout: Layout, advance: Callable[[int], None] | None = None
) -> MaskSurvey:
    seen, failure = _Seen(), ""
    for number in numbers:
        try:
            seen.add(source.read_mask(number))
        except UnreadableImage as error:  # Each is reported when its image is used.
            failure = f"; {source.path(number)}: {error}"
        if len(seen.stored.pixels) > 300_000:
            raise InputError(f"the masks have very many colours, as pictures do; see the mask of {source.path(number)}")
        if advance:
            advance(1)
    if not (seen.stored.pixels or seen.named):
        raise InputError(f"no mask of {source.location} can be read{failure}")
    with held_back() as messages:
        survey = _by_names(seen, layout.ignore) if seen.named else _by_values(seen, layout)
    messages.pass_on()
    survey.notices = messages.texts
    return survey
