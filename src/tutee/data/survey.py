"""What a sample of the images says about all of them: size, channels, depth, range, mean and deviation."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tutee.config.settings import Reading
from tutee.data.images.depth import Range
from tutee.data.images.masks import looks_like_mask
from tutee.data.images.picture import Picture, Pixels, full_scale
from tutee.data.images.pixels import PixelFormat, select_bands
from tutee.data.sources.source import Source
from tutee.system.errors import InputError, UnreadableImage, some

logger = logging.getLogger(__name__)

SAMPLE = 256
_DECODED_SIDE = 224
_THUMBNAIL_SIDE = 64
_RANGE_IMAGES = 20_000
_RANGE_BYTES = 2**29


def is_blank(pixels: Pixels) -> bool:
    """Return whether the image has one colour throughout, apart from NaN."""
    return bool(((pixels == pixels[0, 0]) | (pixels != pixels)).all())


def fingerprint(pixels: Pixels) -> bytes:
    """Return a digest that is equal for images with the same pixels, whatever their file format."""
    digest = hashlib.sha256(f"{pixels.shape}{pixels.dtype}".encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()[:16]


class Depth(NamedTuple):
    """How the samples of a set's files are read."""

    dtype: str
    range: tuple[float, float] | None
    """The values that count as black and white in files deeper than 8 bits. None stands for the type's full range."""


