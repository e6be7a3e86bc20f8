"""The image formats: how each is named, how its content announces it, and which package reads it."""

import importlib.util
import re
from typing import NamedTuple

from tutee.system.errors import UnreadableImage

HEAD = 132
"""How many of a file's first bytes `sniff` needs."""


class Format(NamedTuple):
    """One kind of image file."""

    suffixes: tuple[str, ...]
    signature: bytes
    """A pattern for the file's first bytes."""
    module: str | None = None
    package: str | None = None
    """What to install for `module`, where that is an extra."""

    @property
    def missing(self) -> str | None:
        """The command that would make the format readable; None if it is."""
        if self.module is None or importlib.util.find_spec(self.module):
            return None
        return f"pip install {self.package}"


# DICOM without its preamble starts with an early tag of group 2 or 8, and then a type's letters or a short length.
_BARE_DICOM = rb"(\x02\0[\0\x01\x02\x10]|\x08\0[\0\x01\x05\x08\x10\x12\x16\x18\x20\x60])\0([A-Z]{2}|.\0\0\0)"
FORMATS = {
    "DICOM": Format((".dcm", ".dicom", ".ima"), rb".{128}DICM|" + _BARE_DICOM, "pydicom", "pydicom python-gdcm"),
    "JPEG": Format((".jpg", ".jpeg", ".jpe", ".jfif"), rb"\xff\xd8\xff"),
    "PNG": Format((".png",), rb"\x89PNG\r\n\x1a\n"),
    "TIFF": Format((".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]"),
    "WebP": Format((".webp",), rb"RIFF....WEBP"),
    "BMP": Format((".bmp",), rb"BM.{13}\0\0\0"),
    "GIF": Format((".gif",), rb"GIF8[79]a"),
    "AVIF": Format((".avif",), rb"....ftyp.{0,21}avi"),
    "HEIC": Format((".heic", ".heif", ".hif"), rb"....ftyp(he[iv][cxms]|m[is]f1)", "pillow_heif", "pillow-heif"),
    "JPEG 2000": Format((".jp2", ".j2k", ".j2c", ".jpx", ".jpf"), rb"\0\0\0\x0cjP  \r\n|\xff\x4f\xff\x51"),
    "PNM": Format((".ppm", ".pgm", ".pbm", ".pnm"), rb"P[1-6]\s+(#|\d+\s+\d)"),
    "NumPy": Format((".npy",), rb"\x93NUMPY"),
}
IMAGE_SUFFIXES = tuple(suffix for kind in FORMATS.values() for suffix in kind.suffixes)
_SIGNATURES = {name: re.compile(kind.signature, re.DOTALL) for name, kind in FORMATS.items()}


def sniff(head: bytes) -> str | None:
    """Return the name of the format that a file's first bytes announce, or None."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(head)), None)


def format_of(head: bytes) -> str:
    """Return the name of the format, or raise UnreadableImage with what the file is instead."""
    kind = sniff(head)
    if kind:
        return kind
    if not head:
        raise UnreadableImage("empty file")
    if head.startswith(b"version https://git-lfs"):
        raise UnreadableImage("a Git LFS pointer, not the image; run `git lfs pull`")
    raise UnreadableImage("not a JPEG, PNG, TIFF or other image that tutee reads")
