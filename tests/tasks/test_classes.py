"""A classifier's tally and its verdict, on answers that are made up."""

import numpy as np
import pytest
import torch
from sklearn.metrics import precision_recall_fscore_support

import tutee
from tests.pictures import write_classes
from tests.support import open_source, teacher_folder
from tutee.commands.fine_tuner import FineTuner
from tutee.config.settings import Reading
from tutee.data.preprocess import Preprocessing
from tutee.evaluation.scores import HeldOut
from tutee.runs.fitted import Fit
from tutee.tasks.classes.task import Classification, ClassOutput
from tutee.tasks.objective import Tuned
from tutee.tasks.tally import Answer, Scores


def scores_of(task, images, predicted):
    held_out = HeldOut(np.arange(len(images)), np.zeros(len(images), bool))
    tally = task.tally(images, held_out, Reading(), Preprocessing((8, 8), (0.5,) * 3, (0.5,) * 3))
    for number in np.flatnonzero(task.scorable(images, np.ones(len(images), bool))).tolist():
        tally.add(Answer(number, ClassOutput(torch.eye(len(task.classes))[predicted[number]], False)))
    return tally.result().scores


@pytest.fixture
def uneven(tmp_path):
    """Ten blue images and four red ones."""
    data = write_classes(tmp_path / "data")
    for file in sorted(data.glob("red/*"))[4:]:
        file.unlink()
    return open_source([str(data)])


def test_each_class_has_scikit_learns_precision_and_recall(uneven):
    predicted = np.array([0] * 7 + [1] * 6 + [0])
    per_class = scores_of(Classification(state={}, classes=["blue", "red"]), uneven, predicted).per_class
    precision, recall, _, _ = precision_recall_fscore_support(uneven.labels(["blue", "red"]), predicted)
    assert [own.precision for own in per_class.values()] == pytest.approx(precision)
    assert [own.recall for own in per_class.values()] == pytest.approx(recall)


def test_the_constant_answer_is_the_commonest_class_of_the_training_images(uneven):
    task = Classification(state={}, classes=["blue", "red"], commonest=1)
    assert scores_of(task, uneven, [0] * 14).commonest == pytest.approx(4 / 14)


def test_a_label_in_another_case_is_the_models_class(tmp_path):
    images = open_source([str(write_classes(tmp_path, ("Blue", "RED")))])
    scores = scores_of(Classification(state={}, classes=["red", "BLUE"]), images, [1] * 10 + [0] * 10)
    assert (scores.images, scores.score) == (20, 1)


@pytest.mark.parametrize(("commonest", "tone"), [(0.5, "good"), (0.7, "unsure"), (0.85, "bad")])
def test_a_fit_is_good_only_if_its_whole_interval_beats_the_constant_answer(commonest, tone):
    scores = Scores(images=20, score=0.8, interval=(0.6, 0.9), commonest=commonest)
    fit = Fit(model="model", task="classification", finetune=False).model_copy(update={"scores": scores})
    assert fit.verdict.tone == tone


def test_a_fine_tuned_head_that_is_sure_and_guesses_is_calibrated_down(tmp_path, monkeypatch):
    def guessing(_, plan):
        weight = 5 * torch.randn(2, plan.start.module.num_features, generator=torch.Generator().manual_seed(0))
        return Tuned(plan.start, {"weight": weight, "bias": torch.zeros(2)})

    monkeypatch.setattr(FineTuner, "__call__", guessing)
    data = write_classes(tmp_path / "data", each=110, tint=0)
    tutee.fit(teacher_folder("vit"), data, tmp_path / "run", finetune=True, quiet=True, workers=0)
    model = tutee.load(tmp_path / "run")
    assert np.mean([model.predict(file)["confidence"] for file in sorted(data.glob("*/*"))[::10]]) < 0.75
