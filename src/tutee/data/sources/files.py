"""Image files and the frames of video files, by their paths."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tutee.config.limits import USUAL, Limits
from tutee.data.images.image_file import read_image_file
from tutee.data.images.picture import Picture, Reduction
from tutee.data.sources.index import Column, Listed
from tutee.data.sources.memory import as_tiff
from tutee.data.sources.source import Source, file_stamp
from tutee.data.videos.frames import read_frame
from tutee.data.videos.names import FrameName, file_of, frame_named, is_video
from tutee.data.videos.scan import scan_video
from tutee.system import terminal
from tutee.system.devices import cores
from tutee.system.errors import UnreadableImage

logger = logging.getLogger(__name__)


class _Sampled(NamedTuple):
    """The frames that are taken of one video."""

    milliseconds: np.ndarray
    frame_bytes: int
    problem: str | None


class Files(Source):
    """Its images' names are paths from `location`."""

    def content(self, number: int, limits: Limits) -> bytes:
        path = self.path(number)
        if is_video(path):
            return as_tiff(self.read(number, limits).pixels)
        return read_image_file(path, limits)

    def read(self, number: int, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
        path = self.path(number)
        if not is_video(path):
            return super().read(number, limits, reduction)
        frame = frame_named(path) or FrameName(path, 0)  # A video without a good frame is one unreadable image.
        return read_frame(frame, file_stamp(frame.video), Limits.among(vars(limits)))

    def stamp(self, number: int) -> str | None:
        path = self.path(number)
        file = file_of(path)
        stamp = file_stamp(file)
        return stamp and stamp + path[len(file) :]

    def sample_videos(self, rate: float) -> None:
        """Put `rate` frames a second in the place of each video. They keep its cells, and get the column "video"."""
        videos = [number for number, name in enumerate(self.index.names()) if is_video(name)]
        if not videos:
            return
        whole = [number for number in videos if not frame_named(self.index.name(number))]
        sampled = self._sampled(whole, rate)
        counts = np.ones(len(self), np.int64)
        counts[whole] = [max(len(sampled[number].milliseconds), 1) for number in whole]
        origins = np.repeat(np.arange(len(self)), counts)

        paths = {number: os.path.abspath(file_of(self.path(number))) for number in videos}
        columns = self.index.columns | {"video": Column.of(map(paths.get, range(len(self))))}
        self.index = Listed(self._entries(sampled))
        self.index.columns = {name: column.take(origins) for name, column in columns.items()}

    def _sampled(self, videos: list[int], rate: float) -> dict[int, _Sampled]:
        if not videos:
            return {}
        sampled = {}
        threads = ThreadPoolExecutor(cores())
        try:
            with terminal.counting("Reading videos", len(videos)) as advance:
                results = threads.map(lambda number: _sample(self.path(number), rate), videos)
                for number, result in zip(videos, results, strict=True):
                    sampled[number] = result
                    advance(1)
        finally:
            threads.shutdown(cancel_futures=True)

        for number, result in sampled.items():
            if result.problem:
                logger.warning(f"{self.path(number)} {result.problem}.")
        frames = sum(len(result.milliseconds) for result in sampled.values())
        what = self.path(videos[0]) if len(videos) == 1 else f"{len(videos):,} videos in {self.location}"
        logger.info(f"{frames:,} frames are taken of {what}, at {rate:g} a second (--frame-rate).")
        return sampled

    def _entries(self, sampled: dict[int, _Sampled]) -> Iterator[tuple[str, int]]:
        for number, name in enumerate(self.index.names()):
            video = sampled.get(number)
            if video is None or not len(video.milliseconds):
                yield name, int(self.index.sizes[number])
                continue
            for milliseconds in video.milliseconds.tolist():
                yield str(FrameName(name, milliseconds)), video.frame_bytes


def _sample(file: str, rate: float) -> _Sampled:
    try:
        scan = scan_video(file, file_stamp(file), USUAL)
    except UnreadableImage as error:
        return _Sampled(np.zeros(0, np.int64), 0, f"gives no frames: {error}")
    times = scan.sampled(rate)
    counts = f"{len(scan.milliseconds):,} frames are good, of which {len(times):,} are used"
    return _Sampled(times, scan.frame_bytes, scan.damage and f"{scan.damage}; {counts}")
