"""TIFF, which can hold almost anything: find the one image in it, or say why there is none."""

import contextlib
import io
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from tutee.config.limits import Limits
from tutee.data.images.picture import Picture, full_scale, on_white
from tutee.system.errors import UnreadableImage

ORIENTATION = 274
_NODATA = 42113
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
    """The largest image, as a file may also hold a thumbnail, a label or GDAL's mask."""
    images = [series for series in file.series if not series.keyframe.is_mask] or file.series
    areas = [series.keyframe.imagelength * series.keyframe.imagewidth for series in images]
    if areas.count(max(areas)) > 1:
        raise UnreadableImage(f"holds {areas.count(max(areas))} separate images; save them apart, or as bands of one")
    return images[areas.index(max(areas))]


def _axes(series: Any) -> str:
    axes, shape = series.axes, series.shape
    if axes == "QYX" and shape[0] == shape[1] != shape[2]:  # A square image with its bands last.
        return "YXS"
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
        if pixels.shape[2] > page.samplesperpixel:
            raise UnreadableImage(f"a stack of {pixels.shape[2]} palette pages, not one image; save its planes apart")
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
    return pixels


def _picture(pixels: NDArray[Any], page: Any) -> Picture:
    picture = Picture.of(_interpret(pixels, page), nodata=_nodata(page))
    if tuple(page.extrasamples) not in ((1,), (2,)) or picture.pixels.shape[2] != page.samplesperpixel:
        return picture
    # Writers mark any fourth band as alpha. It is taken for that only where nearly all of it is opaque or clear.
    alpha, white = picture.pixels[..., -1], min(2 ** max(page.bitspersample, 8) - 1, full_scale(pixels.dtype))
    if np.mean((alpha == white) | (alpha == 0)) < 0.9 or alpha.max() not in (0, white):
        return picture
    shown = on_white(picture.pixels, white) if pixels.dtype == np.uint8 else picture.pixels[..., :-1].copy()
    return replace(picture, pixels=shown, with_alpha=picture.pixels)


def _nodata(page: Any) -> float | None:
    return float(page.nodata) if _NODATA in page.tags else None


def declared_nodata(data: bytes) -> float | None:
    """GeoTIFF's marker of missing data, from the header alone."""
    with _refusing_damage(), tifffile.TiffFile(io.BytesIO(data)) as file:
        return _nodata(file.pages.first)


def _open(data: bytes) -> Any:
    """The first file of an OME set describes the planes of all the others, so a lone page is read as just that."""
    file = tifffile.TiffFile(io.BytesIO(data))
    if file.is_ome and len(file.pages) == 1 and "FileName=" in (file.ome_metadata or ""):
        return tifffile.TiffFile(io.BytesIO(data), is_ome=False)
    return file


def _check_whole(page: Any, size: int) -> None:
    """Memory is taken for what the header claims, so the file must have room for it. GDAL leaves empty tiles out."""
    counts = page.databytecounts
    beyond = any(at + count > size for at, count in zip(page.dataoffsets, counts, strict=False))
    plain = page.compression == tifffile.COMPRESSION.NONE and all(counts) and page.photometric != _KIND.YCBCR
    if beyond or len(counts) < math.prod(page.chunked) or (plain and page.size * page.bitspersample > 8 * size):
        raise UnreadableImage("truncated TIFF")


def read_tiff(data: bytes, limits: Limits) -> tuple[Picture, int]:
    """The image as stored, and its orientation tag."""
    with _refusing_damage(), _open(data) as file:
        series = _main_series(file)
        page, axes = series.keyframe, _axes(series)
        height, width = (series.shape[axes.index(axis)] for axis in "YX")
        limits.check_shape(height, width, math.prod(series.shape) // (height * width))
        _check_whole(page, len(data))
        pixels = np.moveaxis(series.asarray(), (axes.index("Y"), axes.index("X")), (0, 1)).reshape(height, width, -1)
        return _picture(pixels, page), int(page.tags.valueof(ORIENTATION, 1))
