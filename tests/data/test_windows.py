"""The windows that a large image is segmented in."""

import numpy as np

from tutee.data.windows import Windows


def test_windows_cover_each_pixel_once_and_overlap():
    random = np.random.default_rng(0)
    for shape, span in random.integers(1, 60, (100, 2, 2)).tolist():
        owners, boxes = np.zeros(shape), Windows(size=8, span=span).boxes(shape)
        for box in boxes:
            owners[box.seen][box.inner] += 1
            assert all(side <= 1.25 * most for side, most in zip(box.shape, span, strict=True))
        assert (owners == 1).all()
    first, second, *_ = Windows(size=8, span=40).boxes((40, 100))
    assert first.seen[1].stop - second.seen[1].start >= 10


def test_small_images_are_enlarged_whole_and_large_ones_keep_their_scale():
    small, large = Windows.choose((180, 240), 14), Windows.choose((1024, 2048), 14)
    assert (small.size, len(small.boxes((180, 240)))) == ((322, 434), 1)
    assert large.size == large.span == (364, 364)
