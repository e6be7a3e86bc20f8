"""The table of images to label next, which a run leaves for the user to fill in."""

import itertools
from pathlib import Path

from tutee.config.settings import Layout
from tutee.data.sources.source import Source
from tutee.data.sources.tiles import Tiled
from tutee.data.tables.headings import SHARE
from tutee.data.tables.writing import write_table
from tutee.evaluation.suspects import Ranked
from tutee.system.outputs import OutputFile, is_own_output


def free_table(folder: Path) -> Path:
    """Return the first of to_label.csv, to_label-2.csv and so on that holds nothing of the user's."""
    names = itertools.chain(["to_label.csv"], (f"to_label-{number}.csv" for number in itertools.count(2)))
    return next(file for name in names if not (file := folder / name).exists() or is_own_output(str(file)))


def can_be_labelled(layout: Layout) -> bool:
    """Whether a table can name the images. Those that were handed over in memory have no paths."""
    return bool(layout.train)


def write_to_label(file: Path, images: Source, chosen: Ranked, layout: Layout) -> None:
    """Write the `chosen` images, with the share of all that each stands for. A tile is labelled by its whole image."""
    numbers = chosen.rows
    if isinstance(images, Tiled):
        numbers = images.images[numbers]
        images = images.whole
    shares: dict[str, float] = {}
    for number, share in zip(numbers.tolist(), chosen.scores.tolist(), strict=True):
        shares[images.path(number)] = shares.get(images.path(number), 0.0) + share

    # With these cells, new labels do not redraw the held-out share.
    fixed = {"split": "train", SHARE: layout.val_share} if layout.val_share else {}
    rows = [{"path": path, "share": round(share, 4), **fixed} for path, share in shares.items()]
    with OutputFile(file, "to_label").claimed() as output, output.writing() as draft:
        write_table(draft, ["path", "label", "share", *fixed], rows)
