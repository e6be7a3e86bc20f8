"""The input paths against torchvision's transforms, and against each other."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy.stats import ks_2samp
from skimage import data as photographs
from torchvision.transforms import v2

from tests.support import open_source
from tutee.config.settings import Views
from tutee.data.augment import render_host
from tutee.data.augment.draws import Draws, ViewGroup
from tutee.data.augment.views import ViewMaker
from tutee.data.images.picture import Picture
from tutee.data.images.pixels import PixelFormat
from tutee.data.loader import Loader
from tutee.data.order import GlobalOrder
from tutee.data.preprocess import Preprocessing
from tutee.system import keyed

ALL_ROLES = [ViewGroup("global", ("first", "second")), ViewGroup("local", ("local",))]


def maker(tmp_path, pixels, views, path, groups=ALL_ROLES, suffix="png"):
    Image.fromarray(pixels).save(tmp_path / f"image.{suffix}", quality=95)
    return ViewMaker(open_source([str(tmp_path)]), groups, views, PixelFormat(), 0, path)


def rendered(maker, epochs):
    batches = [maker.make(np.array([0]), epoch).views(slice(None), torch.float32) for epoch in range(epochs)]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def test_the_hash_is_splitmix64():
    """The first outputs of the reference generator for seed 0."""
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert keyed.uniform(np.zeros(1, np.uint64), 3)[0].tolist() == [(value >> 11) / 2**53 for value in expected]


@pytest.mark.parametrize(
    ("shape", "area"), [((375, 500), (0.4, 1.0)), ((375, 500), (0.05, 0.4)), ((60, 400), (0.2, 1.0))]
)
def test_crops_are_distributed_as_random_resized_crop(shape, area):
    draws = Draws(ViewGroup("v", ("first",)), Views(size=32, area=area), keyed.key(np.arange(2000)))
    ours = np.array([draws.geometry(image, *shape)[0][:4] for image in range(2000)])
    torch.manual_seed(0)
    theirs = np.array(
        [v2.RandomResizedCrop.get_params(torch.empty(1, *shape), area, (3 / 4, 4 / 3)) for _ in range(2000)]
    )
    for column in range(4):
        assert ks_2samp(ours[:, column], theirs[:, column]).pvalue > 1e-3


def statistics(views):
    edges = (views[..., 1:] - views[..., :-1]).abs().mean((1, 2, 3))
    colourfulness = (views.amax(1) - views.amin(1)).mean((1, 2))
    lean = views[..., :16].mean((1, 2, 3)) - views[..., 16:].mean((1, 2, 3))
    return [*views.mean((2, 3)).T, views.std((1, 2, 3)), edges, (colourfulness * 100).round(), lean]


@pytest.mark.parametrize("path", ["host", "device"])
@pytest.mark.parametrize(("role", "blur", "solarise"), [("first", 1.0, 0.0), ("second", 0.1, 0.2)])
def test_views_are_distributed_as_torchvisions(tmp_path, path, role, blur, solarise):
    photo = photographs.coffee()[::4, ::4]
    ours = rendered(maker(tmp_path, photo, Views(size=32, area=(0.4, 1)), path, [ViewGroup("v", (role,) * 100)]), 6)[
        "v"
    ]
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(32, (0.4, 1), interpolation=v2.InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(13, (0.1, 2.0))], blur),
            v2.RandomSolarize(0.5, solarise),
        ]
    )
    torch.manual_seed(0)
    image = torch.from_numpy(photo.copy()).permute(2, 0, 1) / 255
    theirs = torch.stack([transform(image) for _ in range(600)])
    for a, b in zip(statistics(ours), statistics(theirs), strict=True):
        assert ks_2samp(a, b).pvalue > 1e-3


@pytest.mark.parametrize("path", ["host", "device"])
@pytest.mark.parametrize("size", [48, (32, 64), 160])
def test_fast_paths_render_the_same_draws_as_the_plain_one(tmp_path, path, size):
    views = Views(size=size, local_size=24, quarter_turns=True, vertical_flip=0.5)
    fast, plain = (rendered(maker(tmp_path, photographs.chelsea()[::2, ::2], views, p), 12) for p in (path, "plain"))
    for name in plain:
        assert (fast[name] - plain[name]).abs().mean((1, 2, 3)).max() < 2 / 255


@pytest.mark.parametrize(("side", "suffix"), [(100, "png"), (500, "png"), (1500, "jpg")])
def test_fine_stripes_do_not_alias(tmp_path, side, suffix):
    stripes = np.tile((np.arange(side) % 3 == 0).astype(np.uint8)[None, :, None] * 255, (side, 1, 3))
    views = Views(size=24, area=(0.5, 1), jitter=0, blur=0, solarise=0)
    fast, plain = (
        rendered(maker(tmp_path, stripes, views, p, ALL_ROLES[:1], suffix), 4)["global"] for p in ("host", "plain")
    )
    assert fast.std((1, 2, 3)).max() < plain.std((1, 2, 3)).max() + 0.01 < 0.1  # Sampling without a filter gives 0.4.


def test_a_large_jpeg_is_decoded_small_and_gives_the_same_view(tmp_path, monkeypatch):
    photo = np.array(Image.fromarray(photographs.coffee()).resize((1803, 1201)))
    seen, crop = [], render_host.crop
    monkeypatch.setattr(render_host, "crop", lambda pixels, *rest: seen.append(len(pixels)) or crop(pixels, *rest))
    views = Views(size=64, local_size=32)
    fast, plain = (rendered(maker(tmp_path, photo, views, p, suffix="jpg"), 3)["global"] for p in ("host", "plain"))
    assert max(seen) <= 301
    assert (fast - plain).abs().mean() < 4 / 255


def test_an_epoch_visits_each_image_once_and_drops_the_short_batch(images, monkeypatch):
    monkeypatch.setattr(ViewMaker, "make", lambda _, numbers, epoch: numbers.tolist())
    maker = ViewMaker(open_source([str(images)]), ALL_ROLES, Views(size=8), PixelFormat(), 0, "host")
    loader = Loader(maker, GlobalOrder(maker.source, 7, 0), np.arange(7))
    first, second = ([number for step in steps for number in loader[step, 0]] for steps in (range(3), range(3, 6)))
    assert len(set(first)) == len(set(second)) == 21
    assert first != second


@pytest.mark.parametrize(("size", "crop"), [((224, 224), 0.875), ((64, 96), 0.9), ((33, 33), 1.0)])
def test_evaluation_preprocessing_is_timms(size, crop):
    photo, ours = photographs.chelsea(), Preprocessing(size, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), crop)
    theirs = timm.data.create_transform(
        (3, *size), mean=ours.mean, std=ours.std, crop_pct=crop, interpolation="bicubic"
    )
    found = ours.inputs(torch.from_numpy(ours.crop(Picture.of(photo)).copy()[None]), torch.zeros(()))
    torch.testing.assert_close(found[0], theirs(Image.fromarray(photo)))


@pytest.mark.parametrize("size", [16, 32, 64, 112, 224, 518])
def test_a_jpeg_that_is_decoded_small_is_cropped_where_the_plain_path_crops(tmp_path, size):
    """Fine detail shows a box that is off by a fraction of a pixel, which smooth pictures hide."""
    side = max(360, 4 * size)
    photo = np.tile(photographs.astronaut()[::2, ::2], (9, 9, 1))[:side, : side + 37]
    views = Views(size=size, area=(0.3, 1), jitter=0, grey=0, blur=0, solarise=0)
    fast, plain = (
        rendered(maker(tmp_path, photo, views, path, ALL_ROLES[:1], "jpg"), 1 + 128 // size)["global"]
        for path in ("host", "plain")
    )
    assert (fast - plain).square().mean().sqrt() < 0.025  # `align` allows 0.03.
