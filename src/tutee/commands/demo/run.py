"""The demo: ordinary pretraining on the tiles."""

import os
from pathlib import Path
from typing import Any

from tutee import methods
from tutee.commands.demo.tiles import write_tiles
from tutee.commands.pretrain import pretrain
from tutee.request import Request
from tutee.runs.folder import RunFolder
from tutee.runs.terminal import Terminal
from tutee.system.outputs import OutputFolder

STEPS = 400
# Grey textures are told apart by their tone and direction, which the usual augmentation teaches a network to ignore.
_TEXTURES = {"views.brightness": 0.15, "views.contrast": 0.15, "views.flip": 0.0}


def demo(out: Path, seed: int, overwrite: bool = False) -> dict[str, Any]:
    RunFolder(out).check_ours(overwrite)
    # The tiles are kept, so that the other commands can be tried on them.
    tiles = Path(os.path.abspath(out)).parent / "tutee-demo-tiles"
    if not tiles.exists():
        with OutputFolder(tiles, "demo").claimed() as output, output.writing() as draft:
            write_tiles(draft)
    Terminal().say(
        "Learning, without labels, to tell apart tiles of ten photographs. The labels only score the result."
    )
    data, method = os.path.relpath(tiles), methods.QUICKEST.name
    return pretrain(
        Request.of(data, method=method, steps=STEPS, seed=seed, settings=_TEXTURES, overwrite=overwrite), out
    )
