import shutil

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

import tutee
from examples import classifier, own_dataset, own_method
from tests.ranks import train_step_on
from tests.support import CPU, VIT, assert_same, train_step_for
from tutee.data.preprocess import Preprocessing
from tutee.model_io.timm_folder import write_timm_folder
from tutee.nets.backbones.architecture import Architecture
from tutee.parallel.world import joined
from tutee.runs.loggers import read_metrics
from tutee.training.build import step_inputs
from tutee.training.inputs import open_inputs
from tutee.training.request import TrainingRequest
from tutee.training.resolve import resolve

SMALL = VIT | {"views.size": 16, "train.batch_size": 8, "train.steps": 8, "optimizer.eps": 1e-4, "method.width": 8}
PLANS = [{"runtime.plan": "ddp"}, {"runtime.plan": "fsdp"}, {"runtime.schedule": "gpipe"}, {"runtime.schedule": "1f1b"}]


def three_steps(images, plan):
    settings = SMALL | {"runtime.precision": "fp64", "runtime.micro_batch_size": 4, "runtime.device": "cpu"} | plan
    request = TrainingRequest.of(images, method=own_method.Ressl, settings=settings)
    resolved = resolve(request, open_inputs(request))
    with joined(CPU) as world:
        train_step = train_step_on(world, resolved) if plan else train_step_for(resolved)
        for step, inputs in enumerate(step_inputs(resolved, train_step.plan, range(3, 6), 0), 3):
            assert not train_step.step(step, *inputs).skipped
        return {name: x.numpy() for name, x in train_step.state("student.", "teacher.").items()}


def as_tensors(state):
    return {name: torch.from_numpy(x) for name, x in state.items()}


@pytest.mark.heavy
def test_the_new_method_gives_one_result_under_every_plan(images, two_ranks):
    expected = as_tensors(three_steps(images, {}))
    for plan in PLANS:
        assert_same(as_tensors(two_ranks(three_steps, images, plan)), expected, 1e-8)
    older = as_tensors(two_ranks(three_steps, images, {"runtime.schedule": "tspipe"}))
    assert 1e-8 < max(float((older[name] - expected[name]).abs().max()) for name in expected) < 0.5


def test_the_new_method_aligns_and_trains(images, tmp_path):
    summary = own_method.main(images, tmp_path / "run", settings=SMALL)
    assert (summary["status"], summary["method"]) == ("finished", "ressl")


@pytest.mark.heavy
def test_the_dataset_example(tmp_path, capsys):
    rows, results = own_dataset.main(tmp_path / "run", steps=3)
    assert rows == read_metrics(tmp_path / "run/metrics.jsonl")
    assert f"model: {results['model']['few-label']['5']['top1']:.1%} with five labels" in capsys.readouterr().out
    model, sets = tutee.load(tmp_path / "run"), []
    for part in (own_dataset.Digits(slice(1400)), own_dataset.Digits(slice(1400, None))):
        with torch.no_grad():
            sets.append((model(torch.stack([model.preprocess(image) for image in part.images])), part.labels))
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    assert results["model"]["knn"]["top1"] == pytest.approx(knn.fit(*sets[0]).score(*sets[1]), abs=0.006)
    assert results["model"]["knn"]["top1"] > 0.5  # Chance is a tenth.


@pytest.mark.parametrize("place", ["{label}/{number}.png", "{label}/Imgs/{number}.png", "{label}_{number}.png"])
def test_the_classifier_example_names_each_images_class(run, split, tmp_path, capsys, place):
    for path in (split / "train").glob("*/*"):
        target = tmp_path / place.format(label=path.parent.name, number=path.stem)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    new = sorted((split / "val").glob("*/*"))
    assert list(classifier.main(run, tmp_path, *new).classes_) == ["a", "b", "c"]
    printed = capsys.readouterr().out.splitlines()[1:]
    assert [line.split(" (")[0] for line in printed] == [f"{path}: {path.parent.name}" for path in new]


def test_the_classifier_example_needs_classes_and_no_new_image(run, split):
    assert len(classifier.main(run, split).classes_) == 3
    with pytest.raises(tutee.InputError, match="one folder for each class"):
        classifier.main(run, split / "train/a")


@pytest.mark.heavy
def test_other_libraries_take_a_backbone_with_its_weights(tmp_path):
    from examples import detection, unet

    architecture = Architecture("resnet18", {"layers": [1] * 4, "channels": [8, 8, 16, 16]})
    (tmp_path / "backbone").mkdir()
    state = architecture.create().state_dict()
    write_timm_folder(tmp_path / "backbone", architecture, state, Preprocessing((64, 64), (0.3,) * 3, (0.2,) * 3))
    boxes = {"boxes": torch.tensor([[10.0, 10, 40, 50]]), "labels": torch.tensor([1])}
    detector, segmenter = detection.detector(tmp_path, 1, min_size=64), unet.unet(tmp_path, 3)
    sum(detector([torch.rand(3, 64, 64)], [boxes]).values()).backward()
    assert detector.backbone.body.conv1.weight.grad.any()
    assert tuple(detector.transform.image_mean) == (0.3,) * 3
    assert segmenter(torch.rand(2, 3, 64, 64)).shape == (2, 3, 64, 64)
    for body in (detector.backbone.body, segmenter.encoder.model):
        assert torch.equal(body.layer4[0].conv1.weight, state["layer4.0.conv1.weight"])
