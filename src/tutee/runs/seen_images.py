"""What a fitted run keeps of its training images, so that it knows their twins when those images are gone."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tutee.config.limits import Limits
from tutee.data.groups.finding import joined, twins_of
from tutee.data.groups.sketches import Sketches, read_sketches
from tutee.data.sources.index import Column
from tutee.data.sources.source import Source
from tutee.data.videos.names import frame_named
from tutee.evaluation.scores import HeldOut
from tutee.system import migrations
from tutee.system.tensor_files import load_checked, save_checked
from tutee.system.urls import lasting_path


class SeenImages(NamedTuple):
    """Sketches of 48 x 48 grey pixels, with each image's path and the group that the user gave it."""

    sketches: Sketches
    paths: list[str]
    groups: list[str | None]

    @classmethod
    def of(cls, source: Source, numbers: np.ndarray, limits: Limits, workers: int | None) -> "SeenImages":
        stated = source.index.column("group")
        return cls(
            read_sketches(source, numbers, limits, workers),
            [lasting_path(source.path(number)) for number in numbers.tolist()],
            [stated[number] for number in numbers.tolist()],
        )

    def save(self, file: Path) -> None:
        arrays = {"pixels": self.sketches.pixels, "digests": self.sketches.digests.view(np.int64)}
        names = np.frombuffer(json.dumps([self.paths, self.groups]).encode(), np.uint8).copy()
        tensors = {name: torch.from_numpy(array) for name, array in (arrays | {"names": names}).items()}
        save_checked(tensors, file, migrations.SEEN_IMAGES.metadata())

    @classmethod
    def load(cls, file: Path) -> "SeenImages":
        tensors, metadata = load_checked(file, "run `tutee fit` again, with --overwrite")
        migrations.SEEN_IMAGES.upgrade(metadata, file)
        sketches = Sketches(tensors["pixels"].numpy(), tensors["digests"].numpy().view(np.uint64))
        return cls(sketches, *json.loads(tensors["names"].numpy().tobytes()))

    def after(self, earlier: "SeenImages") -> "SeenImages":
        sketches = Sketches.joined([earlier.sketches, self.sketches])
        return SeenImages(sketches, earlier.paths + self.paths, earlier.groups + self.groups)

    def beside(self, earlier: "SeenImages | None") -> HeldOut:
        """Return the groups of these images, and whether each has a twin among the earlier ones."""
        sketches, paths, groups = self.after(earlier) if earlier else self
        videos = Column.of(frame and frame.video for frame in map(frame_named, paths))
        first = joined(twins_of(sketches, paths), Column.of(groups).codes, sketches.digests, videos.codes)
        start = len(paths) - len(self.paths)
        return HeldOut(first[start:], first[start:] < start)
