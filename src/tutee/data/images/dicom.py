"""DICOM, through pydicom: one frame, in the modality's own units, with white as the largest value."""

import io
from typing import Any

import numpy as np

from tutee.config.limits import Limits
from tutee.data.images.picture import Picture, Pixels
from tutee.system.errors import UnreadableImage, first_line


def _opened(data: bytes) -> Any:
    import pydicom

    file = pydicom.dcmread(io.BytesIO(data), force=True)  # Older archives write no preamble, and some no header.
    if "TransferSyntaxUID" not in file.file_meta:
        implicit = file.original_encoding[0]
        syntax = pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
        file.file_meta.TransferSyntaxUID = syntax
    return file


def _modality_transform(file: Any) -> Any:
    """What holds the rescale or the table. An enhanced file keeps it for the frame, or for all of its frames."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if file.get(groups) and (found := file.get(groups)[0].get("PixelValueTransformationSequence")):
            return found[0]
    return file


def _in_its_units(stored: Pixels, file: Any) -> tuple[Pixels, float]:
    """The values, and the sum of the least and the most that they could be."""
    from pydicom.pixels import apply_modality_lut

    transform = _modality_transform(file)
    if tables := transform.get("ModalityLUTSequence"):
        file.ModalityLUTSequence = tables
        return apply_modality_lut(stored, file), 2 ** int(tables[0].LUTDescriptor[2]) - 1
    ends = -1 if file.get("PixelRepresentation") else 2 ** int(file.get("BitsStored") or 0) - 1
    slope, intercept = float(transform.get("RescaleSlope") or 1), float(transform.get("RescaleIntercept") or 0)
    if (slope, intercept) == (1, 0):
        return stored, ends
    values = stored.astype(np.float64) * slope + intercept
    is_whole = slope.is_integer() and intercept.is_integer()
    return values.astype(np.int64) if is_whole else values, slope * ends + 2 * intercept


def read_dicom(data: bytes, limits: Limits) -> Picture:
    """A VOI window is a viewer's choice, and is not applied."""
    from pydicom.pixels import apply_color_lut

    file = _opened(data)
    if "Rows" not in file:
        raise UnreadableImage("a DICOM file without an image")
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(f"a DICOM stack of {frames} frames, not one image; save its frames apart")
    limits.check_shape(file.Rows, file.Columns)
    try:
        stored = file.pixel_array
    except RuntimeError as error:
        raise UnreadableImage(
            f"DICOM in {file.file_meta.TransferSyntaxUID.name} cannot be unpacked ({first_line(error).rstrip(':')}); "
            "try pip install python-gdcm pylibjpeg[all]"
        ) from None
    if file.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, file)[..., :3]
        return Picture.of((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8))
    values, ends = _in_its_units(stored, file)
    if file.PhotometricInterpretation == "MONOCHROME1":  # It speaks of the values after the modality's transform.
        values = (ends - values.astype(np.float64)).astype(values.dtype)
    if values.itemsize < 8:
        return Picture.of(values)
    # CT is signed with no rescaling from some scanners, and unsigned with one from others. Both become int16.
    whole = values.dtype.kind == "i" and values.min() >= -(2**15) and values.max() < 2**15
    return Picture.of(values.astype(np.int16 if whole else np.float32))
