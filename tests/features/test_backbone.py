import pytest
import torch
from torch import nn

from tutee.data.preprocess import Crops, Preprocessing
from tutee.features.backbone import fit_batch_norm
from tutee.features.cost import cost_of
from tutee.features.input_size import CHEAPEST, DENSE_PROBE, FAIR, input_size
from tutee.nets.backbones.architecture import Architecture

DINOV2 = Architecture("vit_small_patch14_dinov2"), (518, 518)
RESNET = Architecture("resnet18"), (224, 224)
SMALL_RESNET = Architecture("resnet18"), (96, 96)
FIXED_INPUT = Architecture("mixer_b16_224"), (224, 224)


def test_batch_norm_is_fitted_to_the_data():
    model = nn.BatchNorm2d(1).eval()
    batches = [Crops(torch.arange(2).numpy(), torch.full((2, 4, 4, 1), value), {}) for value in (0.2, 0.6)]
    fit_batch_norm(model, batches, Preprocessing((4, 4), (0.0,), (1.0,)))
    assert model.running_mean.item() == pytest.approx(0.4)
    assert not model.training


def test_costs_are_the_published_ones():
    """timm's table gives 1.82 and 4.61 G multiplications."""
    for name, multiplications in (("resnet18", 1.82), ("vit_small_patch16_224", 4.61)):
        assert cost_of(Architecture(name), (224, 224), 3).gflop == pytest.approx(2 * multiplications, rel=0.01)


@pytest.mark.parametrize(
    ("model", "image_side", "bounds", "side"),
    [
        (DINOV2, 32, FAIR, 112),
        (DINOV2, 150, FAIR, 154),
        (DINOV2, 4000, FAIR, 224),
        (SMALL_RESNET, 150, FAIR, 96),
        (DINOV2, 32, CHEAPEST, 56),
        (DINOV2, 100, CHEAPEST, 98),
        (DINOV2, 4000, CHEAPEST, 112),
        (RESNET, 32, CHEAPEST, 64),
        (SMALL_RESNET, 4000, DENSE_PROBE, 224),
        (FIXED_INPUT, 64, DENSE_PROBE, 224),
    ],
)
def test_the_input_size_follows_the_images_within_its_bounds(model, image_side, bounds, side):
    assert input_size(*model, image_side, bounds) == (side, side)


def test_a_size_that_was_asked_for_is_rounded_to_whole_patches():
    assert input_size(*DINOV2, 32, asked=(100, 200)) == (98, 196)
