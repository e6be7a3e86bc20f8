"""Input past a limit is refused at once, and below it the cost follows the job."""

import multiprocessing
import os
import resource
import shutil
import struct
import zipfile

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from timm.data import create_transform

import tutee
from tests.support import open_source, pretrain, tiny
from tutee.data.images.picture import Picture
from tutee.data.preprocess import Preprocessing
from tutee.evaluation.knn import knn_rankings, leave_one_out


def capped(work, megabytes=500):
    """Run in a process that may take only so much more memory, and a minute."""

    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + megabytes * 2**20,) * 2)
        work()

    (process := multiprocessing.get_context("fork").Process(target=limited)).start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def refused(work, words, megabytes=100):
    def expecting():
        with pytest.raises(tutee.InputError, match=words):
            work()

    capped(expecting, megabytes)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(20000, 3, 3), (3, 20000, 3)])
def test_a_thin_image_is_cheap_to_preprocess(shape, dtype):
    def crop():
        pixels = np.full(shape, np.iinfo(dtype).max, dtype)
        found = Preprocessing((224, 224), (0,) * 3, (1,) * 3).crop(Picture.of(pixels))
        assert found.shape == (224, 224, 3) and (found == 255).all()

    capped(crop, 100)


def test_a_strips_crop_is_timms():
    pixels = np.random.default_rng(0).integers(0, 256, (7, 900, 3), np.uint8)
    theirs = create_transform(32, interpolation="bicubic", crop_pct=0.875, mean=(0,) * 3, std=(1,) * 3)
    ours = Preprocessing((32, 32), (0,) * 3, (1,) * 3).crop(Picture.of(pixels))
    np.testing.assert_allclose(ours, 255 * theirs(Image.fromarray(pixels)).permute(1, 2, 0), atol=1.01)


@pytest.mark.parametrize(("bands", "words"), [(12000, r"12,000 bands .* \(data.max_bands\)"), (4000, "truncated")])
def test_a_tiff_that_claims_more_than_it_holds(tmp_path, bands, words):
    tags = {256: 400, 257: 400, 258: 8, 259: 1, 262: 1, 273: 122, 277: bands, 278: 400, 279: 8}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(b"II*\0\x08\0\0\0\x09\0" + entries + bytes(24))
    refused(lambda: tutee.read_image(tmp_path / "a.tif"), words)


def test_the_aspect_ratio_has_a_limit_and_a_setting(run, tmp_path):
    Image.new("RGB", (30000, 2)).save(tmp_path / "a.png")
    refused(lambda: tutee.read_image(tmp_path / "a.png"), "data.max_aspect")
    assert tutee.embed(run, tmp_path, settings={"data.max_aspect": 15000})["images"] == 1


@pytest.mark.parametrize(
    ("start", "size", "words"), [(b"\xff\xd8\xff", 20 * 2**30, "data.max_bytes"), (b"video", 2**31, "not a JPEG")]
)
def test_a_huge_file_is_not_read(tmp_path, start, size, words):
    (tmp_path / "a.jpg").write_bytes(start)
    os.truncate(tmp_path / "a.jpg", size)
    refused(lambda: tutee.read_image(tmp_path / "a.jpg"), words)
    refused(lambda: open_source([str(tmp_path)]).read(0), words)


def test_a_zip_member_that_expands_hugely_is_not_unpacked(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a.jpg", "w") as member,
    ):
        member.write(b"\xff\xd8\xff" + bytes(2**28))
    refused(lambda: open_source([str(tmp_path / "a.zip")]).read(0), "data.max_expansion")


def test_pipes_are_reported_and_never_opened(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    for name in ("a/x.png", "a/no_extension", "metadata.jsonl"):
        os.mkfifo(data / name)

    def both():
        assert list(tutee.check(data, workers=0, quiet=True)["unreadable"]) == [str(data / "a/x.png")]
        assert pretrain(data, tmp_path / "run", tiny("byol"))["skipped_files"] == [str(data / "a/x.png")]

    capped(both, 2000)


def test_knn_at_ten_thousand_classes():
    def classify():
        bank, labels = torch.randn(20000, 16, generator=torch.Generator().manual_seed(0)), torch.arange(20000) // 2
        bank[1::2] = bank[::2]
        assert knn_rankings(bank[::2], labels[::2], bank[1::2], int(labels.max()) + 1)[200].hits(labels[1::2]).all()
        assert leave_one_out(bank, labels, torch.arange(20000))[0] == 1

    capped(classify, 400)


def test_too_many_classes_are_refused(split, run, tmp_path):
    few = {"data.max_classes": 2}
    for verb in (
        lambda: pretrain(split, tmp_path / "a", tiny("byol", few)),
        lambda: tutee.fit(run, split / "train", tmp_path / "b", settings=few),
    ):
        with pytest.raises(tutee.InputError, match=r"3 classes is over the limit of 2 \(data.max_classes\)"):
            verb()


@pytest.mark.parametrize("value", [10**6, 10**30])
@pytest.mark.parametrize(
    "name",
    ["views.size", "views.local_size", "views.local_crops", "train.batch_size", "runtime.workers", "runtime.devices"],
)
def test_huge_values_are_refused(images, tmp_path, name, value):
    with pytest.raises(tutee.InputError, match=f"{name}|batch size"):
        pretrain(images, tmp_path / "run", tiny("dino", {name: value}))
    assert not (tmp_path / "run").exists()


def test_a_pattern_of_too_many_shards_is_refused():
    refused(lambda: open_source(["s-{0..99999}-{0..99999}.tar"]), "over 1,000,000 shards")


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("dino", "views.blur_sigma", [0.1, 1e9]),
        ("dino", "backbone.args.depth", 10**6),
        ("dino", "backbone.args.depth", object()),
        ("mae", "method.decoder_depth", 10**6),
        ("dino", "data.group", "a{99999999999}"),
    ],
)
def test_other_settings_without_an_end_are_refused(images, tmp_path, method, name, value):
    refused(lambda: pretrain(images, tmp_path, tiny(method, {name: value})), ".".join(name.split(".")[:2]), 500)


def test_too_many_tiles_are_refused(run, tmp_path):
    Image.new("L", (8000, 8000)).save(tmp_path / "a.png")
    refused(lambda: tutee.embed(run, tmp_path, settings={"data.tile": 1}), "over 50,000,000 tiles", 1000)


def test_a_huge_list_is_not_read(tmp_path):
    (tmp_path / "a.csv").touch()
    os.truncate(tmp_path / "a.csv", 20 * 2**30)
    refused(lambda: open_source([str(tmp_path / "a.csv")]), "over the limit")
