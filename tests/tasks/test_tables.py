import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from tutee.evaluation.scores import HeldOut
from tutee.runs.verdict import by_tables
from tutee.tasks.classes.table import Comparison, Predictions

TRUTH = np.arange(1000) % 4


def independent(count):
    return HeldOut(np.arange(count), np.zeros(count, bool))


def model(role, right, gflop=1.0, linear=None):
    """Right on the first `right` images."""
    said = {
        probe: [np.where(np.arange(1000) < n, TRUTH, (TRUTH + 1) % 4).tolist()]
        for probe, n in (("knn", right), ("linear", linear or right))
    }
    return Predictions(
        role=role, name=role, size=(8, 8), gflop=gflop, parameters=1, images=list(range(1000)), classes=said
    )


def test_scores_by_class_are_scikit_learns_on_the_images_that_all_could_read():
    random = np.random.default_rng(0)
    truth, said = random.choice(3, 200, p=[0.7, 0.2, 0.1]), random.choice(3, 200)
    about = {"name": "a", "size": (8, 8), "gflop": 1, "parameters": 1}
    order = random.permutation(200)
    first = Predictions(role="model", images=order.tolist(), classes={"knn": [said[order].tolist()]}, **about)
    second = Predictions(role="baseline", images=list(range(150)), classes={"knn": [truth[:150].tolist()]}, **about)
    own, other = Comparison.of([first, second], truth, independent(200), list("abc"), 9).entries
    assert own.balanced == pytest.approx(balanced_accuracy_score(truth[:150], said[:150]))
    assert own.confusion == confusion_matrix(truth[:150], said[:150]).tolist()
    assert other.lead["knn"].mean == pytest.approx(own.scores["knn"] - 1)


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
        (model("model", 900), [model("untrained", 400), model("pixels", 500)], "It worked"),
        (model("model", 900), [model("untrained", 400), model("pixels", 920)], "raw pixels"),
        (model("model", 300), [model("untrained", 400), model("pixels", 200)], "got worse"),
        (model("model", 500), [model("teacher", 735, 40)], "teacher is better"),
        (model("model", 700), [model("teacher", 735, 40), model("baseline", 720)], "teacher is better"),
    ],
)
def test_the_verdict_is_against_the_best_that_the_user_had(own, others, words):
    sentence = by_tables([Comparison.of([own, *others], TRUTH, independent(1000), list("abcd"), 9)]).sentence
    assert words in sentence
    assert ("It worked" in sentence) == (words == "It worked")
