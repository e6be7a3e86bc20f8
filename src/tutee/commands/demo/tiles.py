"""A small labelled data set, cut from the bundled photographs: each tile's class is the photograph it came from."""

from importlib import resources
from pathlib import Path

from PIL import Image

from tutee.system import keyed

SIDE = 32
_TILES = {"train": 400, "val": 100}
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
        for split, (start, stop) in {"train": (0, border), "val": (border, photo.width)}.items():
            (folder / split / name).mkdir(parents=True)
            places = keyed.uniform(keyed.key("demo", name, split), 2 * _TILES[split]).reshape(-1, 2)
            for number, (across, down) in enumerate(places):
                left, top = start + int(across * (stop - start - SIDE + 1)), int(down * (photo.height - SIDE + 1))
                photo.crop((left, top, left + SIDE, top + SIDE)).save(folder / split / name / f"{number:03d}.png")
