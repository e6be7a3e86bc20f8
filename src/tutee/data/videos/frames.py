"""Reading one frame. Frames that are read in order cost one pass, and those that need a long seek are cached."""

import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tutee.config.limits import Limits
from tutee.data.images.picture import Picture
from tutee.data.videos.container import open_video, picture_of
from tutee.data.videos.names import FrameName
from tutee.data.videos.scan import Scan, scan_video, stamp_of
from tutee.system import cache
from tutee.system.errors import UnreadableImage

if TYPE_CHECKING:
    import av

_CHEAP_FRAMES = 4
"""A seek that decodes no more than these is as quick as the cache."""


class _Decoder:
    """An open video, and the place that it has reached."""

    def __init__(self, file: str, scan: Scan, limits: Limits) -> None:
        self.scan = scan
        self.process = os.getpid()
        self._video = open_video(file, limits)
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._place: int | None = None
        if self._video.stream.codec_context.pix_fmt == "pal8":  # The palette comes with the first frame alone.
            next(self._video.container.decode(self._video.stream), None)

    def close(self) -> None:
        self._video.container.close()

    def is_on_the_way_to(self, place: int) -> bool:
        """Whether decoding on reaches that frame of the scan sooner than a seek does."""
        if self._place is None or self._place >= place:
            return False
        return bool(self.scan.key_stamps[self._place + 1] == self.scan.key_stamps[place])

    def frame(self, place: int) -> "av.VideoFrame":
        # Where the file's index misleads a seek, decoding from the start still finds the frame.
        starts: list[int | None] = [int(self.scan.key_stamps[place]), min(int(self.scan.stamps.min()), 0)]
        if self.is_on_the_way_to(place):
            starts.insert(0, None)
        self._place = None
        for start in starts:
            if start is not None:
                self._frames = self._frames_from(start)
            for frame in self._frames:
                if stamp_of(frame) == self.scan.stamps[place]:
                    self._place = place
                    return frame
        raise UnreadableImage("the frame cannot be decoded")

    def _frames_from(self, stamp: int) -> Iterator["av.VideoFrame"]:
        import av

        container, stream = self._video
        try:
            container.seek(stamp, stream=stream)
            for packet in container.demux(stream):
                try:
                    yield from stream.decode(packet)
                except av.InvalidDataError:  # The scan has left out the frames that this spoils.
                    continue
        except av.FFmpegError:
            return


_current = threading.local()


def _decoder_for(file: str, scan: Scan, limits: Limits) -> _Decoder:
    """Each thread keeps one video open. A forked worker opens its own, or it would share its parent's place."""
    decoder: _Decoder | None = getattr(_current, "decoder", None)
    if decoder and decoder.scan is scan and decoder.process == os.getpid():
        return decoder
    if decoder:
        _current.decoder = None
        decoder.close()
    _current.decoder = _Decoder(file, scan, limits)
    return _current.decoder


def read_frame(name: FrameName, file_stamp: str | None, limits: Limits) -> Picture:
    """Return a frame of the video whose file has this stamp, or raise UnreadableImage."""
    scan = scan_video(name.video, file_stamp, limits)
    place = int(np.searchsorted(scan.milliseconds, name.milliseconds))
    if place == len(scan.milliseconds) or scan.milliseconds[place] != name.milliseconds:
        raise UnreadableImage("its video has no good frame at that time")
    entry = cache.Entry("video-frames-1", f"{file_stamp} {name.milliseconds}", ".npy")
    if cached := entry.get_arrays():
        return Picture.of(cached[0])

    decoder = _decoder_for(name.video, scan, limits)
    needs_seek = not decoder.is_on_the_way_to(place)
    picture = picture_of(decoder.frame(place))
    is_far_from_key = place >= _CHEAP_FRAMES and scan.key_stamps[place - _CHEAP_FRAMES] == scan.key_stamps[place]
    if needs_seek and is_far_from_key and cache.has_room():
        entry.put_arrays(picture.pixels)
    return picture
