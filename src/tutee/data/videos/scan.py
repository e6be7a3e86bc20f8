"""Decoding a whole video once, to learn which of its frames are good and when each is shown."""

import functools
import json
from array import array
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tutee.config.limits import Limits
from tutee.data.videos.container import Opened, open_video
from tutee.system.cache import Entry
from tutee.system.errors import UnreadableImage

if TYPE_CHECKING:
    import av

_MISSING_SECONDS = 0.3  # Containers round their lengths, and some count the last frame twice.


class Scan(NamedTuple):
    """A video's good frames, in the order in which they are shown."""

    milliseconds: np.ndarray
    stamps: np.ndarray
    """What the decoder calls each frame. AVI's stamps follow the order of decoding, so they are no times."""
    key_stamps: np.ndarray
    """That of the key frame from which each is decoded."""
    frame_bytes: int
    damage: str | None

    def sampled(self, rate: float) -> np.ndarray:
        """Return the times of the first frame in every `1 / rate` seconds that has one."""
        slots = np.floor((self.milliseconds + 0.5) * rate / 1000)
        return self.milliseconds[np.unique(slots, return_index=True)[1]]


def stamp_of(frame: "av.VideoFrame") -> int | None:
    return frame.dts if frame.pts is None else frame.pts


@functools.lru_cache(maxsize=256)
def scan_video(file: str, file_stamp: str | None, limits: Limits) -> Scan:
    """Return the scan, from the cache if the file has not changed. Raise UnreadableImage if no frame is good."""
    entry = Entry("video-scans-1", ascii((file_stamp, limits.max_pixels, limits.max_aspect)))
    if arrays := entry.get_arrays():
        milliseconds, stamps, key_stamps, details = arrays
        return Scan(milliseconds, stamps, key_stamps, *json.loads(details.tobytes()))

    video = open_video(file, limits)
    with video.container:
        scan = _Scanner(video).scan()
    details = np.frombuffer(json.dumps([scan.frame_bytes, scan.damage]).encode(), np.uint8)
    entry.put_arrays(scan.milliseconds, scan.stamps, scan.key_stamps, details)
    return scan


class _Scanner:
    """One pass over a video. After an error, frames count as damaged until the next key frame."""

    def __init__(self, video: Opened) -> None:
        self._video = video
        self._stamps = array("q")
        self._key_stamps = array("q")
        self._good = array("b")
        self._key: int | None = None
        self._errors = 0
        self._end_seconds = 0.0

    def scan(self) -> Scan:
        stream = self._video.stream
        for frame in self._frames():
            self._add(frame)
        good = np.array(self._good, bool)
        if not good.any():
            raise UnreadableImage("none of its frames can be decoded")

        stamps = np.array(self._stamps, np.int64)
        shown = np.sort(stamps)
        milliseconds = np.rint((shown - shown[0]) * float(1000 * (stream.time_base or 0))).astype(np.int64)
        frame_bytes = 3 * stream.codec_context.height * stream.codec_context.width
        return Scan(milliseconds[good], stamps[good], np.array(self._key_stamps)[good], frame_bytes, self._damage())

    def _frames(self) -> Iterator["av.VideoFrame"]:
        import av

        stream = self._video.stream
        try:
            for packet in self._video.container.demux():
                if packet.pts is not None and packet.time_base:
                    end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    self._end_seconds = max(self._end_seconds, end)
                if packet.stream is stream and packet.size:
                    yield from self._decoded(packet)
        except av.FFmpegError:
            self._errors += 1
        yield from self._decoded(None)

    def _decoded(self, packet: "av.Packet[Any] | None") -> list["av.VideoFrame"]:
        import av

        if packet is None or not packet.is_corrupt:
            try:
                return self._video.stream.decode(packet)
            except av.FFmpegError:
                pass
        self._note_error()
        return []

    def _note_error(self) -> None:
        self._errors += 1
        self._key = None

    def _add(self, frame: "av.VideoFrame") -> None:
        stamp = stamp_of(frame)
        if frame.is_corrupt or stamp is None:
            self._note_error()
        elif frame.key_frame or not (self._stamps or self._errors):
            self._key = stamp
        if stamp is not None:
            self._stamps.append(stamp)
            self._key_stamps.append(self._key or 0)
            self._good.append(self._key is not None)

    def _damage(self) -> str | None:
        container, stream = self._video
        declared = (container.duration or 0) / 1e6
        if container.format.name == "avi" and stream.time_base:  # FFmpeg gives the length of what is left of it.
            declared = max(declared, float(stream.frames * stream.time_base))
        if self._end_seconds < declared - _MISSING_SECONDS:
            return f"is cut off after {self._end_seconds:.1f} of {declared:.1f} seconds"
        return "is damaged" if self._errors else None
