"""A frame is named by its video and its time, as in clip.mp4#1500ms."""

import re
from typing import NamedTuple

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm")
_SUFFIX = "|".join(map(re.escape, VIDEO_SUFFIXES))
_FRAME = re.compile(rf"(.*(?:{_SUFFIX}))#(\d{{1,12}})ms(?:#\d+,\d+)?", re.IGNORECASE | re.DOTALL)  # It may be a tile.


class FrameName(NamedTuple):
    """One frame of a video."""

    video: str
    milliseconds: int

    def __str__(self) -> str:
        return f"{self.video}#{self.milliseconds}ms"


def frame_named(name: str) -> FrameName | None:
    """Return the frame that a name or a path stands for, or None if it stands for a whole file."""
    found = _FRAME.fullmatch(name) if "#" in name else None
    return FrameName(found[1], int(found[2])) if found else None


def file_of(name: str) -> str:
    """Return a frame's video. Any other name is returned as it is."""
    frame = frame_named(name)
    return frame.video if frame else name


def is_video(name: str) -> bool:
    """Whether this names a video or a frame of one."""
    return file_of(name).lower().endswith(VIDEO_SUFFIXES)
