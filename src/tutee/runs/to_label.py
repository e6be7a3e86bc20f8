"""The table of images to label next, which a run leaves for the user to fill in."""

import itertools
from pathlib import Path

from tutee import tasks
from tutee.config.settings import Layout
from tutee.data.sources.source import Source
from tutee.data.sources.tiles import Tiled
from tutee.data.tables.headings import SHARE
from tutee.data.tables.writing import write_table
from tutee.evaluation.suspects import Ranked
from tutee.system import keyed
from tutee.system.outputs import OutputFile, is_own_output

_HELD_OUT = 30


def free_table(folder: Path) -> Path:
    """Return the first of to_label.csv, to_label-2.csv and so on that holds nothing of the user's."""
    names = itertools.chain(["to_label.csv"], (f"to_label-{number}.csv" for number in itertools.count(2)))
    return next(file for name in names if not (file := folder / name).exists() or is_own_output(str(file)))


def can_be_labelled(layout: Layout) -> bool:
    """Whether a table can name the images. Those that were handed over in memory have no paths."""
    return bool(layout.train)


def write_to_label(file: Path, train: Source, val: Source | None, chosen: Ranked, layout: Layout) -> None:
    """Write the `chosen` training images, and after them the held-out ones that a first score needs."""
    rows = [
        {"path": path, "share": round(share, 4), "split": "train"} for path, share in _shares(train, chosen).items()
    ]
    rows += [{"path": path, "share": None, "split": "val"} for path in _for_a_score(val)]
    headings = ["path", "label", "share"]
    if layout.val_share:  # With these cells, new labels do not redraw the held-out share.
        headings += ["split", SHARE]
    cells = [{name: (row | {SHARE: layout.val_share}).get(name) for name in headings} for row in rows]
    with OutputFile(file, "to_label").claimed() as output, output.writing() as draft:
        write_table(draft, headings, cells)


def _shares(images: Source, chosen: Ranked) -> dict[str, float]:
    """Return the share of all images that each chosen one stands for. A tile is labelled by its whole image."""
    numbers = chosen.rows
    if isinstance(images, Tiled):
        numbers = images.images[numbers]
        images = images.whole
    shares: dict[str, float] = {}
    for number, share in zip(numbers.tolist(), chosen.scores.tolist(), strict=True):
        shares[images.path(number)] = shares.get(images.path(number), 0.0) + share
    return shares


def _for_a_score(val: Source | None) -> list[str]:
    """Return some held-out images if none has a target. They are random, as typical ones would flatter the score."""
    if isinstance(val, Tiled):
        val = val.whole
    if not val or any(task.has_targets(val).any() for task in tasks.TASKS):
        return []
    order = keyed.permutation(len(val), "to score")
    return [val.path(number) for number in order[~val.twinned()[order]][:_HELD_OUT].tolist()]
