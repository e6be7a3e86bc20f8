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

_ORIENTATION_TAG = 274
_NODATA_TAG = 42113
_MOST_TRAILING_BANDS = 16
_DAMAGE_WORDS = ("corrupt", "invalid page", "invalid offset", "missing", "failed to read")
_PHOTOMETRIC = tifffile.PHOTOMETRIC
_JPEG_COMPRESSIONS = (tifffile.COMPRESSION.OJPEG, tifffile.COMPRESSION.JPEG)
_ALPHA_ALONE = ((tifffile.EXTRASAMPLE.ASSOCALPHA,), (tifffile.EXTRASAMPLE.UNASSALPHA,))


def read_tiff(data: bytes, limits: Limits) -> Picture:
    """Decode the main image of a TIFF, upright."""
    with _refusing_damage(), _open(data) as file:
        series = _main_series(file)
        page = series.keyframe
        axes = _axes(series)
        down = axes.index("Y")
        across = axes.index("X")
        height = series.shape[down]
        width = series.shape[across]
        limits.check_shape(height, width, bands=math.prod(series.shape) // (height * width))
        _check_whole(page, len(data))
        pixels = np.moveaxis(series.asarray(), (down, across), (0, 1)).reshape(height, width, -1)
        orientation = int(page.tags.valueof(_ORIENTATION_TAG, 1))
        return _picture(pixels, page).upright(orientation)


def declared_nodata(data: bytes) -> float | None:
    """Return GeoTIFF's marker of missing data, from the header alone."""
    with _refusing_damage(), tifffile.TiffFile(io.BytesIO(data)) as file:
        return _nodata(file.pages.first)


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    """tifffile logs a missing page or frame and carries on with the rest, which would be an image with fewer bands."""
    complaints: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if any(word in text for word in _DAMAGE_WORDS):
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


def _open(data: bytes) -> Any:
    """The first file of an OME set describes the planes of all the others, so a lone page is read as just that."""
    file = tifffile.TiffFile(io.BytesIO(data))
    if file.is_ome and len(file.pages) == 1 and "FileName=" in (file.ome_metadata or ""):
        return tifffile.TiffFile(io.BytesIO(data), is_ome=False)
    return file


def _main_series(file: Any) -> Any:
    """Return the largest image, as a file may also hold a thumbnail, a label or GDAL's mask."""
    images = [series for series in file.series if not series.keyframe.is_mask] or file.series
    areas = [series.keyframe.imagelength * series.keyframe.imagewidth for series in images]
    largest = max(areas)
    if areas.count(largest) > 1:
        raise UnreadableImage(f"holds {areas.count(largest)} separate images; save them apart, or as bands of one")
    return images[areas.index(largest)]


def _axes(series: Any) -> str:
    """Return what each axis means, in tifffile's letters. Refuse a stack in depth or in time."""
    axes = series.axes
    shape = series.shape
    if axes == "QYX" and _has_bands_last(shape):
        return "YXS"
    other_axes = [axis for axis, size in zip(axes, shape, strict=True) if axis not in "YX" and size > 1]
    if len(other_axes) > 1 or "Z" in other_axes or "T" in other_axes:
        raise UnreadableImage(f"a stack with axes {axes} {shape}, not one image; save its planes apart")
    return axes


def _has_bands_last(shape: tuple[int, int, int]) -> bool:
    """Judge a bare array, which was stored as pages whatever its axes meant."""
    first, middle, last = shape
    if first == middle != last:  # A square image.
        return True
    if first <= min(middle, last):
        return False
    if last > _MOST_TRAILING_BANDS or last > middle:
        raise UnreadableImage(f"does not say which axis of {shape} holds the bands; save it with planarconfig set")
    return True


def _check_whole(page: Any, file_size: int) -> None:
    """Memory is taken for what the header claims, so the file must have room for it."""
    counts = page.databytecounts
    reaches_beyond = any(offset + count > file_size for offset, count in zip(page.dataoffsets, counts, strict=False))
    lacks_chunks = len(counts) < math.prod(page.chunked)
    # GDAL leaves empty tiles out, and YCbCr stores its colour at a lower resolution.
    stores_every_sample = (
        page.compression == tifffile.COMPRESSION.NONE and all(counts) and page.photometric != _PHOTOMETRIC.YCBCR
    )
    is_too_small = stores_every_sample and page.size * page.bitspersample > 8 * file_size
    if reaches_beyond or lacks_chunks or is_too_small:
        raise UnreadableImage("truncated TIFF")


def _picture(stored: NDArray[Any], page: Any) -> Picture:
    picture = Picture.of(_as_brightness(stored, page), nodata=_nodata(page))
    pixels = picture.pixels
    if tuple(page.extrasamples) not in _ALPHA_ALONE or pixels.shape[2] != page.samplesperpixel:
        return picture
    white = min(_largest_sample(page), full_scale(stored.dtype))
    if not _looks_like_alpha(pixels[..., -1], white):
        return picture
    shown = on_white(pixels, white) if stored.dtype == np.uint8 else pixels[..., :-1].copy()
    return replace(picture, pixels=shown, with_alpha=pixels)


def _looks_like_alpha(band: NDArray[Any], white: float) -> bool:
    """Writers mark any fourth band as alpha. It is taken for that only where nearly all of it is opaque or clear."""
    return bool(np.mean((band == white) | (band == 0)) >= 0.9 and band.max() in (0, white))


def _as_brightness(pixels: NDArray[Any], page: Any) -> NDArray[Any]:
    """Return the samples as grey, RGB or plain bands, in which a larger value is brighter."""
    if pixels.dtype.kind == "c":
        raise UnreadableImage("complex samples; save the magnitude, or the two parts as bands")
    if page.photometric == _PHOTOMETRIC.PALETTE:
        return _from_palette(pixels, page)
    if page.bitspersample < 8:
        pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    white = 1.0 if pixels.dtype.kind == "f" else min(_largest_sample(page), np.iinfo(pixels.dtype).max)
    if page.photometric == _PHOTOMETRIC.MINISWHITE:
        return (white - pixels).astype(pixels.dtype)
    if page.photometric == _PHOTOMETRIC.SEPARATED:  # CMYK.
        return ((white - pixels[..., :3]) * (1 - pixels[..., 3:4] / white)).astype(pixels.dtype)
    if page.photometric in (_PHOTOMETRIC.MINISBLACK, _PHOTOMETRIC.RGB):
        return pixels
    if page.photometric == _PHOTOMETRIC.YCBCR and page.compression in _JPEG_COMPRESSIONS:
        return pixels  # The JPEG codec has converted it to RGB.
    raise UnreadableImage(f"a TIFF in {_PHOTOMETRIC(page.photometric).name} colour; save it as RGB")


def _from_palette(indices: NDArray[Any], page: Any) -> NDArray[np.uint8]:
    if indices.shape[2] > page.samplesperpixel:
        raise UnreadableImage(f"a stack of {indices.shape[2]} palette pages, not one image; save its planes apart")
    palette = page.colormap.T
    if palette.max() > 255:  # The format asks for 16 bits, and some writers give 8.
        palette = palette >> 8
    return palette.astype(np.uint8)[indices[..., 0].astype(np.intp)]


def _largest_sample(page: Any) -> int:
    """Samples of under eight bits count as eight, since they are scaled up when they are read."""
    return 2 ** max(page.bitspersample, 8) - 1


def _nodata(page: Any) -> float | None:
    return float(page.nodata) if _NODATA_TAG in page.tags else None
