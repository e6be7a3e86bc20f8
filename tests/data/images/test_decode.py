import io
import shutil
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import tutee
from tests.support import FIXTURES, open_source, pretrain, tiny
from tutee.data.images.decode import decode
from tutee.data.images.picture import full_scale

AWKWARD = FIXTURES / "awkward"


@pytest.mark.parametrize("path", sorted((AWKWARD / "readable").iterdir()), ids=lambda path: path.name)
def test_awkward_files_read_as_expected(path):
    found, expected = tutee.read_image(path), np.array(Image.open(AWKWARD / "expected" / f"{path.name}.png"))
    # The expected pictures are all RGB, while a grey file keeps its one channel.
    assert found.shape in (expected.shape, (*expected.shape[:2], 1))
    assert np.abs(found / full_scale(found.dtype) * 255 - expected).mean() <= 4


def test_the_awkward_folder_trains_reporting_the_unreadable_and_ignoring_clutter(tmp_path):
    data = shutil.copytree(AWKWARD, tmp_path / "data", ignore=shutil.ignore_patterns("expected"))
    broken = sorted(map(str, (data / "unreadable").iterdir()))
    report = tutee.check(data, workers=0)
    assert (report["images"], sorted(report["unreadable"])) == (35 + 4, broken)
    assert pretrain(data, tmp_path / "run", tiny("byol"))["skipped_files"] == broken


def random_array(random, dtype, shape):
    if np.dtype(dtype).kind == "f":
        return random.normal(size=shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


@pytest.mark.parametrize("seed", range(60))
def test_tiffs_of_any_type_band_count_and_layout_come_back(seed):
    random = np.random.default_rng(seed)
    dtype = random.choice(["uint8", "uint16", "int16", "uint32", "float16", "float32", "float64"])
    bands, layout = random.choice([1, 2, 3, 4, 5, 13]), random.choice(["contig", "separate", "pages"])
    pixels, buffer = random_array(random, dtype, (*random.integers(17, 50, 2), bands)), io.BytesIO()
    tifffile.imwrite(
        buffer,
        (pixels if layout == "contig" else pixels.transpose(2, 0, 1)).squeeze(),
        photometric="rgb" if bands in (3, 4) and layout != "pages" and seed % 2 else "minisblack",
        planarconfig=None if layout == "pages" or bands == 1 else layout,
        compression=random.choice([None, "lzw", "zlib"]),
        byteorder=random.choice(["<", ">"]),
        tile=(16, 16) if seed % 3 == 0 else None,
    )
    found = decode(buffer.getvalue()).pixels
    assert found.dtype == pixels.dtype
    np.testing.assert_array_equal(found, pixels)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("bands", [1, 3])
def test_pngs_keep_their_depth(dtype, bands):
    pixels = random_array(np.random.default_rng(0), dtype, (9, 14, bands))
    np.testing.assert_array_equal(decode(cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()).pixels, pixels)


def test_transparency_is_laid_on_white():
    buffer = io.BytesIO()
    Image.fromarray(np.array([[[200, 0, 0, 255], [200, 0, 0, 0], [0, 0, 0, 128]]], np.uint8)).save(buffer, "PNG")
    assert decode(buffer.getvalue()).pixels.tolist() == [[[200, 0, 0], [255, 255, 255], [127, 127, 127]]]


@pytest.mark.parametrize("mode", ["P", "CMYK", "1"])
def test_tiff_colour_models_match_pillow(mode):
    image, buffer = Image.open(AWKWARD / "readable/rgb.png").convert(mode), io.BytesIO()
    image.save(buffer, "TIFF")
    assert np.abs(decode(buffer.getvalue()).pixels.astype(int) - np.array(image.convert("RGB"))).max() <= 1


@pytest.mark.parametrize(
    "name",
    [
        "baseline.jpg",
        "progressive.jpg",
        "rgb.png",
        "rgb16.png",
        "lzw.tiff",
        "grey16.tif",
        "lossy.webp",
        "lossy.avif",
        "bitmap.bmp",
        "still.gif",
    ],
)
def test_a_truncated_file_is_unreadable(name):
    content = (AWKWARD / "readable" / name).read_bytes()
    for share in (0.1, 0.5, 0.9):
        with pytest.raises(tutee.InputError):
            decode(content[: int(share * len(content))])


def test_the_pixel_limit_refuses_from_the_header():
    header = b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0)
    bomb = (
        b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    )
    with pytest.raises(tutee.InputError, match=r"50000 x 50000 .*data.max_pixels"):
        decode(bomb)
    with pytest.raises(tutee.InputError, match="over the limit of 100 "):
        tutee.read_image(AWKWARD / "readable/lzw.tiff", max_pixels=100)


def test_a_volume_is_not_taken_for_bands(tmp_path):
    tifffile.imwrite(tmp_path / "z.tif", np.zeros((5, 8, 8), np.uint16), imagej=True, metadata={"axes": "ZYX"})
    with pytest.raises(tutee.InputError, match="a stack"):
        tutee.read_image(tmp_path / "z.tif")


def test_images_are_found_by_content_and_links_do_not_loop(images, tmp_path):
    shutil.copy(images / "a/000.png", tmp_path / "no_suffix")
    (tmp_path / "README").write_text("not an image")
    (tmp_path / "linked").symlink_to(images / "a")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to("self")
    assert len(open_source([str(tmp_path)])) == 1 + 8


@pytest.mark.parametrize("bands", [2, 5])
def test_a_bare_array_with_its_bands_last_is_not_transposed(tmp_path, bands):
    tifffile.imwrite(tmp_path / "a.tif", pixels := random_array(np.random.default_rng(0), "uint16", (32, 48, bands)))
    np.testing.assert_array_equal(tutee.read_image(tmp_path / "a.tif"), pixels)


@pytest.mark.parametrize("style", [{"imagej": True}, {"ome": True}, None], ids=["ImageJ", "OME", "Pillow"])
def test_a_truncated_tiff_does_not_pass_for_one_with_fewer_bands(style):
    planes, buffer = random_array(np.random.default_rng(0), "uint16", (5, 32, 48)), io.BytesIO()
    if style:
        tifffile.imwrite(buffer, planes, metadata={"axes": "CYX"}, **style)
    else:
        Image.fromarray(planes[0]).save(
            buffer, "TIFF", save_all=True, append_images=list(map(Image.fromarray, planes[1:]))
        )
    content = buffer.getvalue()
    assert decode(content).pixels.shape == (32, 48, 5)
    for share in (0.3, 0.6):
        with pytest.raises(tutee.InputError):
            decode(content[: int(share * len(content))])


def test_a_thumbnail_is_passed_over_and_other_colour_models_are_refused(tmp_path):
    for side in (8, 64):
        tifffile.imwrite(tmp_path / "a.tif", np.zeros((side, side), np.uint8), append=True)
    assert tutee.read_image(tmp_path / "a.tif").shape == (64, 64, 1)
    Image.new("YCbCr", (8, 8)).save(tmp_path / "b.tif")
    with pytest.raises(tutee.InputError, match="YCBCR"):
        tutee.read_image(tmp_path / "b.tif")


def test_a_half_downloaded_jpeg_is_unreadable_but_a_padded_whole_one_is_not():
    content = (AWKWARD / "readable/baseline.jpg").read_bytes()
    np.testing.assert_allclose(decode(content + bytes(500)).pixels, decode(content).pixels, atol=2)
    with pytest.raises(tutee.InputError, match="truncated"):
        decode(content[: len(content) // 2].ljust(len(content), b"\0"))
