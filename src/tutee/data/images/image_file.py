"""Reading an image file's bytes, unless its kind, its size or its first bytes rule it out."""

import os
import stat

from tutee.config.limits import Limits
from tutee.data.images.formats import HEAD, format_of
from tutee.system.errors import UnreadableImage

WORTH_A_LOOK = 2**24
"""Of a larger file, the first bytes are looked at before the rest is read."""


def read_image_file(path: str | os.PathLike[str], limits: Limits) -> bytes:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # A pipe would wait for its writer, and a device may never end.
        raise UnreadableImage("a folder, a pipe or a device, and not a file")
    limits.check_bytes(status.st_size)
    with open(path, "rb") as file:
        if status.st_size > WORTH_A_LOOK:
            format_of(file.read(HEAD))
            file.seek(0)
        return file.read()
