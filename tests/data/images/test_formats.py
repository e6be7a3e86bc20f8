"""Scientific and camera formats, against the arrays that they were written from."""

import io
import runpy

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image

import tutee
from tests.support import FIXTURES
from tutee.data.images import formats
from tutee.data.images.decode import decode, read_picture
from tutee.data.images.pixels import PixelFormat, as_picture

CASES = FIXTURES / "failing"
RANDOM = np.random.default_rng(0)


def first_file(case):
    return min(path for path in (CASES / case / "data").iterdir() if path.suffix != ".dng")


def checked(case, **options):
    return tutee.check(CASES / case / "data", workers=0, quiet=True, **options)


@pytest.mark.parametrize(
    ("case", "images", "error"),
    [
        *((f"f_{name}", 6, 0) for name in ("dicom", "geotiff_internal_mask", "geotiff_sidecars", "jp2", "npy", "ppm")),
        *((f"f_{name}", None, 0) for name in ("avif_12bit", "hyperspectral_last", "ome_first_of_set")),
        ("f_dicom_no_preamble", None, 0),
        ("f_heic", 6, 3),
        ("f_jpeg_12bit", None, 3),
    ],
)
def test_a_format_gives_its_own_samples(case, images, error):
    pixels, expected = tutee.read_image(first_file(case)), np.atleast_3d(np.load(CASES / case / "expected.npy"))
    assert (pixels.shape, pixels.dtype) == (expected.shape, expected.dtype)
    assert np.abs(pixels.astype(float) - expected).mean() <= error
    report = checked(case)
    assert report["readable"] == report["images"] == (images or report["images"])
    assert report["settings"]


def test_files_that_are_passed_over_are_counted_with_their_remedy(monkeypatch):
    assert checked("f_mixed_jpg_heic")["readable"] == 14
    report = checked("f_raw_beside_jpeg")
    assert (report["images"], "6 .dng" in " ".join(report["warnings"])) == (6, True)
    monkeypatch.setitem(formats.FORMATS, "HEIC", formats.FORMATS["HEIC"]._replace(module="not_installed"))
    assert ".heic (pip install pillow-heif)" in " ".join(checked("f_mixed_jpg_heic")["warnings"])
    with pytest.raises(tutee.InputError, match="pip install pillow-heif"):
        checked("f_heic")


@pytest.mark.parametrize("settings", [{}, {"data.tile": 16}])
def test_declared_missing_data_is_outside_the_range(settings):
    black, white = checked("f_nodata_9999", settings=settings)["settings"]["range"]
    assert 0 <= black < 100
    assert 9900 < white <= 10000


def test_a_stack_of_palette_pages_is_refused():
    with pytest.raises(tutee.InputError, match="stack"):
        tutee.read_image(first_file("f_palette_stack"))


def test_a_fourth_band_is_stored_data_for_those_who_ask_for_bands():
    picture, stored = read_picture(first_file("f_png_fourth_band")), np.load(CASES / "f_png_fourth_band/expected.npy")
    for reading, bands in (
        (PixelFormat(4), 4),
        (PixelFormat(4, bands=(0, 1, 2, 3)), 4),
        (PixelFormat(3, bands=(0, 1, 2)), 3),
    ):
        assert (reading.conform(reading.samples(picture)) == stored[..., :bands]).all()
    for settings in ({"data.channels": 4}, {"data.bands": [0, 1, 2, 3]}, {"data.channels": 4, "data.tile": 16}):
        assert checked("f_png_fourth_band", settings=settings)["settings"]["channels"] == 4


def test_tiles_that_are_partly_transparent_have_the_channels_of_the_others():
    report = checked("f_rgba_tiff_tiles")
    assert (report["channels"], report["settings"]["channels"]) == ({"3": 8}, 3)


