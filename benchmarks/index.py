"""Time and memory to index a large folder, and a worker's memory over epochs.

python benchmarks/index.py SCRATCH_FOLDER [--files 100000 1000000]
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from PIL import Image


def fill(root, count):
    """1,000 class folders. The files are hard links, so they cost directory entries and no space."""
    for folder in range(1000):
        (root / f"n{folder:08d}").mkdir(parents=True)
        Image.new("RGB", (40, 40)).save(first := root / f"n{folder:08d}/n{folder:08d}_0.JPEG", "JPEG")
        for number in range(1, count // 1000):
            os.link(first, root / f"n{folder:08d}/n{folder:08d}_{number}.JPEG")


def index(root):
    from tutee.config.settings import Reading
    from tutee.data.catalogue.split import open_split

    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    count = len(open_split(Reading.of({"train": [root]})).train)
    return (
        count,
        time.perf_counter() - start,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before / 2**20,
    )


def worker_memory(root, epochs=3):
    import numpy as np
    import torch

    from tutee.config.settings import Reading, Views
    from tutee.data.augment.draws import ViewGroup
    from tutee.data.augment.views import ViewMaker
    from tutee.data.catalogue.split import open_split
    from tutee.data.images.pixels import PixelFormat
    from tutee.data.loader import Loader
    from tutee.data.order import GlobalOrder

    source, views = open_split(Reading.of({"train": [root]})).train, Views(size=16, jitter=0, blur=0)
    maker = ViewMaker(source, [ViewGroup("image", ("first",))], views, PixelFormat(), 0, "device")
    loader = Loader(maker, GlobalOrder(source, 1000, 0), np.arange(1000))
    steps = len(source) // 1000
    for step, _ in enumerate(loader.batches(range(epochs * steps), 2, torch.device("cpu")), 1):
        if step % steps == 0:
            private = max(
                child.memory_full_info().uss for child in psutil.Process().children() if child.memory_info().rss > 2**27
            )
            print(f"  a worker's private memory after epoch {step // steps}: {private / 2**20:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--files", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    for count in args.files:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            os.environ["TUTEE_CACHE"], root = f"{scratch}/cache", f"{scratch}/images"
            fill(Path(root), count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                found, seconds, megabytes = fresh.submit(index, root).result()
            print(f"{found:>9,} files {seconds:6.2f} s {megabytes:5.0f} MB")
            if count == min(args.files):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    fresh.submit(worker_memory, root).result()


if __name__ == "__main__":
    main()
