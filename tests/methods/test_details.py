"""What is particular to one method."""

import numpy as np
import pytest
import timm
import torch
from lightly.loss import NTXentLoss
from scipy.stats import spearmanr
from skimage.metrics import structural_similarity

import tutee
from tests.support import (
    CPU,
    MIT,
    RESNET,
    assert_same,
    batches_for,
    final_state,
    heavy_but,
    perturbed_method,
    pretrain,
    resolved_for,
    tiny,
    train_step_for,
    under,
)
from tutee.evaluation.image_quality import neighbour_fill, ssim
from tutee.methods.hpm import rank_correlation, relative_loss
from tutee.nets.decoders import patchify
from tutee.nets.stage import Context


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_moco_loss_is_lightlys_contrastive_loss_against_the_whole_batch(images):
    method = perturbed_method(resolved_for(images, tiny("moco")))
    queries, keys = ({view: randn(8, 5, seed=s + n) for n, view in enumerate(("first", "second"))} for s in (0, 2))
    found = method.loss({view: rows[5:6] for view, rows in queries.items()}, keys, Context(0, 0, np.array([5]), CPU))
    expected = 0
    for view, other in (("first", "second"), ("second", "first")):
        oracle = NTXentLoss(0.2, memory_bank_size=(7, 5)).double()
        oracle.memory_bank.bank.copy_(torch.nn.functional.normalize(keys[other][torch.arange(8) != 5]))
        expected += 0.4 * oracle(queries[view][5:6], keys[other][5:6])
    assert found.terms["contrastive_loss"].total == pytest.approx(expected.item())


@pytest.mark.parametrize(("backbone", "layers"), [({}, 3), (RESNET, 2)])
def test_moco_heads_and_frozen_parts(images, backbone, layers):
    weights = perturbed_method(resolved_for(images, tiny("moco", backbone))).student.weights()
    assert sum(w.ndim == 2 for w in under("projector.", weights).values()) == layers
    fixed = {name.split(".")[1] for name, w in weights.items() if not w.requires_grad}
    assert fixed == (set() if backbone else {"pos_embed", "patch_embed"})


def test_hpm_hides_more_hard_patches_each_epoch_and_skips_an_unused_teacher(images):
    method = perturbed_method(resolved_for(images, tiny("hpm", {"train.steps": 30})))
    assert [method.hard_count(step) for step in (0, 2, 3, 14, 29)] == [0, 0, 1, 3, 6]
    assert [method.needs_teacher(step) for step in (2, 3)] == [False, True]
    resolved_runs = [
        resolved_for(images, tiny("hpm", {"train.steps": 30, "runtime.precision": "fp64", "runtime.fast": f}))
        for f in (True, False)
    ]
    fast, plain = map(train_step_for, resolved_runs)
    for step, batch in batches_for(resolved_runs[0], fast, range(2, 4)):
        fast.step(step, batch), plain.step(step, batch)
    assert_same(fast.state(), plain.state(), 1e-10)


def test_hpm_counts_only_pairs_that_differ_and_correlates_as_scipy():
    assert relative_loss(torch.zeros(1, 3), torch.tensor([[1.0, 1.0, 2.0]])).count == 4
    a, b = randn(1, 30), randn(1, 30, seed=1)
    assert rank_correlation(a, b).total == pytest.approx(spearmanr(a[0], b[0]).statistic)


def test_mae_previews_undo_the_patch_normalisation(images):
    method, context = perturbed_method(resolved_for(images, tiny("mae"))), Context(0, 0, np.arange(2), CPU)
    originals = randn(2, 3, 16, 16).sigmoid()
    output = method.student_input({"image": originals}, {}, context)
    patches = output["_pixels"]
    output["decoder"] = (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6).sqrt()
    review = method.review(originals, output, {}, context)
    torch.testing.assert_close(review.pictures["reconstruction"], originals)
    assert (patchify(review.pictures["masked"], (4, 4)) == 0.5).all(-1).sum(1).tolist() == [12, 12]


def test_ssim_is_scikit_images():
    a, b = randn(1, 3, 20, 24).sigmoid(), randn(1, 3, 20, 24, seed=1).sigmoid()
    expected = structural_similarity(
        a[0].numpy(), b[0].numpy(), channel_axis=0, gaussian_weights=True, use_sample_covariance=False, data_range=1
    )
    assert ssim(a, b).item() == pytest.approx(expected)


def test_neighbour_fill_restores_a_ramp():
    ramp = torch.linspace(0, 1, 64).expand(1, 1, 64, 64)
    holes = torch.zeros(1, 1, 64, 64, dtype=torch.bool)
    holes[..., 12:52, 8:48] = True
    torch.testing.assert_close(neighbour_fill(ramp * ~holes, holes), ramp, rtol=0, atol=2e-3)


@pytest.mark.parametrize("variant", ["inpaint", "inpaint-mit"])
def test_a_loaded_run_fills_a_users_picture(split, tmp_path, variant):
    summary = pretrain(split, tmp_path, tiny(variant))
    assert summary["validation"]["hole_pixels_psnr"] < summary["validation"]["holes_psnr"]
    assert (tmp_path / "pictures/validation.png").is_file()
    model, mask = tutee.load(tmp_path), np.zeros((50, 70), bool)
    mask[10:23, 30:41] = True
    picture = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    filled = model.inpaint(picture, mask)
    assert (filled.dtype, filled.shape) == (picture.dtype, picture.shape)
    assert (filled[~mask] == picture[~mask]).all()
    assert (filled[mask] != picture[mask]).mean() > 0.9
    assert (model.inpaint(np.where(mask[..., None], 255, picture), mask) == filled).all()
    with pytest.raises(tutee.InputError, match="the mask is 5x70"):
        model.inpaint(picture, mask[:5])


SWIN = {
    "backbone.name": "swin_tiny_patch4_window7_224",
    "backbone.args": {"embed_dim": 12, "depths": [2, 1, 1, 1], "window_size": 4},
}
CONVNEXT = {"backbone.name": "test_convnext", "backbone.args": {}}


@pytest.mark.parametrize("method", heavy_but(["dino", "moco", "distill"], "moco"))
@pytest.mark.parametrize("backbone", [RESNET, SWIN, MIT, CONVNEXT], ids=["resnet", "swin", "mit", "convnext"])
def test_every_family_trains_and_loads_with_timm_alone(images, tmp_path, method, backbone):
    local = {"views.local_size": 32} if method == "dino" else {}
    pretrain(images, tmp_path, tiny(method, backbone, local, {"views.size": "64x96", "train.steps": 1}))
    model = timm.create_model(f"local-dir:{tmp_path}/backbone", pretrained=True).eval()
    assert_same(
        model.state_dict(), under(f"{'teacher' if method == 'dino' else 'student'}.backbone.", final_state(tmp_path))
    )
    inputs = torch.rand(1, 3, 64, 96)
    torch.testing.assert_close(model(inputs), tutee.load(tmp_path)(inputs))


def test_simclr_loss_is_twice_lightlys(images):
    method, rows = perturbed_method(resolved_for(images, tiny("simclr", {"method.temperature": 0.3}))), randn(16, 5)
    found = method.batch_loss({"both": rows}, {}, Context(0, 0, np.arange(8), CPU)).terms["contrastive_loss"]
    assert found.total / found.count == pytest.approx(2 * NTXentLoss(0.3)(rows[:8], rows[8:]).item())
