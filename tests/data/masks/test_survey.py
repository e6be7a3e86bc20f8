"""Finding the classes of masks as people have them."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image, ImageFilter

import tutee
from tests.support import open_source, write_scenes
from tutee.config.limits import USUAL
from tutee.config.settings import Layout, Reading
from tutee.data.catalogue.split import open_images
from tutee.data.images.masks import decode_mask
from tutee.data.masks.survey import survey_masks
from tutee.data.sources.memory import as_tiff

COLOURS = np.array([[0, 0, 0], [128, 0, 0], [224, 224, 192]], np.uint8)


def with_palette(classes, order=(0, 1, 2)):
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[classes])
    image.putpalette(COLOURS[list(order)].tobytes())
    return image


def on_transparent_white(classes):
    painted = classes[..., None] > 0
    return Image.fromarray(np.dstack([np.where(painted, COLOURS[classes], 255), painted * np.uint8(255)]))


def as_jpeg(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return Image.open(buffer)


def surveyed(root, save, ignore=()):
    source = open_source([str(write_scenes(root, 6, (96, 128), save=save))])
    return source, survey_masks(source, range(6), Layout(ignore=ignore))


@pytest.mark.parametrize(
    ("save", "names", "least"),
    [
        (Image.fromarray, "0 1 2", 1),
        (lambda c: Image.fromarray(c.astype(np.uint16) * 300), "0 300 600", 1),
        (lambda c: Image.fromarray(np.array([0, 128, 255], np.uint8)[c]).convert("RGB"), "0 128 255", 1),
        (with_palette, "0 1 2", 1),
        (lambda c: with_palette(c, np.roll([0, 1, 2], c.sum() % 3)), "0 #800000 #e0e0c0", 1),
        (lambda c: Image.fromarray(COLOURS[c]), "0 #800000 #e0e0c0", 1),
        (on_transparent_white, "0 #800000 #e0e0c0", 1),
        (lambda c: as_jpeg(COLOURS[c]), None, 0.98),
    ],
)  # fmt: skip
def test_every_kind_of_mask_gives_the_same_classes(tmp_path, save, names, least):
    source, masks = surveyed(tmp_path / "kind", save)
    plain, _ = surveyed(tmp_path / "plain", Image.fromarray)
    assert " ".join(masks.code.names) == names if names else len(masks.code.names) == 3
    for number in range(6):
        classes, strangers = masks.code.classes_of(source.read_mask(number))
        assert (classes == plain.read_mask(number).values).mean() >= least
        assert not strangers


@pytest.mark.parametrize("spoil", [lambda x: Image.fromarray(x).filter(ImageFilter.GaussianBlur(1)), as_jpeg])
def test_black_and_white_masks_with_soft_edges_have_two_classes(tmp_path, spoil):
    _, masks = surveyed(tmp_path, lambda classes: spoil((classes == 2) * np.uint8(255)))
    assert masks.code.names == ["0", "255"]


def test_lines_one_pixel_wide_stay_a_class(tmp_path):
    _, masks = surveyed(tmp_path, lambda c: Image.fromarray(np.where(np.eye(*c.shape), 3, c).astype(np.uint8)))
    assert (masks.code.names, masks.code.blended) == (["0", "1", "2", "3"], False)


@pytest.mark.parametrize("save", [with_palette, lambda c: Image.fromarray(COLOURS[c]), Image.fromarray])
def test_classes_are_written_as_they_were_read(tmp_path, save):
    source, masks = surveyed(tmp_path, save)
    written, given = (
        masks.code.image_of(masks.code.classes_of(source.read_mask(0))[0]),
        Image.open(tmp_path / "masks/0_0.png"),
    )
    assert written.mode == given.mode
    assert np.array_equal(written.convert("RGB"), given.convert("RGB"))


@pytest.mark.parametrize(
    ("save", "ignore", "names"),
    [
        (Image.fromarray, ["2"], ["0", "1"]),
        (with_palette, ["#e0e0c0"], ["0", "1"]),
        (lambda c: Image.fromarray(COLOURS[c]), ["224,224,192"], ["0", "#800000"]),
        (lambda c: Image.fromarray(np.array([0, 1, 255], np.uint8)[c]), [], ["0", "1"]),
    ],
)
def test_unlabelled_pixels(tmp_path, save, ignore, names):
    source, masks = surveyed(tmp_path, save, ignore)
    assert masks.code.names == names
    assert masks.code.classes_of(source.read_mask(0))[0].min() == -1


def test_masks_of_one_class_are_refused(tmp_path):
    with pytest.raises(tutee.InputError, match="training masks have 1"):
        surveyed(tmp_path, lambda classes: Image.fromarray(classes * 0))


def test_a_tile_has_its_part_of_the_mask(tmp_path):
    tiles = open_images(Reading.of({"train": [str(write_scenes(tmp_path, 3))], "tile": (16, 16)})).source
    assert tiles.path(3).endswith("#8,16")
    assert np.array_equal(tiles.read_mask(3).values, np.array(Image.open(tmp_path / "masks/0_0.png"))[8:, 16:])


def lined(values, lines):
    """`values` with a row of each of the `lines`."""
    values = values.copy()
    for place, line in enumerate(lines):
        values[5 + 4 * place] = line
    return values


@pytest.mark.parametrize("lines", [(1, 2, 3), (64, 128, 192), tuple(range(1, 21))])
def test_many_thin_classes_are_not_taken_for_blending(tmp_path, lines):
    _, masks = surveyed(tmp_path, lambda c: Image.fromarray(lined((c == 2) * np.uint8(255), lines)), ["255"])
    assert masks.code.values == (0, *lines)


def test_a_thin_line_of_its_own_colour_outlasts_blending(tmp_path):
    def save(classes):
        smooth = Image.fromarray(COLOURS[np.minimum(classes, 1)]).filter(ImageFilter.GaussianBlur(1.5))
        return Image.fromarray(lined(np.array(smooth), [(0, 255, 0)]))

    assert surveyed(tmp_path, save)[1].code.names == ["0", "#00ff00", "#800000"]


def test_compressed_masks_with_close_greys_or_an_ignored_colour(tmp_path):
    for name, values, ignore, count in (("grey", np.uint8([0, 10, 20]), [], 3), ("colour", COLOURS, ["#e1e1c3"], 2)):
        data = write_scenes(tmp_path / name, 6, (96, 128))
        for file in list(data.glob("masks/*.png")):
            Image.fromarray(values[np.array(Image.open(file))]).save(file.with_suffix(".jpg"), quality=90)
            file.unlink()
        assert len(survey_masks(open_source([str(data)]), range(6), Layout(ignore=ignore)).code.values) == count


def test_a_grey_colour_is_ignored_by_its_index(tmp_path):
    _, masks = surveyed(tmp_path, lambda classes: with_palette(classes, (1, 2, 0)), ["#000000"])
    assert masks.code.ignored == (2,)


@pytest.mark.parametrize("save", [lambda c: with_palette(c, (2, 0, 1)), lambda c: Image.fromarray(COLOURS[c])])
def test_held_out_masks_with_another_palette_count_by_colour(tmp_path, save):
    (source, masks), (other, _) = surveyed(tmp_path / "train", with_palette), surveyed(tmp_path / "val", save)
    assert np.array_equal(masks.code.classes_of(other.read_mask(0))[0], source.read_mask(0).values)


def test_masks_that_mark_with_one_or_with_white_agree(tmp_path):
    marks = itertools.cycle(np.uint8([1, 255]))
    source, masks = surveyed(tmp_path, lambda classes: Image.fromarray((classes > 0) * next(marks)))
    for mask in map(source.read_mask, range(6)):
        assert np.array_equal(masks.code.classes_of(mask)[0], mask.values > 0)


def test_translucent_paint_is_a_class(tmp_path):
    _, masks = surveyed(tmp_path, lambda c: Image.fromarray(np.dstack([COLOURS[c], np.uint8([0, 60, 255])[c]])))
    assert masks.code.names == ["0", "#800000", "#e0e0c0"]


def test_fractions_are_no_classes():
    with pytest.raises(tutee.InputError, match="fractions"):
        decode_mask(as_tiff(np.full((4, 4, 1), 0.4, np.float32)), USUAL)
