"""The demo: ordinary pretraining on the tiles."""

import os
from dataclasses import replace
from pathlib import Path

from tutee import methods
from tutee.commands.demo.tiles import write_tiles
from tutee.commands.pretrain import pretrain
from tutee.runs.folder import RunFolder
from tutee.system import terminal
from tutee.system.outputs import OutputFolder
from tutee.training.request import TrainingRequest
from tutee.training.stages import TrainingResult

STEPS = 400
# Grey textures are told apart by their tone and direction, which the usual augmentation teaches a network to ignore.
_TEXTURES = {"views.brightness": 0.15, "views.contrast": 0.15, "views.flip": 0.0}


def demo(out: Path, seed: int, overwrite: bool = False) -> TrainingResult:
    """Train on the tiles. They are kept beside `out`, so that the other commands can be tried on them."""
    RunFolder(out).check_ours(overwrite)
    tiles = Path(os.path.abspath(out)).parent / "tutee-demo-tiles"
    if not tiles.exists():
        with OutputFolder(tiles, "demo").claimed() as output, output.writing() as draft:
            write_tiles(draft)

    with terminal.showing():
        terminal.say(
            "Learning, without labels, to tell apart tiles of ten photographs. The labels only score the result."
        )
    request = TrainingRequest.of(
        os.path.relpath(tiles),
        method=methods.QUICKEST.name,
        steps=STEPS,
        seed=seed,
        settings=_TEXTURES,
        overwrite=overwrite,
    )
    return pretrain(replace(request, out=out))
