import numpy as np
import torch
from torch.nn import functional as F

from tutee.data.windows import Windows
from tutee.tasks.masks.segmenting import stitch


def test_windows_that_each_see_the_truth_are_stitched_into_the_truth():
    truth = torch.randint(3, (50, 71), generator=torch.Generator().manual_seed(0))
    boxes = Windows(size=(16, 16), span=(16, 16)).boxes(truth.shape)
    logits = (F.one_hot(truth[box.seen], 3).permute(2, 0, 1).float() for box in boxes)
    classes, confidence = stitch(logits, boxes, truth.shape)
    assert np.array_equal(classes, truth)
    np.testing.assert_allclose(confidence, np.e / (np.e + 2), atol=1e-3)
