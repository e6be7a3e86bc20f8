"""The images that the cases read."""

import os
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

_LARGE_PHOTOS, _MADE, _DISTINCT = 10, 16384, 256
_PHOTOS = Path(__file__).parents[2] / "src/tutee/commands/demo/photos"


def find(data, scratch, wanted):
    """Folders by name. `data` may hold photos/, and cifar10/ or an archive of it."""
    found = {}
    if "made" in wanted:
        found["made"] = _made(scratch / "made")
    if data and "photos" in wanted and (data / "photos").is_dir():
        found |= {"photos": data / "photos", "large": _enlarged(data / "photos", scratch / "large")}
    if data and "cifar10" in wanted:
        if (data / "cifar10").is_dir():
            found["cifar10"] = data / "cifar10"
        elif packed := sorted(data.glob("cifar10*.tar*")):
            with tarfile.open(packed[0]) as archive:
                archive.extractall(scratch, filter="data")
            found["cifar10"] = scratch / "cifar10"
    return {name: str(folder.resolve()) for name, folder in found.items()}


def _made(folder):
    """Parts of the demo's photographs at ImageNet's usual size, with grain that makes the files about as large."""
    (folder / "all").mkdir(parents=True)
    random = np.random.default_rng(0)
    photos = [Image.open(path).convert("RGB") for path in sorted(_PHOTOS.glob("*.[jp][pn]g"))]
    for number in range(_MADE):
        if number >= _DISTINCT:
            os.link(folder / f"all/{number % _DISTINCT}.jpg", folder / f"all/{number}.jpg")
            continue
        photo = photos[number % len(photos)]
        left, top = random.integers(0, np.array(photo.size) // 4).tolist()
        pixels = np.array(photo.resize((500, 375), box=(left, top, *photo.size))) + random.integers(
            -9, 10, (375, 500, 1)
        )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"all/{number}.jpg", quality=95)
    return folder


def _enlarged(photos, folder):
    """4000 x 3000 pixels, with grain that makes the files as large as a camera's."""
    folder.mkdir()
    grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    for number, path in enumerate(sorted(photos.glob("*.[jJ][pP]*[gG]"))[:_LARGE_PHOTOS]):
        pixels = np.array(Image.open(path).convert("RGB").resize((4000, 3000))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=92)
    return folder
