"""The masks of augmented views."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import open_source, write_scenes
from tutee.config.settings import Layout, Views
from tutee.data.augment.draws import ViewGroup
from tutee.data.augment.views import TRUTH, ViewMaker
from tutee.data.images.pixels import PixelFormat
from tutee.data.masks.survey import survey_masks
from tutee.tasks.masks.objective import MaskTargets


@pytest.mark.parametrize("path", ["plain", "host", "device"])
def test_a_views_mask_follows_its_pixels_and_is_never_mixed(tmp_path, path):
    scenes = write_scenes(tmp_path, 6, (96, 128), save=lambda classes: Image.fromarray(classes * 100))
    source = open_source([str(scenes)])
    masks = survey_masks(source, range(6), Layout())
    views = Views(size=(40, 56), vertical_flip=0.5, quarter_turns=True, jitter=0, grey=0, blur=0)
    targets = MaskTargets(source, masks.code, PixelFormat())
    maker = ViewMaker(source, [ViewGroup("image", ("first",))], views, PixelFormat(), 0, path, supervision=targets)
    for epoch in range(3):
        found = maker.make(np.arange(6), epoch).views(slice(None), torch.float32)
        by_colour = torch.tensor([1, 2, 0])[found["image"].argmax(1)]
        assert set(found[TRUTH].unique().tolist()) <= {0, 1, 2}
        assert (by_colour == found[TRUTH]).float().mean((1, 2)).min() > 0.97
