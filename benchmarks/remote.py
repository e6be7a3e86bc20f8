"""Remote shards beside local ones, and the start of a run on very many indexed images.

python -m benchmarks.remote throughput SCRATCH PHOTOS     # from a loopback server that adds 50 ms to each request
python -m benchmarks.remote start SCRATCH [--images 10000000]
"""

import argparse
import io
import itertools
import multiprocessing
import os
import shutil
import statistics
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tests.server import serving
from tutee.config.settings import Reading, Views
from tutee.data.augment.draws import ViewGroup
from tutee.data.augment.views import ViewMaker
from tutee.data.catalogue.split import open_split
from tutee.data.images.pixels import PixelFormat
from tutee.data.loader import Loader
from tutee.data.order import ShardOrder
from tutee.data.sources.archives import Tar
from tutee.data.sources.manifest import manifest_bytes
from tutee.methods import recipe
from tutee.system.allocator import keeping_freed_memory
from tutee.training.memory import peak_resident_mb

_BATCH, _PER_SHARD = 16, 10_000


def write_shard(file, contents):
    with tarfile.open(file, "w") as tar:
        for number, content in enumerate(contents):
            (member := tarfile.TarInfo(f"{number:08d}.jpg")).size = len(content)
            tar.addfile(member, io.BytesIO(content))


def batches(source, views, groups, batch):
    maker = ViewMaker(source, groups, views, PixelFormat(), 0, "device")
    loader = Loader(maker, ShardOrder(source, batch, 0, 256, 64), np.arange(batch))
    return loader.batches(range(len(source) // batch), 0, torch.device("cpu"))


def serve(folder, addresses, done):
    with serving(folder, delay=0.05) as server:
        addresses.put(server.url)
        done.wait()
        addresses.put(server.sent.total())


def throughput(scratch, given):
    """One epoch of DINO's ten views in one process. The index is kept, and each epoch starts with no block cached."""
    photos = itertools.cycle([file.read_bytes() for file in sorted(given.photos.glob("*.[jJ][pP]*[gG]"))])
    for shard in range(8):
        write_shard(scratch / f"{shard}.tar", itertools.islice(photos, 400))
    groups = [ViewGroup("global", ("first", "second")), ViewGroup("local", ("local",) * 8)]
    views, context = Views(**recipe("dino-vit-small")["views"]), multiprocessing.get_context("fork")
    (server := context.Process(target=serve, args=(scratch, said := context.Queue(), done := context.Event()))).start()
    sources = {
        side: open_split(Reading.of({"train": [f"{place}/{{0..7}}.tar"]})).train
        for side, place in (("local", scratch), ("remote", said.get()))
    }
    speeds = {side: [] for side in sources}
    for side in ("local", "remote", "remote", "local") * 2:
        shutil.rmtree(scratch / "cache/blocks-1", ignore_errors=True)
        began = time.perf_counter()
        with keeping_freed_memory(torch.device("cpu")):  # As in a run.
            images = _BATCH * sum(1 for _ in batches(sources[side], views, groups, _BATCH))
        speeds[side].append(round(images / (time.perf_counter() - began), 1))
    done.set()
    fetched = said.get() / sum(file.stat().st_size for file in scratch.glob("*.tar"))
    server.join()
    ratios = sorted(far / near for far, near in zip(speeds["remote"], speeds["local"], strict=True))
    print(
        f"images a second: {speeds}; remote keeps {statistics.median(ratios):.0%} ({ratios[0]:.0%} to {ratios[-1]:.0%})"
    )
    print(f"Indexing and four epochs fetched each byte {fetched:.2f} times.")


def started(pattern):
    before, began = peak_resident_mb(), time.perf_counter()

    def say(what):
        print(
            f"{what}: {time.perf_counter() - began:.1f} s, {peak_resident_mb() - before:.0f} MB at the peak", flush=True
        )

    source = open_split(Reading.of({"train": [pattern]})).train
    say(f"{len(source):,} images opened")
    next(batches(source, Views(size=16), [ViewGroup("image", ("first",))], 1024))
    say("first batch")
    manifest_bytes(source)
    say("the run's image list")


def start(scratch, given):
    """The shards are links to one file, so one scan stands for all of their indexes."""
    Image.new("RGB", (16, 16)).save(picture := io.BytesIO(), "JPEG")
    write_shard(scratch / "original", [picture.getvalue()] * _PER_SHARD)
    shards = [scratch / f"shard-{number:06d}.tar" for number in range(given.images // _PER_SHARD)]
    for shard in shards:
        os.link(scratch / "original", shard)
    began, contents = time.perf_counter(), Tar(str(shards[0])).scan()
    print(f"Indexing takes {(time.perf_counter() - began) / _PER_SHARD * 1e5:.1f} s for 100,000 images, once.")
    for shard in shards:
        Tar(str(shard)).keep(contents)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(started, f"{scratch}/shard-*.tar").result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["throughput", "start"])
    parser.add_argument("scratch")
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--images", type=int, default=10_000_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        os.environ["TUTEE_CACHE"] = f"{scratch}/cache"
        globals()[given.measure](Path(scratch), given)


if __name__ == "__main__":
    main()
