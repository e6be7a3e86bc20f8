"""The columns that a table of results has beside "path" when some of its rows are frames."""

from collections.abc import Sequence

import numpy as np

from tutee.data.sources.source import Source
from tutee.data.videos.names import frame_named
from tutee.system.csv_cells import path_cell


def frame_columns(images: Source) -> dict[str, type[str | float]]:
    """Return "video" and "time", which is in seconds; or nothing if there is no video among the images."""
    return {"video": str, "time": float} if images.index.column("video").names else {}


def frame_cells(path: str) -> tuple[str | None, float | None]:
    """Return the cells of those columns. They are empty for an image file."""
    frame = frame_named(path)
    return (frame.video, frame.milliseconds / 1000) if frame else (None, None)


def frame_csv_cells(path: str) -> tuple[str | None, float | None]:
    video, time = frame_cells(path)
    return video and path_cell(video), time


def frame_arrays(paths: Sequence[str]) -> dict[str, np.ndarray]:
    """Return those columns as the arrays "videos" and "times". An image file has an empty text and NaN."""
    videos, times = zip(*map(frame_cells, paths), strict=True)
    return {"videos": np.array([video or "" for video in videos]), "times": np.array(times, float)}
