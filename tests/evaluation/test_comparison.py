import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from tutee.evaluation.comparison import Predictions, compare, paired_difference
from tutee.evaluation.cost import cost_of
from tutee.evaluation.knn import leave_one_out
from tutee.nets.backbones.architecture import Architecture
from tutee.runs.verdict import against_alternatives

TRUTH = np.arange(1000) % 4


def model(role, right, gflop=1.0, linear=None):
    """Right on the first `right` images."""
    said = {
        probe: [np.where(np.arange(1000) < n, TRUTH, (TRUTH + 1) % 4).tolist()]
        for probe, n in (("knn", right), ("linear", linear or right))
    }
    return Predictions(
        role=role, name=role, size=(8, 8), gflop=gflop, parameters=1, images=list(range(1000)), classes=said
    )


def test_the_interval_is_the_paired_one_and_tiles_count_once():
    ours, theirs = np.random.default_rng(0).random((2, 800)) < [[0.8], [0.7]]
    differences = ours.astype(float) - theirs
    found, expected = (
        paired_difference(differences, np.arange(800)),
        ttest_rel(1.0 * ours, 1.0 * theirs).confidence_interval(),
    )
    assert (found.low, found.high) == pytest.approx(expected, abs=3e-4)
    tiled = paired_difference(differences.repeat(9), np.arange(800).repeat(9))
    assert tiled.model_dump() == pytest.approx(found.model_dump())
    assert paired_difference(np.ones(3), np.arange(3)).low < 0  # Three images prove nothing.


def test_scores_by_class_are_scikit_learns_on_the_images_that_all_could_read():
    random = np.random.default_rng(0)
    truth, said = random.choice(3, 200, p=[0.7, 0.2, 0.1]), random.choice(3, 200)
    about = {"name": "a", "size": (8, 8), "gflop": 1, "parameters": 1}
    order = random.permutation(200)
    first = Predictions(role="model", images=order.tolist(), classes={"knn": [said[order].tolist()]}, **about)
    second = Predictions(role="baseline", images=list(range(150)), classes={"knn": [truth[:150].tolist()]}, **about)
    own, other = compare([first, second], truth, np.arange(200), list("abc"), 9).entries
    assert own.balanced == pytest.approx(balanced_accuracy_score(truth[:150], said[:150]))
    assert own.confusion == confusion_matrix(truth[:150], said[:150]).tolist()
    assert other.lead["knn"].mean == pytest.approx(own.scores["knn"] - 1)


def test_leaving_one_group_out_is_scikit_learns():
    random = np.random.default_rng(0)
    groups = np.arange(40).repeat(3)
    labels, features = groups % 3, random.normal(size=(40, 6))[groups] + 0.1 * random.normal(size=(120, 6))
    features[:, 0] += labels
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    expected = (cross_val_predict(knn, features, labels, groups=groups, cv=LeaveOneGroupOut()) == labels).mean()
    assert leave_one_out(*map(torch.from_numpy, (features, labels, groups)))[0] == pytest.approx(expected)


def test_costs_are_the_published_ones():
    """timm's table gives 1.82 and 4.61 G multiplications."""
    for name, multiplications in (("resnet18", 1.82), ("vit_small_patch16_224", 4.61)):
        assert cost_of(Architecture(name), (224, 224), 3).gflop == pytest.approx(2 * multiplications, rel=0.01)


@pytest.mark.parametrize(
    ("own", "others", "words"),
    [
        (model("model", 900), [model("start", 800)], "It worked"),
        (model("model", 900), [model("start", 800), model("baseline", 950)], "baseline is better"),
        (model("model", 900), [model("start", 800), model("baseline", 901)], "No clear gain"),
        (model("model", 900), [model("start", 800, linear=910)], "does better by the linear probe"),
        (model("model", 900), [model("start", 800), model("pixels", 920)], "raw pixels"),
        (
            model("model", 700),
            [model("teacher", 735, 40), model("untrained", 400)],
            "within 4 points at 1/40 of the cost",
        ),
        (model("model", 700), [model("teacher", 735, 3)], "teacher is better"),
        (model("model", 733, linear=400), [model("teacher", 735, 40)], "No clear gain"),
        (model("model", 500), [model("teacher", 735, 40)], "teacher is better"),
        (model("model", 700), [model("teacher", 735, 40), model("baseline", 720)], "teacher is better"),
    ],
)
def test_the_verdict_is_against_the_best_that_the_user_had(own, others, words):
    sentence = against_alternatives(compare([own, *others], TRUTH, np.arange(1000), list("abcd"), 9)).sentence
    assert words in sentence
    assert ("It worked" in sentence) == (words == "It worked")
