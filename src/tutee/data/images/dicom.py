"""DICOM, through pydicom: one frame, in the modality's own units, with white as the largest value."""

import io

import numpy as np

from tutee.config.limits import Limits
from tutee.data.images.picture import Picture
from tutee.errors import UnreadableImage, first_line


def read_dicom(data: bytes, limits: Limits) -> Picture:
    import pydicom
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    file = pydicom.dcmread(io.BytesIO(data))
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
    if file.PhotometricInterpretation == "MONOCHROME1":
        stored = ~stored if file.PixelRepresentation else (2**file.BitsStored - 1 - stored).astype(stored.dtype)
    slope, intercept = float(file.get("RescaleSlope") or 1), float(file.get("RescaleIntercept") or 0)
    if "ModalityLUTSequence" not in file and (slope, intercept) == (1, 0):
        return Picture.of(stored)
    values = apply_modality_lut(stored, file)
    # CT is signed with no rescaling from some scanners, and unsigned with one from others. Both become int16.
    whole = slope.is_integer() and intercept.is_integer() and values.min() >= -(2**15) and values.max() < 2**15
    return Picture.of(values.astype(np.int16 if whole else np.float32))
