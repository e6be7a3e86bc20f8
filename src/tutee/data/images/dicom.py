"""DICOM, through pydicom: one frame, in the modality's own units, with white as the largest value."""

import io
from typing import Any, NamedTuple

import numpy as np

from tutee.config.limits import Limits
from tutee.data.images.picture import Picture, Pixels
from tutee.system.errors import UnreadableImage, first_line


class _Values(NamedTuple):
    """An image in its modality's own units."""

    pixels: Pixels
    sum_of_ends: float
    """The least plus the most that a value could be. Subtracting the pixels from it inverts them."""


def read_dicom(data: bytes, limits: Limits) -> Picture:
    """Decode a DICOM file of one frame. A VOI window is a viewer's choice, and is not applied."""
    file = _opened(data)
    if "Rows" not in file:
        raise UnreadableImage("a DICOM file without an image")
    frames = int(file.get("NumberOfFrames") or 1)
    if frames > 1:
        raise UnreadableImage(f"a DICOM stack of {frames} frames, not one image; save its frames apart")
    limits.check_shape(file.Rows, file.Columns)
    stored = _stored_pixels(file)
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return Picture.of(_from_palette(stored, file))
    pixels, sum_of_ends = _in_its_units(stored, file)
    if file.PhotometricInterpretation == "MONOCHROME1":  # It speaks of the values after the modality's transform.
        pixels = (sum_of_ends - pixels.astype(np.float64)).astype(pixels.dtype)
    return Picture.of(_narrowed(pixels))


def _opened(data: bytes) -> Any:
    import pydicom

    file = pydicom.dcmread(io.BytesIO(data), force=True)  # Older archives write no preamble, and some no header.
    if "TransferSyntaxUID" not in file.file_meta:
        is_implicit = file.original_encoding[0]
        syntax = pydicom.uid.ImplicitVRLittleEndian if is_implicit else pydicom.uid.ExplicitVRLittleEndian
        file.file_meta.TransferSyntaxUID = syntax
    return file


def _stored_pixels(file: Any) -> Pixels:
    try:
        return file.pixel_array
    except RuntimeError as error:
        raise UnreadableImage(
            f"DICOM in {file.file_meta.TransferSyntaxUID.name} cannot be unpacked ({first_line(error).rstrip(':')}); "
            "try pip install python-gdcm pylibjpeg[all]"
        ) from None


def _from_palette(stored: Pixels, file: Any) -> Pixels:
    from pydicom.pixels import apply_color_lut

    colours = apply_color_lut(stored, file)[..., :3]
    if colours.max() > 255:
        colours = colours >> 8
    return colours.astype(np.uint8)


def _modality_transform(file: Any) -> Any:
    """Return what holds the rescale or the table. An enhanced file keeps it for the frame, or for all of its frames."""
    for name in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        groups = file.get(name)
        transforms = groups and groups[0].get("PixelValueTransformationSequence")
        if transforms:
            return transforms[0]
    return file


def _in_its_units(stored: Pixels, file: Any) -> _Values:
    from pydicom.pixels import apply_modality_lut

    transform = _modality_transform(file)
    tables = transform.get("ModalityLUTSequence")
    if tables:
        file.ModalityLUTSequence = tables
        bits = int(tables[0].LUTDescriptor[2])
        return _Values(apply_modality_lut(stored, file), 2**bits - 1)

    is_signed = file.get("PixelRepresentation")
    sum_of_ends = -1 if is_signed else 2 ** int(file.get("BitsStored") or 0) - 1
    slope = float(transform.get("RescaleSlope") or 1)
    intercept = float(transform.get("RescaleIntercept") or 0)
    if slope == 1 and intercept == 0:
        return _Values(stored, sum_of_ends)
    pixels: Pixels = stored.astype(np.float64) * slope + intercept
    if slope.is_integer() and intercept.is_integer():
        pixels = pixels.astype(np.int64)
    return _Values(pixels, slope * sum_of_ends + 2 * intercept)


def _narrowed(pixels: Pixels) -> Pixels:
    """Bring the 64-bit result of a rescale to int16 if it fits, and otherwise to float32.

    CT is signed with no rescale from some scanners, and unsigned with one from others. Both thus become int16.
    """
    if pixels.itemsize < 8:
        return pixels
    if pixels.dtype.kind == "i" and pixels.min() >= -(2**15) and pixels.max() < 2**15:
        return pixels.astype(np.int16)
    return pixels.astype(np.float32)
