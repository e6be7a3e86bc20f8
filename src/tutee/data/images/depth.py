"""Which values of deep files count as black and white, and whether images suit a model that has settled that."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from tutee.data.images.picture import Pixels, full_scale
from tutee.data.images.pixels import PixelFormat
from tutee.system.errors import InputError

_RECURS = 3
_STUCK = 0.9  # Of the images.
_FAR = 10  # Times the span of all other values.
_NEARLY_BLACK = 0.24
_AROUND = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)


@dataclass
class _Brightest:
    """The highest value of some images, unless a faulty sensor explains it.

    That takes a lone pixel which nearly every image has in the same place, or which hardly any image has.
    """

    spot: float = -np.inf
    """The highest that two neighbouring pixels reach."""
    lone: dict[int, list[float]] = field(default_factory=dict)
    """Each image's highest pixel, by its place."""

    def add(self, plane: Pixels) -> None:
        self.spot = max(self.spot, float(np.minimum(plane, cv2.dilate(plane, _AROUND)).max()))
        place = int(plane.argmax())
        self.lone.setdefault(place, []).append(float(plane.flat[place]))

    def value(self, span: float) -> float:
        images = sum(map(len, self.lone.values()))
        counted = ([max(peaks)] if len(peaks) > _STUCK * images else peaks for peaks in self.lone.values())
        peaks = sorted(itertools.chain(*counted), reverse=True)
        recurring = max([self.spot, *peaks[_RECURS - 1 : _RECURS]])
        return max([recurring, *(peak for peak in peaks if peak - recurring <= span)])


def _markers(values: np.ndarray, dtype: str) -> list[float]:
    """Values that stand for missing data, as -9999 does: far from all others, and negative or filling whole areas."""
    found = []
    for extreme in (np.min, np.max) if values.size else ():
        marked = values == (end := extreme(values))
        rest = values[~marked]
        is_far = rest.size and 0 < _FAR * np.ptp(rest) < abs(extreme(rest) - end)
        if is_far and (end <= -999 or end > 1e30 or (marked.mean() > 0.01 and (end == 0 or end >= full_scale(dtype)))):
            found.append(float(end))
            values = rest
    return found


class Range:
    """From the darkest to the brightest of some images, so that a small bright defect is never clipped."""

    def __init__(self, sample: np.ndarray, dtype: str) -> None:
        """`sample` has some values of many images."""
        self._markers = _markers(sample[np.isfinite(sample)], dtype)
        self._saturates = full_scale(dtype) in self._markers
        self._ends = _Brightest(), _Brightest()

    def add(self, pixels: Pixels, nodata: float | None) -> None:
        values = pixels.astype(np.float64)
        missing = ~np.isfinite(values) | np.isin(values, [*self._markers, *([] if nodata is None else [nodata])])
        for end, sign in zip(self._ends, (-1, 1), strict=True):
            end.add(np.where(missing, -np.inf, sign * values).max(2))

    def ends(self) -> tuple[float, float]:
        dark, bright = self._ends
        span = bright.spot + dark.spot
        black, white = -dark.value(span), bright.value(span)
        if not black < white:
            raise InputError(f"the sampled images are blank, with the value {black if span == 0 else 0:g} throughout")
        if self._saturates:  # It may be a defect as well as missing data, so it stays apart from all other values.
            white += white - black
        return float(f"{black:.7g}") + 0.0, float(f"{white:.7g}")


def check_depth(samples: Sequence[Pixels], reading: PixelFormat, model: str, remedy: str) -> list[str]:
    """Refuse images that the model would see as nearly black or white. Returns what else there is to say."""
    deep = [x for x in samples if x.dtype != np.uint8]
    if not deep:
        return [f"{model} learned from deeper files, and these are 8-bit; 255 counts as white."] * bool(reading.range)
    dtype, top = deep[0].dtype, max(float(np.nanmax(x.astype(np.float64), initial=-np.inf)) for x in deep)
    black = InputError(f"the {dtype} images reach only {top:g}, which {model} would see as nearly black; {remedy}")
    if reading.range is None:
        if dtype.kind != "f" and top / full_scale(dtype) < _NEARLY_BLACK:
            raise black
        return []
    low, high = reading.range
    if dtype.name != reading.dtype and top - low < _NEARLY_BLACK * (high - low):
        raise black

    def outside(margin: float) -> float:
        return float(np.mean([np.mean((x < low - margin) | (x > high + margin)) for x in deep]))

    clipped = outside(0)
    sentence = f"{clipped:.0%} of the values lie outside {low:g} to {high:g}, which {model} takes for black and white"
    if outside(0.1 * (high - low)) > 0.9:
        raise InputError(f"{sentence}; {remedy}")
    return [f"{sentence}, and are clipped."] * (clipped > 0.2)
