"""Videos whose frames show their own number."""

from fractions import Fraction

import av
import numpy as np

SIZE = (48, 64)


def frame_pixels(number, tint=(0, 0, 0)):
    """Eight bars hold the number's bits, and a bright corner shows which way is up."""
    pixels = np.full((*SIZE, 3), 60) + tint
    for bit in range(8):
        pixels[32:, 8 * bit : 8 * bit + 8] = 255 * (number >> bit & 1)
    pixels[:8, :16] = 255
    return pixels.astype(np.uint8)


def number_in(pixels):
    return sum(int(pixels[40, 8 * bit + 4].mean() > 127) << bit for bit in range(8))


def write_video(file, frames=40, codec="libx264", times=None, tint=(0, 0, 0), rotation=0, key_every=12, scenery=None):
    """Ten frames a second, unless `times` gives each frame's in milliseconds."""
    file.parent.mkdir(parents=True, exist_ok=True)
    index_first = {"movflags": "faststart"} if file.suffix.lower() in (".mp4", ".mov") else {}
    if scenery:  # It makes the video unlike any other.
        tint = tint + scenery.integers(-40, 40, (6, 8, 1)).repeat(8, 0).repeat(8, 1)
    with av.open(str(file), "w", options=index_first) as container:
        stream = container.add_stream(codec, rate=10)
        stream.height, stream.width = SIZE
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.gop_size = key_every
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, stamp in enumerate(times or range(frames)):
            frame = av.VideoFrame.from_ndarray(frame_pixels(number, tint), format="rgb24")
            frame.pts = stamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file
