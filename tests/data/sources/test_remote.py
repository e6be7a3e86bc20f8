"""Shards behind an address: the bits of the same shards on disk, whatever the network does."""

import io
import shutil
import subprocess
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import tutee
from tests.server import serving
from tests.support import CPU, assert_same, command, final_state, flags, open_source, pretrain, tiny
from tutee.config.settings import Views
from tutee.data.augment.draws import ViewGroup
from tutee.data.augment.views import ViewMaker
from tutee.data.images.pixels import PixelFormat
from tutee.data.loader import Loader
from tutee.data.order import ShardOrder
from tutee.data.sources import archives, storage
from tutee.data.sources.blocks import Block
from tutee.data.sources.parquet import Parquet

SHARDS = {"data.shuffle": "shards", "data.window": 4, "monitor.health_images": 0}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Four tars of 16 images with labels, and the same as Parquet."""
    folder, random = tmp_path_factory.mktemp("shards"), np.random.default_rng(0)
    for shard in range(4):
        files = {}
        for number in range(16):
            Image.fromarray(random.integers(0, 256, (48, 48, 3), np.uint8)).save(buffer := io.BytesIO(), "PNG")
            files |= {f"{shard}{number:02}.png": buffer.getvalue(), f"{shard}{number:02}.cls": b"%d" % (number % 2)}
        with tarfile.open(folder / f"s-{shard}.tar", "w") as tar:
            for name, content in files.items():
                (member := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(member, io.BytesIO(content))
        table = pyarrow.table({"image": list(files.values())[::2], "label": [0, 1] * 8})
        pyarrow.parquet.write_table(table, folder / f"s-{shard}.parquet", row_group_size=4)
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUTEE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "_PAUSES", (0,) * 10)
    return tmp_path / "cache"


def test_the_order_of_shards_visits_each_image_once_and_reads_lanes_in_sequence():
    random = np.random.default_rng(0)
    for batch, lanes, window, count in random.integers(1, 12, (60, 4)).tolist():
        sizes = random.integers(batch, 40, count)
        source = type("Shards", (SimpleNamespace,), {"__len__": lambda self: self.images})(images=int(sizes.sum()))
        source.shard_starts = lambda sizes=sizes: np.cumsum(sizes) - sizes
        order, everyone = ShardOrder(source, batch, 0, lanes, window), np.arange(batch)
        steps = order.steps_per_epoch
        epoch = np.stack([order.numbers(steps + step, everyone) for step in range(steps)])
        assert len(set(epoch.ravel()) & set(range(len(source)))) == steps * batch
        assert np.array_equal(order.numbers(steps, everyone[::-2]), epoch[0, ::-2])
        if lanes >= batch:  # A position's images are whole stretches of a few shards.
            assert (np.diff(np.sort(epoch[:, 0])) > 1).sum() <= 1 + steps // sizes.min() + 1


@pytest.mark.parametrize(("kind", "ranges"), [("tar", True), ("tar", False), ("parquet", True)])
def test_a_flaky_server_gives_the_bits_of_the_disk_and_keeps_its_secret(shards, tmp_path, capsys, kind, ranges):
    settings, names = tiny("byol", SHARDS, {"train.steps": 16}), f"s-{{0..3}}.{kind}"
    pretrain(f"{shards}/{names}", tmp_path / "disk", settings)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    with serving(shards, fail_every=7, token="sig=hunter%2F2", ranges=ranges) as server:
        address = f"{server.url.replace('//', '//me:hunter3@')}/{names}?sig=hunter%2F2"
        summary = pretrain(address, tmp_path / "far", settings | {"runtime.workers": 2}, quiet=False)
    assert_same(final_state(tmp_path / "far"), final_state(tmp_path / "disk"))
    assert server.faults
    assert not summary["skipped_files"]
    assert kind == "parquet" or server.sent == {file.name: file.stat().st_size for file in shards.glob("*.tar")}
    written = b"".join(file.read_bytes() for name in ("far", "cache") for file in (tmp_path / name).rglob("*.*"))
    assert b"hunter" not in written + "".join(capsys.readouterr()).encode()


def test_a_rank_fetches_its_own_lanes_and_the_index_is_kept(shards, cache, monkeypatch):
    monkeypatch.setattr(storage, "BLOCK_BYTES", 2**14)
    monkeypatch.setattr("tutee.data.loader._FETCH_STEPS_AHEAD", 0)
    with serving(shards) as server:
        open_source([f"{server.url}/s-{{0..3}}.tar"])
        shutil.rmtree(cache / "blocks-1")
        total = server.sent.total()
        source = open_source([f"{server.url}/s-{{0..3}}.tar"])
        assert server.sent.total() == total
        assert source.classes == ["0", "1"]
        maker = ViewMaker(source, [ViewGroup("image", ("first",))], Views(size=8), PixelFormat(), 0, "host")
        list(Loader(maker, ShardOrder(source, 8, 0, 8, 4), np.arange(2)).batches(range(8), 0, CPU))
        assert 0.2 < server.sent.total() / total - 1 < 0.35


def test_a_local_tar_is_scanned_once_until_it_changes(shards, tmp_path, monkeypatch):
    scans, scan = [], archives.ArchiveFile.scan
    monkeypatch.setattr(archives, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(archives.ArchiveFile, "scan", lambda self: scans.append(self) or scan(self))
    first, again = (open_source([str(shards / "s-0.tar")]) for _ in range(2))
    assert (len(scans), again.read_content(5), again.index.label(5)) == (1, first.read_content(5), "1")
    for shard in range(2):
        (tmp_path / "x.tar").unlink(missing_ok=True)
        shutil.copy2(shards / f"s-{shard}.tar", tmp_path / "x.tar")
        assert open_source([str(tmp_path / "x.tar")]).path(0).endswith(f"{shard}00.png")


def test_a_row_group_is_unpacked_once(shards, monkeypatch):
    groups, unpack = [], Parquet._unpack
    monkeypatch.setattr(Parquet, "_unpack", lambda self, group: groups.append(group) or unpack(self, group))
    table, tar = (open_source([str(shards / f"s-0.{kind}")]) for kind in ("parquet", "tar"))
    assert all(table.read_content(number) == tar.read_content(number) for number in (5, 15, 0, 6, 1, 14))
    assert groups == [1, 3, 0]


@pytest.mark.parametrize("place", [0, 40_000, -1])
def test_a_damaged_block_is_fetched_again(cache, place):
    content, fetches, block = np.random.default_rng(0).bytes(100_000), [], Block("one")
    for _ in range(3):
        assert block.read(0, len(content), lambda: fetches.append(1) or content) == content
        if len(fetches) == 1:
            stored = bytearray(Path(block.entry.file).read_bytes())
            stored[place] ^= 1
            Path(block.entry.file).write_bytes(stored)
    assert len(fetches) == 2


def test_the_cache_stays_within_its_limit_and_keeps_what_is_used(cache, monkeypatch):
    monkeypatch.setenv("TUTEE_CACHE_GB", str(1000 / 2**30))
    for number in range(40):
        time.sleep(0.005)  # For the files' times to differ.
        assert Block(str(number)).read(1, 2, lambda number=number: bytes([number]) * 100) == bytes([number]) * 2
        assert Block("0").stored(0, 1) == b"\0"
        assert sum(file.stat().st_size for file in cache.rglob("*.block")) <= 1000


@pytest.mark.parametrize("workers", [0, 1])
def test_an_outage_stops_the_run_and_damages_no_image(shards, tmp_path, cache, workers):
    def cut(row):
        server.fail_every = 1
        shutil.rmtree(cache / "blocks-1", ignore_errors=True)

    settings = tiny("byol", SHARDS, {"runtime.workers": workers})
    with serving(shards) as server:
        with pytest.raises(tutee.TrainingError, match=r"^cannot reach http"):
            pretrain(f"{server.url}/s-{{0..3}}.tar", tmp_path / "run", settings, callback=cut)
        server.fail_every = 0
        assert not pretrain(f"{server.url}/s-{{0..3}}.tar", tmp_path / "run", settings)["skipped_files"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("s-0.tar?wrong=hunter", "denied"), ("s-9.tar?t=hunter", "does not exist"), ("a.zip?t=hunter", ".parquet shards")],
)
def test_a_refusal_is_named_without_the_secret(shards, name, message):
    with serving(shards, token="t=hunter") as server, pytest.raises(tutee.InputError, match=message) as refusal:
        tutee.check(f"{server.url}/{name}")
    assert "hunter" not in str(refusal.value)


@pytest.mark.heavy
def test_a_bucket(shards, run, monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        for name, value in {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "EC2_METADATA_DISABLED": "true"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        (client := boto3.client("s3", region_name="us-east-1")).create_bucket(Bucket="data")
        for file in shards.glob("*.tar"):
            client.upload_file(str(file), "data", f"set/{file.name}")
        near = tutee.embed(run, f"{shards}/s-*.tar", workers=0)["embeddings"]
        for address in ("s3://data/set/s-{0..3}.tar", "s3://data/set/*.tar", "s3://data/set"):
            assert np.array_equal(tutee.embed(run, address, workers=0)["embeddings"], near)
        with pytest.raises(tutee.InputError, match="does not exist"):
            tutee.check("s3://data/set/s-7.tar")
    finally:
        server.stop()


@pytest.mark.soak
def test_a_kill_and_another_number_of_ranks_leave_the_bits_of_the_disk(shards, tmp_path):
    settings = tiny("dino", SHARDS, {"train.steps": 40, "checkpoint.every": 4, "runtime.precision": "fp64"})
    with serving(shards, fail_every=7, token="t=1") as server:
        address = f"{server.url}/s-{{0..3}}.tar?t=1"
        with subprocess.Popen(command("pretrain", address, "--out", tmp_path / "far", *flags(settings))) as process:
            while process.poll() is None and not list((tmp_path / "far").glob("checkpoints/step-*")):
                time.sleep(0.01)
            process.kill()
        assert not (tmp_path / "far/backbone").exists()
        shutil.copytree(tmp_path / "far", tmp_path / "disk")
        pretrain(address, tmp_path / "far", settings, devices=2)
    assert server.sent == {file.name: file.stat().st_size for file in shards.glob("*.tar")}
    pretrain(f"{shards}/s-{{0..3}}.tar", tmp_path / "disk", settings, devices=2)
    assert_same(final_state(tmp_path / "far"), final_state(tmp_path / "disk"))
    pretrain(f"{shards}/s-{{0..3}}.tar", tmp_path / "whole", settings)
    assert_same(final_state(tmp_path / "far"), final_state(tmp_path / "whole"), 1e-8)
