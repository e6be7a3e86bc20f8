"""The images that the cases read."""

import tarfile

import numpy as np
from PIL import Image

_LARGE_PHOTOS = 10


def find(data, scratch, wanted):
    """Folders by name. `data` may hold photos/, and cifar10/ or an archive of it."""
    found = {}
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


def _enlarged(photos, folder):
    """4000 x 3000 pixels, with grain that makes the files as large as a camera's."""
    folder.mkdir()
    grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    for number, path in enumerate(sorted(photos.glob("*.[jJ][pP]*[gG]"))[:_LARGE_PHOTOS]):
        pixels = np.array(Image.open(path).convert("RGB").resize((4000, 3000))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=92)
    return folder
