"""Opening a video file, and turning a decoded frame into a picture."""

import os
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tutee.config.limits import Limits
from tutee.data.images.picture import Picture, Pixels
from tutee.system.errors import UnreadableImage

if TYPE_CHECKING:
    import av

# A playlist that is named like a video must not make FFmpeg open other files or addresses.
_ONLY_VIDEO_FILES = {"format_whitelist": "mov,mp4,matroska,webm,avi,mpegts", "protocol_whitelist": "file"}


class Opened(NamedTuple):
    """A file and its main video stream."""

    container: "av.container.InputContainer"
    stream: "av.VideoStream"


def open_video(file: str, limits: Limits) -> Opened:
    """Open a video, or raise UnreadableImage."""
    import av

    if not os.path.isfile(file):
        raise UnreadableImage("no such file")
    try:
        container = av.open(os.path.abspath(file), container_options=_ONLY_VIDEO_FILES, metadata_errors="replace")
    except av.FFmpegError:
        raise UnreadableImage("not a video, or one that was cut off before its index") from None
    try:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise UnreadableImage("it has no video stream that can be decoded")
        limits.check_shape(stream.codec_context.height, stream.codec_context.width)
    except UnreadableImage:
        container.close()
        raise
    stream.codec_context.thread_count = 1  # Workers decode side by side, and a codec's threads do not survive a fork.
    stream.codec_context.options = {"err_detect": "explode"}  # Otherwise damage is painted over.
    return Opened(container, stream)


def picture_of(frame: "av.VideoFrame") -> Picture:
    """Return the frame as a player shows it. Colour has 8 bits, and grey keeps its depth."""
    layout = "rgb24"
    if frame.format.name.startswith("gray"):
        layout = "gray16le" if frame.format.components[0].bits > 8 else "gray"
    pixels = frame.reformat(format=layout, interpolation="BICUBIC", threads=1).to_ndarray()
    return Picture.of(_upright(pixels, frame))


def _upright(pixels: Pixels, frame: "av.VideoFrame") -> Pixels:
    """Turn and mirror the pixels as the display matrix says, which is how a phone records how it was held."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    (x_from_x, y_from_x), (x_from_y, y_from_y) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    across, down = x_from_x, y_from_y
    if abs(y_from_x) > abs(x_from_x):
        pixels = pixels.swapaxes(0, 1)
        across, down = x_from_y, y_from_x
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
