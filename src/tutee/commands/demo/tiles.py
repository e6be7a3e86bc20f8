"""A small labelled data set, cut from the bundled photographs: each tile's class is the photograph it came from."""

from importlib import resources
from pathlib import Path

from PIL import Image

from tutee.system import keyed

SIDE = 32
_TRAINING_TILES = 400
_HELD_OUT_TILES = 100
_TRAINING_SHARE = 0.7


def write_tiles(folder: Path) -> None:
    """Fill train/ from the left 70% of each photograph and val/ from the rest, so that they share no pixel."""
    for entry in resources.files("tutee.commands.demo").joinpath("photos").iterdir():
        if not entry.name.endswith(".png"):
            continue
        name = entry.name.removesuffix(".png")
        with entry.open("rb") as file:
            photo = Image.open(file).convert("L")
        border = int(photo.width * _TRAINING_SHARE)
        _cut_tiles(photo, range(border), _TRAINING_TILES, folder / "train" / name)
        _cut_tiles(photo, range(border, photo.width), _HELD_OUT_TILES, folder / "val" / name)


def _cut_tiles(photo: Image.Image, columns: range, count: int, folder: Path) -> None:
    """Write tiles from random places within the `columns` to `folder`, which is named SPLIT/PHOTOGRAPH."""
    folder.mkdir(parents=True)
    places = keyed.uniform(keyed.key("demo", folder.name, folder.parent.name), 2 * count).reshape(-1, 2)
    for number, (across, down) in enumerate(places):
        left = columns.start + int(across * (len(columns) - SIDE + 1))
        top = int(down * (photo.height - SIDE + 1))
        photo.crop((left, top, left + SIDE, top + SIDE)).save(folder / f"{number:03d}.png")