class Survey:
    """A look at up to 256 images, spread evenly over the data. `Survey.of` makes one."""

    def __init__(self, source: Source, given: Reading) -> None:
        self.thumbnails: dict[str, Pixels] = {}
        """Every n-th pixel of each readable image, by path. Averaged pixels would understate the deviation."""
        self.sizes: list[tuple[int, int]] = []
        self.unreadable: dict[str, str] = {}
        """Why an image cannot be read, by its path."""
        self._source = source
        self._given = given
        self._blank: list[str] = []
        self._repeated: list[str] = []
        self._mask_like: list[str] = []
        self._fingerprints: set[bytes] = set()
        self._nodata: dict[str, float] = {}
        # Other readings of some thumbnails. Whether they apply depends on the rest of the sample.
        self._with_alpha: dict[str, Pixels] = {}
        self._in_eight_bits: dict[str, Pixels] = {}
        self._measured_range: tuple[float, float] | None = None

    @classmethod
    def of(cls, source: Source, given: Reading) -> "Survey":
        """Look at a sample of `source` under the user's own `data` settings. Refuse it if too much is unreadable."""
        survey = cls(source, given)
        for number in source.spread(SAMPLE):
            survey._look_at(number)
        survey._check_readable()
        survey._settle_thumbnails()
        return survey

    def _look_at(self, number: int) -> None:
        path = self._source.path(number)
        try:
            picture = self._source.read(number, self._given.limits, lambda h, w: min(h, w) / _DECODED_SIDE)
            self._keep_thumbnails(path, picture)
        except UnreadableImage as error:
            self.unreadable[path] = str(error)
            return
        self.sizes.append(picture.size)
        if picture.nodata is not None:
            self._nodata[path] = picture.nodata
        if is_blank(picture.pixels):
            self._blank.append(path)
            return
        if looks_like_mask(picture.pixels):
            self._mask_like.append(path)
        digest = fingerprint(picture.pixels)
        if digest in self._fingerprints:
            self._repeated.append(path)
        self._fingerprints.add(digest)

    def _keep_thumbnails(self, path: str, picture: Picture) -> None:
        channels = self._given.channels
        bands = self._given.bands
        stride = max(1, min(picture.pixels.shape[:2]) // _THUMBNAIL_SIDE)

        def thumbnail(pixels: Pixels) -> Pixels:
            return select_bands(pixels[::stride, ::stride].copy(), bands)

        self.thumbnails[path] = thumbnail(picture.samples(channels, bands))
        if picture.with_alpha is not None and not (channels or bands):
            self._with_alpha[path] = thumbnail(picture.with_alpha)
        if picture.white:
            self._in_eight_bits[path] = thumbnail(picture.samples(channels, bands, eight_bit=True))

    def _check_readable(self) -> None:
        tried = len(self.sizes) + len(self.unreadable)
        if self.sizes and len(self.unreadable) <= self._given.max_unreadable * tried:
            return
        path, reason = next(iter(self.unreadable.items()))
        if not self.sizes:
            raise InputError(f"no image of {self._source.location} that was tried could be read; {path}: {reason}")
        raise InputError(
            f"{len(self.unreadable)} of {tried} sampled images are unreadable ({path}: {reason}); "
            "mend them, or raise data.max_unreadable"
        )

    def _settle_thumbnails(self) -> None:
        # Where some files have a second or a fourth band, what the others call alpha is that band too.
        if any(pixels.shape[2] in (2, 4) for pixels in self.thumbnails.values()):
            self.thumbnails |= self._with_alpha
        has_eight_bits = any(pixels.dtype == np.uint8 for pixels in self.thumbnails.values())
        if (has_eight_bits or self._given.dtype == "uint8") and not self._given.range:
            self.thumbnails |= self._in_eight_bits

    def warn_of_blanks_and_repeats(self) -> None:
        """Log what the sample shows of the faults that `tutee check` looks for in every image."""
        for fault, paths in (("are blank", self._blank), ("repeat another", self._repeated)):
            if paths:
                logger.warning(f"{len(paths)} sampled images {fault} ({some(paths, 1)}); `tutee check` lists all.")

    @property
    def typical_size(self) -> tuple[int, int]:
        """The median height and width."""
        height, width = np.median(self.sizes, axis=0)
        return int(height), int(width)

    def channels(self) -> int:
        """Return the number of channels that all images share. Grey images may stand among colour ones."""
        examples = {pixels.shape[2]: path for path, pixels in self.thumbnails.items()}
        if len(examples) == 1 or examples.keys() == {1, 3}:
            return max(examples)
        mix = ", ".join(f"{count} in {path}" for count, path in sorted(examples.items()))
        raise InputError(f"the images differ in their number of channels ({mix}); choose common ones with data.bands")

    def depth(self, given_range: tuple[float, float] | None) -> Depth:
        """Return the sample type, and the range of deep files. It is measured unless `given_range` states it."""
        deep = {path: pixels for path, pixels in self.thumbnails.items() if pixels.dtype != np.uint8}
        if not deep:
            if given_range:
                raise InputError("data.range is for files deeper than 8 bits, and these are 8-bit")
            return Depth("uint8", None)

        counts = Counter(pixels.dtype.name for pixels in self.thumbnails.values())
        types = [name for name, _ in counts.most_common()]
        deep_type = next(name for name in types if name != "uint8")
        if given_range:
            return Depth(deep_type, given_range)
        if len(types) == 1:
            return Depth(deep_type, self._range(deep_type))
        mix = " and ".join(sorted(types))
        _check_full_ranges(deep, mix)
        logger.warning(f"The images mix {mix} samples; each is read by its type's full range.")
        return Depth(types[0], None)

    def _range(self, dtype: str) -> tuple[float, float]:
        if self._measured_range is None:
            values = np.concatenate([self._present_values(path) for path in self.thumbnails])
            found = Range(values.astype(np.float64), dtype)
            for picture in self._whole_images():
                if picture.pixels.dtype == dtype:
                    found.add(picture.pixels, picture.nodata)
            self._measured_range = found.ends()
        return self._measured_range

    def _present_values(self, path: str) -> np.ndarray:
        """Return a thumbnail's values without the marker of missing data that its file declares."""
        values = self.thumbnails[path].ravel()
        if path in self._nodata:
            return values[values != self._nodata[path]]
        return values

    def _whole_images(self) -> Iterator[Picture]:
        """Yield as many whole images as take some seconds to read. The few with a defect may be the brightest."""
        source = self._source
        given = self._given
        count = SAMPLE
        if not source.is_remote:
            count = max(SAMPLE, min(source.images_within(_RANGE_BYTES), _RANGE_IMAGES))
        for number in source.spread(count):
            try:
                picture = source.read(number, given.limits)
                pixels = select_bands(picture.samples(given.channels, given.bands), given.bands)
            except UnreadableImage:
                continue
            yield replace(picture, pixels=pixels)

    def measure(self, given: Reading) -> dict[str, Any]:
        """Return a table of the `data` settings that the sample decides, respecting those that are `given`."""
        if given.masks != ("none",):
            self._warn_of_masks()
        channels = given.channels or self.channels()
        depth = self.depth(given.range)
        mean, std = self._mean_and_deviation(PixelFormat(channels, depth.dtype, depth.range))
        flat_bands = np.flatnonzero(std < 0.01).tolist()
        if flat_bands and depth.dtype != "uint8":
            logger.warning(
                f"Bands {flat_bands} fill almost none of the range that all bands share; rescale them, "
                "set data.range, or leave them out with data.bands."
            )
        measured: dict[str, Any] = {
            "channels": channels,
            "dtype": depth.dtype,
            "mean": mean.round(4).tolist(),
            "std": std.round(4).tolist(),
        }
        if depth.range:
            measured["range"] = depth.range
        return measured

    def _warn_of_masks(self) -> None:
        # Where nearly all images look like masks, they are what the user means to train on.
        if 0.2 <= len(self._mask_like) / len(self.sizes) <= 0.8:
            logger.warning(
                f"{len(self._mask_like)} of {len(self.sizes)} sampled images look like masks "
                f"({self._mask_like[0]}); if they are, name them with --masks or --exclude."
            )

    def _mean_and_deviation(self, pixel_format: PixelFormat) -> tuple[np.ndarray, np.ndarray]:
        """Measure each channel on a scale from 0 to 1. An image that does not fit the format counts as unreadable."""
        moments = []
        for path, thumbnail in self.thumbnails.items():
            try:
                pixels = pixel_format.conform(thumbnail)
            except UnreadableImage as error:
                self.unreadable[path] = str(error)
                continue
            values = pixels.reshape(-1, pixel_format.channels).astype(np.float64)
            values = (values / full_scale(pixels.dtype)).clip(0, 1)
            moments.append((values.mean(0), np.square(values).mean(0)))
        if not moments:
            raise InputError(f"{path} {self.unreadable[path]}, and no other sampled image fits either")
        mean, mean_square = np.mean(moments, axis=0)
        return mean, np.sqrt((mean_square - mean**2).clip(1e-6))


def _check_full_ranges(deep: Mapping[str, Pixels], mix: str) -> None:
    """Refuse a mix of sample types unless the images of each deep type come near that type's white."""
    for name in sorted({pixels.dtype.name for pixels in deep.values()}):
        top, path = max((float(np.nanmax(pixels)), path) for path, pixels in deep.items() if pixels.dtype == name)
        if not 0.25 <= top / full_scale(name) <= 1.5:
            raise InputError(
                f"the images mix {mix} samples, and the {name} ones reach {top:g} ({path}), which is not that "
                "type's white; say what is with --set data.range=[black,white]"
            )
