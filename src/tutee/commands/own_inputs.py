"""Keeping a command's output away from its own images. Not even --overwrite may put it there."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from tutee.data.sources.source import Source
from tutee.system.errors import InputError


def check_not_among_inputs(out: Path, named: Sequence[str], images: Source) -> None:
    """Refuse an `out` that is part of the data, that holds it, or that would be read as data the next time.

    Args:
        named: The paths by which the user named the data.
    """
    # An image's parent is its folder, or the archive or Parquet file that it is in.
    parents = {os.path.dirname(images.path(number)) for number in range(len(images))}
    masks = (images.mask(number) for number in images.masked().tolist())
    mask_parents = {os.path.dirname(mask.cell) for mask in masks if mask}

    place = os.path.realpath(out)
    for path in itertools.chain(named, parents):
        with contextlib.suppress(OSError):
            if os.path.isfile(path) and os.path.samefile(path, out):
                raise InputError(f"{out} is part of the data; give another --out")
    if any(Path(os.path.realpath(parent)).is_relative_to(place) for parent in parents | mask_parents):
        raise InputError(f"{out} holds the images themselves, or their masks; give another --out")

    within_data = any(Path(place).is_relative_to(os.path.realpath(path)) for path in named)
    if within_data and out.suffix.lower() == ".parquet" and not any(map(os.path.isdir, parents)):
        raise InputError(f"{out} would be taken for one of the data's shards; give an --out elsewhere")
