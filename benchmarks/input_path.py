"""Host CPU time for DINO's ten views, decoding included: tutee against lightly's DINOTransform.

python benchmarks/input_path.py FOLDER
"""

import argparse
import os
import statistics
import time

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import numpy as np
import torch
from lightly.transforms import DINOTransform
from PIL import Image

from tutee.config.recipes import recipe
from tutee.config.settings import Views
from tutee.data.draws import ViewGroup
from tutee.data.locate import open_source
from tutee.data.pixels import PixelFormat
from tutee.data.views import ViewMaker
from tutee.engine.memory import keep_freed_memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()  # As in a run; both sides gain from it.
    source = open_source([args.folder])
    groups = [ViewGroup("global", ("first", "second")), ViewGroup("local", ("local",) * 8)]
    views = Views(**recipe("dino-vit-small")["views"])
    transform = DINOTransform(n_local_views=8)

    def lightly(_):
        for number in range(len(source)):
            transform(Image.open(source.path(number)).convert("RGB"))

    def tutee(path, finish=False):
        maker = ViewMaker(source, groups, views, PixelFormat(), 0, path)

        def run(epoch):
            for numbers in np.array_split(np.arange(len(source)), max(1, len(source) // 8)):
                batch = maker.make(numbers, epoch)
                if finish:
                    for images in batch.views(slice(None), torch.float32).values():
                        images.sub_(0.45).div_(0.225)

        return run

    cases = {
        "lightly": lightly,
        "tutee, uint8 views": tutee("host"),
        "tutee, normalised floats": tutee("host", finish=True),
        "tutee, colour left to the device": tutee("device"),
    }
    times = {name: [] for name in cases}
    for epoch in range(args.rounds + 1):
        for name, run in cases.items():
            start = time.process_time()
            run(epoch)
            if epoch:  # The first round fills the caches.
                times[name].append(1000 * (time.process_time() - start) / len(source))
    for name, measured in times.items():
        ratios = [theirs / ours for theirs, ours in zip(times["lightly"], measured, strict=True)]
        print(
            f"{name:34}{statistics.median(measured):7.2f} ms an image"
            f"{statistics.median(ratios):7.1f}x less ({min(ratios):.1f} to {max(ratios):.1f})"
        )


if __name__ == "__main__":
    main()
