"""TIFF, which can hold almost anything: find the one image in it, or say why there is none."""

import contextlib
import io
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from tutee.errors import UnreadableImage

ORIENTATION = 274
_MOST_TRAILING_BANDS = 16
_KIND = tifffile.PHOTOMETRIC


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    """tifffile logs a missing page or frame and carries on with the rest, which would be an image with fewer bands."""
    complaints: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if any(word in text for word in ("corrupt", "invalid page", "invalid offset", "missing", "failed to read")):
            complaints.append(text.rpartition("> ")[2])
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
    if complaints:
        raise UnreadableImage(f"damaged TIFF: {complaints[0]}")


def _main_series(file: Any) -> Any:
    """The largest image, as a file may also hold a thumbnail or a label."""
    areas = [series.keyframe.imagelength * series.keyframe.imagewidth for series in file.series]
    if areas.count(max(areas)) > 1:
        raise UnreadableImage(f"holds {areas.count(max(areas))} separate images; save them apart, or as bands of one")
    return file.series[areas.index(max(areas))]


def _axes(series: Any) -> str:
    axes, shape = series.axes, series.shape
    if axes == "QYX" and shape[0] > min(shape[1:]):  # A bare array, which was stored as pages whatever its axes meant.
        if shape[2] > _MOST_TRAILING_BANDS or shape[2] > shape[1]:
            raise UnreadableImage(f"does not say which axis of {shape} holds the bands; save it with planarconfig set")
        return "YXS"
    others = {axis for axis, size in zip(axes, shape, strict=True) if axis not in "YX" and size > 1}
    if sum(size > 1 for axis, size in zip(axes, shape, strict=True) if axis not in "YX") > 1 or others & set("ZT"):
        raise UnreadableImage(f"a stack with axes {axes} {shape}, not one image; save its planes apart")
    return axes


def _interpret(pixels: NDArray[Any], page: Any) -> NDArray[Any]:
    """Samples as brightness, in grey, RGB or plain bands."""
    if pixels.dtype.kind == "c":
        raise UnreadableImage("complex samples; save the magnitude, or the two parts as bands")
    if page.photometric == _KIND.PALETTE:
        palette = page.colormap.T
        return (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)[pixels[..., 0].astype(np.intp)]
    if page.bitspersample < 8:
        pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    white = 1.0 if pixels.dtype.kind == "f" else min(2 ** max(page.bitspersample, 8) - 1, np.iinfo(pixels.dtype).max)
    if page.photometric == _KIND.MINISWHITE:
        return (white - pixels).astype(pixels.dtype)
    if page.photometric == _KIND.SEPARATED:
        return ((white - pixels[..., :3]) * (1 - pixels[..., 3:4] / white)).astype(pixels.dtype)
    as_rgb = page.photometric == _KIND.YCBCR and page.compression in (6, 7)  # The JPEG codec converts it.
    if page.photometric not in (_KIND.MINISBLACK, _KIND.RGB) and not as_rgb:
        raise UnreadableImage(f"a TIFF in {_KIND(page.photometric).name} colour; save it as RGB")
    # Writers mark any fourth band as alpha, so it goes only when it holds nothing.
    opaque = tuple(page.extrasamples) in ((1,), (2,)) and pixels[..., -1].min() == white
    return pixels[..., :-1] if opaque else pixels


def read_tiff(data: bytes, check_size: Callable[[int, int], None]) -> tuple[NDArray[Any], int]:
    """(H, W, C) samples as stored, and their orientation tag. `check_size` is asked before anything is decoded."""
    with _refusing_damage(), tifffile.TiffFile(io.BytesIO(data)) as file:
        series = _main_series(file)
        page, axes = series.keyframe, _axes(series)
        height, width = (series.shape[axes.index(axis)] for axis in "YX")
        check_size(height, width)
        check_size(height * math.ceil(math.prod(series.shape) / (height * width) / 16), width)  # 16 bands count as one.
        if any(at + size > len(data) for at, size in zip(page.dataoffsets, page.databytecounts, strict=False)):
            raise UnreadableImage("truncated TIFF")
        pixels = np.moveaxis(series.asarray(), (axes.index("Y"), axes.index("X")), (0, 1)).reshape(height, width, -1)
        return _interpret(pixels, page), int(page.tags.valueof(ORIENTATION, 1))