def dicom(pixels, kind="MONOCHROME2", syntax=None, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.CTImageStorage
    file.set_pixel_data(pixels, kind, 12)
    file.update(tags)
    if syntax:
        file.compress(syntax)
    file.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def test_dicom_is_rescaled_inverted_and_unpacked():
    stored = RANDOM.integers(0, 4096, (8, 9), np.uint16)
    for content, expected in (
        (dicom(stored, RescaleSlope=1, RescaleIntercept=-1024), stored.astype(int) - 1024),
        (dicom(stored, RescaleSlope=0.5, RescaleIntercept=0), stored / 2),
        (dicom(stored, "MONOCHROME1"), 4095 - stored),
        (dicom(stored, syntax=pydicom.uid.RLELossless), stored),
    ):
        assert (decode(content).pixels[..., 0] == expected).all()
    with pytest.raises(tutee.InputError, match="2 frames"):
        decode(dicom(np.stack([stored, stored])))


def item(**tags):
    (found := pydicom.Dataset()).update(tags)
    return [found]


@pytest.mark.parametrize("groups", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_enhanced_dicom_has_its_rescale_in_the_functional_groups(groups):
    stored = RANDOM.integers(0, 4096, (8, 9), np.uint16)
    rescale = item(PixelValueTransformationSequence=item(RescaleSlope=2, RescaleIntercept=-1024))
    assert (decode(dicom(stored, **{groups: rescale})).pixels[..., 0] == 2 * stored.astype(int) - 1024).all()


def test_dicom_is_inverted_after_the_modalitys_transform_and_has_no_window():
    stored, table = RANDOM.integers(0, 256, (8, 9), np.uint16), np.arange(256, dtype=np.uint16) ** 2
    lut = item()
    lut[0].add_new("LUTDescriptor", "US", [256, 0, 16])
    lut[0].add_new("LUTData", "OW", table.tobytes())
    content = dicom(stored, "MONOCHROME1", ModalityLUTSequence=lut, WindowCenter=100, WindowWidth=10)
    assert (decode(content).pixels[..., 0] == 65535 - table[stored]).all()


def test_dicom_in_lossless_jpeg_is_read():
    stored = RANDOM.integers(0, 4096, (8, 9), np.uint16)
    file = pydicom.dcmread(io.BytesIO(dicom(stored)))
    file.PixelData = pydicom.encaps.encapsulate([bytes(imagecodecs.ljpeg_encode(stored, bitspersample=12))])
    file.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    file.save_as(buffer := io.BytesIO())
    assert (decode(buffer.getvalue()).pixels[..., 0] == stored).all()


@pytest.mark.parametrize("shape", [(8, 9, 1), (8, 9, 3)])
def test_deep_pnm_and_jpeg_2000_keep_every_bit(shape):
    stored = RANDOM.integers(0, 4096, shape, np.uint16)
    pnm = b"P%d\n9 8\n4095\n" % (5 if shape[2] == 1 else 6) + stored.astype(">u2").tobytes()
    assert (decode(pnm).pixels == stored).all()
    assert (decode(imagecodecs.jpeg2k_encode(stored, reversible=True)).pixels == stored).all()


def test_deep_photographs_mix_with_eight_bit_ones(tmp_path):
    Image.fromarray(RANDOM.integers(0, 256, (16, 16, 3), np.uint8)).save(tmp_path / "a.png")
    (tmp_path / "b.avif").write_bytes(
        imagecodecs.avif_encode(np.full((16, 16, 3), 512, np.uint16), 100, bitspersample=10)
    )
    assert tutee.check(tmp_path, workers=0)["settings"]["dtype"] == "uint8"
    assert (PixelFormat().samples(read_picture(tmp_path / "b.avif")) == 128).all()


def test_a_near_infrared_band_that_is_marked_as_alpha_stays(tmp_path):
    stored = RANDOM.integers(0, 256, (16, 16, 4), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", stored)
    assert (tutee.read_image(tmp_path / "a.tif") == stored).all()


@pytest.mark.parametrize(
    ("shape", "read"),
    [((3, 40, 40), (40, 40, 3)), ((13, 30, 40), (30, 40, 13)), ((24, 24, 40), None), ((3, 40, 3), None)],
)
def test_an_arrays_bands_are_found(shape, read):
    assert as_picture(np.zeros(shape, np.uint8)).pixels.shape == (read or shape)


@pytest.mark.parametrize("case", ["d_channels_first_array", "d_img_key", "d_mask_target"])
def test_a_dataset_as_people_write_it_trains_on_its_images(case, capsys):
    runpy.run_path(CASES / case / "case.py")
    assert "12 images of about 40x40, 3 x uint8" in capsys.readouterr().out


def test_a_dataset_with_other_keys_is_told_which_it_has():
    with pytest.raises(tutee.InputError, match="keys x, y"):
        tutee.check(torch.utils.data.StackDataset(x=torch.rand(2, 3, 8, 8), y=[0, 1]), workers=0)
