import os
import shutil

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import tutee
from tests.support import assert_same, final_state, open_source, pretrain, tiny
from tutee.data.images.pixels import PixelFormat
from tutee.data.shrunk import Shrunk


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUTEE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tutee.system.cache._LEFT_FREE", 0)
    return tmp_path / "cache"


@pytest.mark.parametrize("packed", [False, True])
def test_copies_are_pillows_and_are_decoded_once(images, tmp_path, monkeypatch, packed):
    source = open_source([shutil.make_archive(tmp_path / "data", "zip", images) if packed else str(images)])
    shrunk = Shrunk(source, PixelFormat(), 12)
    first = [shrunk.read(number).pixels for number in range(3)]
    monkeypatch.setattr(source, "content", None)
    for number, pixels in enumerate(first):
        expected = Image.open(images / source.index.name(number)).resize((14, 12), Image.Resampling.BICUBIC)
        np.testing.assert_allclose(pixels.astype(int), np.array(expected), atol=1)
        np.testing.assert_array_equal(shrunk.read(number).pixels, pixels)


def test_a_changed_image_or_a_damaged_copy_is_decoded_again(tmp_path, cache):
    (data := tmp_path / "data").mkdir()
    for colour in (10, 200):
        Image.new("L", (40, 30), colour).save(data / "a.bmp")
        shrunk = Shrunk(open_source([str(data)]), PixelFormat(), 15)
        assert shrunk.read(0).pixels.mean() == colour
    for file in cache.rglob("*.npy"):
        file.write_bytes(file.read_bytes()[:200])
    assert shrunk.read(0).pixels.mean() == 200
    for file in cache.rglob("*.npy"):
        file.write_bytes(file.read_bytes().replace(bytes([200] * 9), bytes(9)))
    assert shrunk.read(0).pixels.mean() == 200


def test_the_setting_changes_a_run_and_the_cache_does_not(images, tmp_path, cache, monkeypatch):
    settings = tiny("byol", {"data.shrink": 16, "train.steps": 2})
    for name in ("cold", "warm"):
        pretrain(images, tmp_path / name, settings)
    assert list(cache.rglob("*.npy"))
    monkeypatch.setenv("TUTEE_CACHE", str(tmp_path / "cold/run.json/impossible"))
    pretrain(images, tmp_path / "none", settings)
    for name in ("warm", "none"):
        assert_same(final_state(tmp_path / name), final_state(tmp_path / "cold"))
    assert tutee.align(images, settings=settings, steps=1)["aligned"]
    with pytest.raises(tutee.InputError, match="another recipe"):
        pretrain(images, tmp_path / "cold", settings | {"data.shrink": 20})


@pytest.mark.parametrize("kind", ["zip", "parquet"])
def test_no_old_picture_is_stored_under_a_new_files_name(tmp_path, kind):
    """An open zip goes on reading the file that was replaced, and a Parquet cell may only name its image."""
    (data := tmp_path / "data").mkdir()
    file = tmp_path / f"set.{kind}"
    pyarrow.parquet.write_table(
        pyarrow.table({"image": [{"bytes": b"", "path": "data/a.png"}]}), tmp_path / "set.parquet"
    )
    readers = []
    for colour in (10, 200):
        Image.new("L", (40, 30), colour).save(data / "a.png")
        os.replace(shutil.make_archive(tmp_path / "draft", "zip", data), tmp_path / "set.zip")
        readers.append(Shrunk(open_source([str(file)]), PixelFormat(), 15))
        assert [reader.read(0).pixels.mean() for reader in readers][-1] == colour
