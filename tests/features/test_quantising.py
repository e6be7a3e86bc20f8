"""`--precision int8`."""

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

import tutee
from tests.pictures import read_rows
from tests.support import teacher_folder
from tutee.nets.layers.integer import IntegerLinear, use_integers
from tutee.system.devices import inferring_in

QUIET = {"quiet": True, "workers": 0}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    torch.manual_seed(0)
    args = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **args)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    folder = tmp_path_factory.mktemp("wide")
    timm.models.save_for_hf(model, folder, model_args=args, safe_serialization=True)
    return folder


@torch.no_grad()
def test_an_outlying_channel_does_not_drown_the_others_and_the_plain_twin_agrees():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 48))
    model[0].weight[:, 0] /= 100
    x = torch.randn(400, 5, 64) * torch.tensor([100.0] + [1.0] * 63) + 3
    expected = model(x[200:])
    assert use_integers(model, x[:200], 63) == 1
    assert isinstance(model[0], IntegerLinear)

    found = model(x[200:])
    assert F.cosine_similarity(found - expected.mean((0, 1)), expected - expected.mean((0, 1)), -1).mean() > 0.99
    with inferring_in("fp32", fast=False):
        torch.testing.assert_close(model(x[200:]), found, atol=1e-3, rtol=1e-4)


def test_embed_reports_the_agreement_that_its_features_have(wide, split):
    exact, rounded = (tutee.embed(wide, split, precision=precision, **QUIET) for precision in (None, "int8"))
    cosines = F.cosine_similarity(*(torch.from_numpy(found["embeddings"]) for found in (exact, rounded)))
    assert "agreement" not in exact
    assert not np.array_equal(exact["embeddings"], rounded["embeddings"])
    assert 1 - rounded["agreement"]["median"] == pytest.approx(1 - float(cosines.median()), rel=0.5)
    assert cosines.min() > 0.99


def test_predict_gives_nearly_the_same_answers(wide, split, tmp_path):
    tutee.fit(wide, split, tmp_path / "run", **QUIET)
    for precision in ("fp32", "int8"):
        result = tutee.predict(tmp_path / "run", split, tmp_path / f"{precision}.csv", precision=precision, **QUIET)
    answers = [[row["prediction"] for row in read_rows(tmp_path / name)] for name in ("fp32.csv", "int8.csv")]
    assert answers[0] == answers[1]
    assert "cosine to fp32" in " ".join(result["notices"])


@pytest.mark.heavy
def test_the_onnx_file_has_integer_products(wide, split, tmp_path):
    import onnx

    tutee.fit(wide, split, tmp_path / "run", **QUIET)
    result = tutee.export(tmp_path / "run", tmp_path / "model.onnx", precision="int8")
    assert result["error"] < 0.02
    assert sum(node.op_type == "MatMulInteger" for node in onnx.load(tmp_path / "model.onnx").graph.node) == 8


def test_int8_is_refused_where_it_does_not_apply(wide, split, tmp_path):
    with pytest.raises(tutee.InputError, match="give some with --data"):
        tutee.export(wide, tmp_path / "model.onnx", precision="int8")
    with pytest.raises(tutee.InputError, match="is for --format onnx"):
        tutee.export(wide, tmp_path / "model", precision="int8", data=split)
    with pytest.raises(tutee.InputError, match="int8 is for embed"):
        tutee.fit(wide, split, tmp_path / "run", precision="int8")
    with pytest.raises(tutee.InputError, match="int8 is for embed"):
        tutee.pretrain(split, tmp_path / "run", precision="int8")
    with pytest.raises(tutee.InputError, match="int8 is for embed"):
        tutee.align(precision="int8")
    notices = tutee.embed(teacher_folder("resnet"), split, precision="int8", **QUIET)["notices"]
    assert "has none, so it runs in fp32" in " ".join(notices)
