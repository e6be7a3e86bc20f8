"""Which values of a data set's masks are its classes: found from the masks, and used to read and to write them."""

import contextlib
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from tutee.config.settings import Section
from tutee.data.images.masks import COLOUR, Mask, packed, unpacked
from tutee.data.images.picture import Pixels
from tutee.data.sources.source import Source
from tutee.errors import InputError, UnreadableImage, some

IGNORED = -1
MOST_CLASSES = 1024
_SOLID = 0.25  # Of a class's pixels, at least this share lies within a region of its own value.
_NEAR = 24  # Lossy compression moves a colour by less than this.


def value_name(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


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


def _distances(values: Sequence[int], value: int) -> Pixels:
    return np.abs(unpacked(np.array(values, np.int64)) - unpacked(np.array(value))).max(1)


def _runs(values: Pixels) -> tuple[Pixels, Pixels, Pixels]:
    """The distinct values, and each run of equal pixels as a place among those and a length. Masks have few runs."""
    flat = values.ravel()
    starts = np.flatnonzero(np.concatenate([[len(flat) > 0], flat[1:] != flat[:-1]]))
    distinct, places = np.unique(flat[starts], return_inverse=True)
    return distinct.astype(np.int64), places, np.diff(starts, append=len(flat))


def _counts(values: Pixels) -> dict[int, int]:
    distinct, places, lengths = _runs(values)
    return dict(zip(distinct.tolist(), np.bincount(places, lengths).astype(int).tolist(), strict=True))


class MaskCode(Section):
    """The value of each class."""

    values: tuple[int, ...]
    ignored: tuple[int, ...] = ()
    by_colour: bool = False
    """Whether files with a palette count by their colours, as their indices do not agree."""
    blended: bool = False
    """Whether edges were smoothed or compressed, so that a pixel belongs to the nearest value."""
    palette: tuple[int, ...] = ()
    white_is_one: bool = False
    """Whether some masks mark with 255 what others mark with 1."""

    @property
    def names(self) -> list[str]:
        return list(map(value_name, self.values))

    @property
    def ignored_names(self) -> list[str]:
        return list(map(value_name, self.ignored))

    def classes_of(self, mask: Mask) -> tuple[Pixels, list[int]]:
        """(H, W) class numbers, and the values that are neither a class nor ignored. Those become IGNORED too."""
        distinct, places, lengths = _runs(mask.values)
        colours = distinct if mask.palette is None else mask.palette[distinct]
        if self.by_colour:
            distinct = colours
        elif self.palette and (mask.palette is not None or colours.max() >= COLOUR):  # It may number them otherwise.
            index_of = {self.palette[value]: value for value in self.values + self.ignored if 0 <= value < 256}
            pairs = zip(distinct.tolist(), colours.tolist(), strict=True)
            distinct = np.array([n if self.palette[n : n + 1] == (c,) else index_of.get(c, c) for n, c in pairs])
        if self.white_is_one:
            distinct = np.where(distinct == 255, 1, distinct)
        if self.blended:
            known = np.array(self.values + self.ignored)
            distinct = known[np.square(unpacked(distinct)[:, None] - unpacked(known)).sum(2).argmin(1)]
        number = {value: place for place, value in enumerate(self.values)}
        classes = np.array([number.get(value, IGNORED) for value in distinct.tolist()], np.int16)
        strangers = sorted(set(distinct.tolist()) - {*self.values, *self.ignored})
        return np.repeat(classes[places], lengths).reshape(mask.values.shape), strangers

    def values_of(self, classes: Pixels) -> Pixels:
        """Class numbers as the training masks had them: (H, W) values, or (H, W, 3) colours."""
        values = np.array(self.values)
        if values.max() >= COLOUR:
            return unpacked(values).astype(np.uint8)[classes]
        return values.astype(np.uint8 if 0 <= values.min() <= values.max() < 256 else np.int32)[classes]

    def image_of(self, classes: Pixels) -> Image.Image:
        values = self.values_of(classes)
        image = Image.fromarray(values if values.dtype == np.uint8 else values.astype(np.uint16))
        if self.palette:
            image.putpalette(unpacked(np.array(self.palette)).astype(np.uint8).tobytes())
        return image


@dataclass
class MaskSurvey:
    """What a look at every training mask found."""

    code: MaskCode
    pixels: list[int]
    """Of each class."""
    checksum: int
    notices: list[str] = field(default_factory=list)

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

    def add(self, values: Pixels) -> None:
        corner = values[:-1, :-1]
        self.pixels.update(_counts(values))
        self.inner.update(_counts(corner[(corner == values[1:, :-1]) & (corner == values[:-1, 1:])]))

    def blended_from(self, lossy: bool) -> list[int] | None:
        """The values that were painted, if most values come from smoothing or compressing the edges between those."""
        ranked = [value for value, _ in self.pixels.most_common()]
        solid = [value for value in ranked if self.inner[value] >= _SOLID * self.pixels[value]]
        numbered = max(value for value in (0, *ranked) if value != 255) < 200
        if len(ranked) - len(solid) < max(3, len(solid) / 2) or (not lossy and (numbered or len(ranked) <= 16)):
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


def survey_masks(
    source: Source, numbers: Iterable[int], ignore: Sequence[int | str], advance: Callable[[int], None] | None = None
) -> MaskSurvey:
    stored, shown, palette, agree, checksum = _Tally(), _Tally(), dict[int, int](), True, 0
    lossy, white_beside_one = False, False
    for number in numbers:
        with contextlib.suppress(UnreadableImage):  # It is reported when its image is used.
            mask = source.read_mask(number)
            stored.add(mask.values)
            lossy |= mask.lossy
            white_beside_one |= 1 in mask.values and 255 in mask.values
            shown.add(mask.values if mask.palette is None else mask.palette[mask.values])
            checksum = zlib.crc32(np.ascontiguousarray(mask.values).data, checksum)
            if mask.palette is not None:
                used = {index: int(mask.palette[index]) for index in _counts(mask.values)}
                agree &= all(palette.setdefault(index, colour) == colour for index, colour in used.items())
        if len(stored.pixels) > 300_000:
            raise InputError(f"the masks have very many colours, as pictures do; see the mask of {source.path(number)}")
        if advance:
            advance(1)
    if not stored.pixels:
        raise InputError(f"no mask of {source.location} can be read")
    by_colour = bool(palette) and (not agree or max(stored.pixels) >= COLOUR)
    tally, notices = shown if by_colour else stored, []
    solid = tally.blended_from(lossy)
    found = sorted(solid or tally.pixels)
    index_of = {} if by_colour else {colour: index for index, colour in palette.items()}
    ignored = [_parsed(value, index_of) for value in ignore]
    if solid:  # Compression has moved the colours that the user knows.
        ignored = [found[d.argmin()] if (d := _distances(found, value)).min() <= _NEAR else value for value in ignored]
    if white_is_one := not ignore and found == [0, 1, 255] and not white_beside_one:
        found = [0, 1]
        notices.append(
            "Some masks have 1 and others 255, so those are one class; --ignore 255 takes 255 for unlabelled."
        )
    if not ignore and len(found) > 2 and found[-1] == 255 and 1 in found and found[-2] < 200:
        ignored = [255]
        notices.append("The masks number their classes, so 255 is taken for unlabelled; --ignore names other values.")
    if not ignore and found[0] < 0:
        ignored = [value for value in found if value < 0]
    if absent := [value_name(value) for value in ignored if value not in found]:
        notices.append(f"No training mask has {some(absent)}, which --ignore names.")
    values = tuple(value for value in found if value not in ignored)
    if not 2 <= len(values) <= MOST_CLASSES:
        raise InputError(
            f"segmentation takes 2 to {MOST_CLASSES:,} classes, and the training masks have {len(values):,}"
            + (f" ({some(map(value_name, values))})" if values else "")
        )
    if unwritable := [value_name(value) for value in values if not (0 <= value < 2**16 or value >= COLOUR)]:
        raise InputError(f"a mask's classes are 0 to 65,535 or colours; renumber or --ignore {some(unwritable)}")
    if solid:
        notices.append(
            f"The masks' edges are blended, so each pixel is the nearest of {some(map(value_name, found), 16)}. A "
            "class only a few pixels wide may be lost that way; PNG files without smoothing keep it."
        )
    colours = tuple(palette.get(index, index) for index in range(256)) if palette and not by_colour else ()
    code = MaskCode(
        values=values,
        ignored=tuple(ignored),
        by_colour=by_colour,
        blended=bool(solid),
        palette=colours,
        white_is_one=white_is_one,
    )
    classes, _ = code.classes_of(Mask(np.array([list(tally.pixels)])))
    pixels = np.bincount(classes[0] + 1, list(tally.pixels.values()), len(values) + 1)[1:]
    return MaskSurvey(code, pixels.astype(int).tolist(), checksum, notices)
