"""Which values of deep files count as black and white, and whether images suit a model that has settled that."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from tutee.data.images.picture import Pixels, full_scale
from tutee.data.images.pixels import PixelFormat
from tutee.system.errors import InputError

logger = logging.getLogger(__name__)

_RECURS = 3  # A value that this many images reach is no accident.
_STUCK = 0.9  # A pixel that is the brightest in this share of the images is stuck.
_FAR = 10  # A marker lies this many times the span of all other values away from them.
_NEARLY_BLACK = 0.24
_NEIGHBOURS = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)


@dataclass
class _Brightest:
    """Finds the highest value of some images, apart from those that a faulty sensor explains.

    A fault is a lone pixel which nearly every image has in the same place, or which hardly any image has.
    """

    spot: float = -np.inf
    """The highest value that two neighbouring pixels reach."""
    peaks: dict[int, list[float]] = field(default_factory=dict)
    """The highest value of each image, by the place of its pixel."""

    def add(self, plane: Pixels) -> None:
        brightest_neighbour = cv2.dilate(plane, _NEIGHBOURS)
        self.spot = max(self.spot, float(np.minimum(plane, brightest_neighbour).max()))
        place = int(plane.argmax())
        self.peaks.setdefault(place, []).append(float(plane.flat[place]))

    def value(self, span: float) -> float:
        """Return the highest value that lies within `span` of a value that is certain."""
        images = sum(map(len, self.peaks.values()))
        peaks = []
        for in_one_place in self.peaks.values():
            if len(in_one_place) > _STUCK * images:
                peaks.append(max(in_one_place))
            else:
                peaks.extend(in_one_place)
        peaks.sort(reverse=True)
        certain = self.spot
        if len(peaks) >= _RECURS:
            certain = max(certain, peaks[_RECURS - 1])
        return max([certain, *(peak for peak in peaks if peak - certain <= span)])


def _is_usual_marker(value: float, share: float, dtype: str) -> bool:
    """Return whether files commonly mark missing data with this value, of which they hold this share."""
    if value <= -999 or value > 1e30:
        return True
    return share > 0.01 and (value == 0 or value >= full_scale(dtype))


def _markers(values: np.ndarray, dtype: str) -> list[float]:
    """Return the extreme values that stand for missing data, as -9999 does."""
    if not values.size:
        return []
    markers = []
    for extreme in (np.min, np.max):
        end = extreme(values)
        is_end = values == end
        rest = values[~is_end]
        is_far = rest.size and 0 < _FAR * np.ptp(rest) < abs(extreme(rest) - end)
        if is_far and _is_usual_marker(end, is_end.mean(), dtype):
            markers.append(float(end))
            values = rest
    return markers


class Range:
    """Measures from the darkest to the brightest value of some images, so that a small bright defect is never clipped.

    Args:
        sample: Some values of many images, in which the markers of missing data are looked for.
        dtype: The type of the files' samples.
    """

    def __init__(self, sample: np.ndarray, dtype: str) -> None:
        self._markers = _markers(sample[np.isfinite(sample)], dtype)
        self._saturates = full_scale(dtype) in self._markers
        self._darkest = _Brightest()  # It sees the negated images.
        self._brightest = _Brightest()

    def add(self, pixels: Pixels, nodata: float | None) -> None:
        """Take in a whole image. `nodata` is the marker of missing data that its file declares."""
        markers = list(self._markers)
        if nodata is not None:
            markers.append(nodata)
        values = pixels.astype(np.float64)
        missing = ~np.isfinite(values) | np.isin(values, markers)
        self._darkest.add(np.where(missing, -np.inf, -values).max(2))
        self._brightest.add(np.where(missing, -np.inf, values).max(2))

    def ends(self) -> tuple[float, float]:
        """Return the values that count as black and as white."""
        span = self._brightest.spot + self._darkest.spot
        black = -self._darkest.value(span)
        white = self._brightest.value(span)
        if not black < white:
            raise InputError(f"the sampled images are blank, with the value {black if span == 0 else 0:g} throughout")
        if self._saturates:  # It may be a defect as well as missing data, so it stays apart from all other values.
            white += white - black
        return float(f"{black:.7g}") + 0.0, float(f"{white:.7g}")  # Adding zero turns -0.0 into 0.0.


def check_depth(samples: Sequence[Pixels], reading: PixelFormat, model: str, remedy: str) -> None:
    """Refuse images that a model would see as nearly black or white, and log a notice of a lesser mismatch.

    Args:
        samples: Some of the images, as their files hold them.
        reading: How the model reads images.
        model: The model's name, for the messages.
        remedy: What a refusal advises.
    """
    deep = [pixels for pixels in samples if pixels.dtype != np.uint8]
    if not deep:
        if reading.range:
            logger.info(f"{model} learned from deeper files, and these are 8-bit; 255 counts as white.")
        return

    dtype = deep[0].dtype
    top = max(float(np.nanmax(pixels.astype(np.float64), initial=-np.inf)) for pixels in deep)
    if _is_nearly_black(top, dtype, reading):
        raise InputError(f"the {dtype} images reach only {top:g}, which {model} would see as nearly black; {remedy}")
    if reading.range is None:
        return

    low, high = reading.range
    margin = 0.1 * (high - low)
    clipped = _share_outside(deep, low, high)
    sentence = f"{clipped:.0%} of the values lie outside {low:g} to {high:g}, which {model} takes for black and white"
    if _share_outside(deep, low - margin, high + margin) > 0.9:
        raise InputError(f"{sentence}; {remedy}")
    if clipped > 0.2:
        logger.info(f"{sentence}, and are clipped.")


def _is_nearly_black(top: float, dtype: np.dtype, reading: PixelFormat) -> bool:
    if reading.range is None:
        return dtype.kind != "f" and top / full_scale(dtype) < _NEARLY_BLACK
    low, high = reading.range
    return dtype.name != reading.dtype and top - low < _NEARLY_BLACK * (high - low)


def _share_outside(images: Sequence[Pixels], low: float, high: float) -> float:
    return float(np.mean([np.mean((pixels < low) | (pixels > high)) for pixels in images]))
