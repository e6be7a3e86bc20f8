"""What a sample of the images says about all of them: size, channels, depth, range, mean and deviation."""

import contextlib
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tutee.config.limits import Limits
from tutee.config.settings import Reading
from tutee.data.images.depth import Range
from tutee.data.images.masks import looks_like_mask
from tutee.data.images.picture import Picture, Pixels, full_scale
from tutee.data.images.pixels import PixelFormat, select_bands
from tutee.data.sources.source import Source
from tutee.system.errors import InputError, UnreadableImage, some

SAMPLE = 256
_THUMBNAIL = 64
_RANGE_IMAGES, _RANGE_BYTES = 20_000, 2**29


def is_blank(pixels: Pixels) -> bool:
    """One colour throughout."""
    return bool(((pixels == pixels[0, 0]) | (pixels != pixels)).all())


def fingerprint(pixels: Pixels) -> bytes:
    """Equal for images with the same pixels, whatever their file format."""
    digest = hashlib.sha256(f"{pixels.shape}{pixels.dtype}".encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()[:16]


def _whole_images(source: Source, limits: Limits, channels: int | None, bands: Any) -> Iterator[Picture]:
    """As many as take some seconds to read, since the few that have a defect may be the brightest."""
    affordable = len(source) * _RANGE_BYTES // max(int(source.index.sizes.sum()), 1)
    for number in source.spread(SAMPLE if source.is_remote else max(SAMPLE, min(affordable, _RANGE_IMAGES))):
        with contextlib.suppress(UnreadableImage):
            picture = source.read(number, limits)
            yield replace(picture, pixels=select_bands(picture.samples(channels, bands), bands))


@dataclass
class Survey:
    """A look at up to 256 images, spread evenly over the data."""

    thumbnails: dict[str, Pixels] = field(default_factory=dict)
    """Every n-th pixel of each readable image, by path: not averaged, which would understate the deviation."""
    sizes: list[tuple[int, int]] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    blank: list[str] = field(default_factory=list)
    repeated: list[str] = field(default_factory=list)
    nodata: dict[str, float] = field(default_factory=dict)
    """The markers of missing data that the files declare."""
    mask_like: list[str] = field(default_factory=list)
    whole_images: Callable[[], Iterator[Picture]] = field(default_factory=lambda: ().__iter__)
    """Reads more of them, at their full size."""
    _measured_range: tuple[float, float] | None = None

    @classmethod
    def of(cls, source: Source, given: Reading) -> "Survey":
        """Look at a sample of `source`, under the user's own `data` settings."""
        survey, seen, in_eight_bits, with_alpha = cls(), set(), {}, {}
        channels, bands = given.channels, given.bands
        survey.whole_images = functools.partial(_whole_images, source, given.limits, channels, bands)
        for number in source.spread(SAMPLE):
            try:
                picture = source.read(number, given.limits, lambda h, w: min(h, w) / 224)
                stride = max(1, min(picture.pixels.shape[:2]) // _THUMBNAIL)
                thumbnail = select_bands(picture.samples(channels, bands)[::stride, ::stride].copy(), bands)
            except UnreadableImage as error:
                survey.unreadable[source.path(number)] = str(error)
                continue
            survey.thumbnails[source.path(number)] = thumbnail
            survey.sizes.append(picture.size)
            if picture.nodata is not None:
                survey.nodata[source.path(number)] = picture.nodata
            if picture.with_alpha is not None and not (channels or bands):
                with_alpha[source.path(number)] = picture.with_alpha[::stride, ::stride].copy()
            if picture.white:
                shown = picture.samples(channels, bands, eight_bit=True)
                in_eight_bits[source.path(number)] = select_bands(shown[::stride, ::stride].copy(), bands)
            if looks_like_mask(picture.pixels) and not is_blank(picture.pixels):
                survey.mask_like.append(source.path(number))
            if is_blank(picture.pixels):
                survey.blank.append(source.path(number))
            elif (mark := fingerprint(picture.pixels)) in seen:
                survey.repeated.append(source.path(number))
            else:
                seen.add(mark)
        if not survey.sizes:
            path, reason = next(iter(survey.unreadable.items()))
            raise InputError(f"no image of {source.location} that was tried could be read; {path}: {reason}")
        if any(x.shape[2] in (2, 4) for x in survey.thumbnails.values()):  # Then it is a band in the other files too.
            survey.thumbnails |= with_alpha
        among_eight_bits = given.dtype == "uint8" or any(x.dtype == np.uint8 for x in survey.thumbnails.values())
        if among_eight_bits and not given.range:
            survey.thumbnails |= in_eight_bits
        if 0.2 <= len(survey.mask_like) / len(survey.sizes) <= 0.8 and given.masks != ("none",):
            survey.warnings.append(
                f"{len(survey.mask_like)} of {len(survey.sizes)} sampled images look like masks "
                f"({survey.mask_like[0]}); if they are, name them with --masks or --exclude."
            )
        tried = len(survey.sizes) + len(survey.unreadable)
        if len(survey.unreadable) > given.max_unreadable * tried:
            path, reason = next(iter(survey.unreadable.items()))
            raise InputError(
                f"{len(survey.unreadable)} of {tried} sampled images are unreadable ({path}: {reason}); "
                "mend them, or raise data.max_unreadable"
            )
        return survey

    def concerns(self) -> list[str]:
        """What a quick look finds of the things that `tutee check` looks for."""
        found = {"images are blank": self.blank, "images repeat another": self.repeated}
        lines = [
            f"{len(paths)} sampled {what} ({some(paths, 1)}); `tutee check` lists all."
            for what, paths in found.items()
            if paths
        ]
        return [*dict.fromkeys(self.warnings), *lines]

    @property
    def typical_size(self) -> tuple[int, int]:
        height, width = np.median(self.sizes, axis=0)
        return int(height), int(width)

    def channels(self) -> int:
        examples = {pixels.shape[2]: path for path, pixels in self.thumbnails.items()}
        if len(examples) == 1 or examples.keys() == {1, 3}:
            return max(examples)
        mix = ", ".join(f"{count} in {path}" for count, path in sorted(examples.items()))
        raise InputError(f"the images differ in their number of channels ({mix}); choose common ones with data.bands")

    def _range(self, deep: Mapping[str, Pixels], dtype: str) -> tuple[float, float]:
        if self._measured_range is None:
            present = [x[x != self.nodata[path]] if path in self.nodata else x.ravel() for path, x in deep.items()]
            found = Range(np.concatenate(present).astype(np.float64), dtype)
            for picture in self.whole_images():
                if picture.pixels.dtype == dtype:
                    found.add(picture.pixels, picture.nodata)
            self._measured_range = found.ends()
        return self._measured_range

    def depth(self, given_range: tuple[float, float] | None) -> tuple[str, tuple[float, float] | None]:
        """The sample type, and the range from black to white of files deeper than 8 bits."""
        types = Counter(pixels.dtype.name for pixels in self.thumbnails.values())
        deep = {path: pixels for path, pixels in self.thumbnails.items() if pixels.dtype != np.uint8}
        if not deep:
            if given_range:
                raise InputError("data.range is for files deeper than 8 bits, and these are 8-bit")
            return "uint8", None
        dtype = next(name for name, _ in types.most_common() if name != "uint8")
        if given_range:
            return dtype, given_range
        if len(types) == 1:
            return dtype, self._range(deep, dtype)
        mix = " and ".join(sorted(types))
        for name in sorted(types.keys() - {"uint8"}):
            top, path = max((float(np.nanmax(p)), path) for path, p in deep.items() if p.dtype == name)
            if not 0.25 <= top / full_scale(name) <= 1.5:
                raise InputError(
                    f"the images mix {mix} samples, and the {name} ones reach {top:g} ({path}), which is not that "
                    "type's white; say what is with --set data.range=[black,white]"
                )
        self.warnings.append(f"The images mix {mix} samples; each is read by its type's full range.")
        return types.most_common(1)[0][0], None

    def measure(self, given: Reading) -> dict[str, Any]:
        """The `data` settings that the sample decides, respecting those `given`."""
        channels = given.channels or self.channels()
        dtype, value_range = self.depth(given.range)
        pixel_format = PixelFormat(channels, dtype, value_range)
        moments = []
        for path, thumbnail in self.thumbnails.items():
            try:
                pixels = pixel_format.conform(thumbnail)
            except UnreadableImage as error:
                self.unreadable[path] = str(error)
                continue
            unit = (pixels.reshape(-1, channels).astype(np.float64) / full_scale(pixels.dtype)).clip(0, 1)
            moments.append((unit.mean(0), np.square(unit).mean(0)))
        if not moments:
            raise InputError(f"{path} {self.unreadable[path]}, and no other sampled image fits either")
        mean, square = np.mean(moments, axis=0)
        std = np.sqrt((square - mean**2).clip(1e-6))
        if dtype != "uint8" and (flat := np.flatnonzero(std < 0.01).tolist()):
            self.warnings.append(
                f"Bands {flat} fill almost none of the range that all bands share; rescale them, "
                "set data.range, or leave them out with data.bands."
            )
        measured = {"channels": channels, "dtype": dtype, "mean": mean.round(4).tolist(), "std": std.round(4).tolist()}
        return measured | ({"range": value_range} if value_range else {})
