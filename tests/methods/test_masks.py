import numpy as np
import pytest
import torch

from tutee.methods import masks

GRIDS = [(4, 4), (14, 14), (3, 7), (12, 6), (2, 10)]
every_grid = pytest.mark.parametrize("grid", GRIDS)


def noise(count, images=200):
    return np.random.default_rng(count).random((images, count))


@every_grid
@pytest.mark.parametrize("percent", [40, 75, 90])
def test_random_masks_have_exact_counts_and_no_favourite_patch(grid, percent):
    patches = grid[0] * grid[1]
    hidden = masks.random_mask(noise(patches, 2000), percent / 100)
    assert set((~hidden).sum(1)) == {patches * (100 - percent) // 100}
    assert np.ptp(hidden.mean(0)) < 0.09


@every_grid
def test_a_block_mask_leaves_one_rectangle_anywhere(grid):
    visible = ~masks.block_mask(noise(2), grid, 0.75).reshape(-1, *grid)
    for image in visible:
        rows, columns = np.nonzero(image)
        assert (np.ptp(rows) + 1, np.ptp(columns) + 1) == (grid[0] // 2, grid[1] // 2)
        assert len(rows) == (grid[0] // 2) * (grid[1] // 2)
    assert visible.any(0).all()


@pytest.mark.parametrize("grid", [(4, 4), (12, 6)])
def test_a_regular_mask_leaves_one_patch_of_each_cell(grid):
    visible = ~masks.regular_mask(noise(1), grid).reshape(-1, grid[0] // 2, 2, grid[1] // 2, 2)
    assert (visible.sum((2, 4)) == 1).all()
    assert visible.any(0).all()


@every_grid
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_hard_masks_hide_the_hardest_and_equal_their_twin(grid, share):
    patches = grid[0] * grid[1]
    hidden = patches - masks.visible_count(patches, 0.75)
    hard, numbers = int(hidden * share), noise(patches, 20)
    difficulty = torch.randn(20, patches, generator=torch.Generator().manual_seed(0))
    fast, plain = (
        masks.hard_mask(torch.tensor(numbers.argsort().argsort()), difficulty, hidden, hard, f) for f in (True, False)
    )
    assert torch.equal(fast, plain)
    assert (fast.sum(1) == hidden).all()
    assert fast.gather(1, difficulty.argsort(descending=True)[:, :hard]).all()
    if not hard:
        assert (fast.numpy() == masks.random_mask(numbers, 0.75)).all()


@every_grid
def test_a_walk_is_connected_and_no_longer_than_its_steps(grid):
    from scipy.ndimage import label

    steps = grid[0] * grid[1]
    for image in masks.walk_mask(noise(2 + steps, 50), grid):
        assert label(image)[1] == 1
        assert 1 <= image.sum() <= steps


def test_a_walk_is_held_inside_the_grid():
    always_right = np.array([[0.5, 0.3, *[0.0] * 9]])
    assert masks.walk_mask(always_right, (3, 4))[0].astype(int).tolist() == [[0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]]


def test_a_row_mask_is_the_end_of_the_reading_order():
    assert masks.row_mask(1, (2, 3), 4)[0].astype(int).tolist() == [[0, 0, 1], [1, 1, 1]]
