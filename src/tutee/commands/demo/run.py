"""The demo: ordinary pretraining on the tiles."""

import os
from pathlib import Path
from typing import Any

from tutee import methods
from tutee.commands.demo.tiles import write_tiles
from tutee.commands.pretrain import pretrain
from tutee.errors import InputError
from tutee.files import replacing_folder
from tutee.request import Request
from tutee.runs.folder import RunFolder
from tutee.runs.terminal import Terminal

STEPS = 400
# Grey textures are told apart by their tone and direction, which the usual augmentation teaches a network to ignore.
_TEXTURES = {"views.brightness": 0.15, "views.contrast": 0.15, "views.flip": 0.0}


def demo(out: Path, seed: int) -> dict[str, Any]:
    RunFolder(out).check_ours()
    # The tiles are kept, so that the other commands can be tried on them.
    tiles = Path(os.path.abspath(out)).parent / "tutee-demo-tiles"
    if not tiles.exists():
        try:
            with replacing_folder(tiles) as draft:
                write_tiles(draft)
        except OSError as error:
            raise InputError(f"cannot write to {tiles.parent}: {error.strerror}") from None
    Terminal().say(
        "Learning, without labels, to tell apart tiles of ten photographs. The labels only score the result."
    )
    data, method = os.path.relpath(tiles), methods.QUICKEST.name
    return pretrain(Request.of(data, method=method, steps=STEPS, seed=seed, settings=_TEXTURES), out)
