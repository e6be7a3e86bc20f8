"""Tags and counts that follow from a data set's boxes: tutee beside scikit-learn on the features of `tutee embed`.

python -m benchmarks.box_tables SCRATCH DATA
"""

import csv
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import average_precision_score, mean_absolute_error
from sklearn.preprocessing import StandardScaler

import tutee
from tutee.config.limits import USUAL
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_split
from tutee.tasks.boxes.truth import read_annotated

_MODEL = "facebook/dinov2-small"
_LEAST_EACH_WAY = 5
_LOGISTIC = {"scoring": "neg_log_loss", "max_iter": 1000, "l1_ratios": (0,), "use_legacy_attributes": False}


def _rows(data):
    """Return each image's path, part and names of objects. Held-out images with a twin in training are left out."""
    split = open_split(Reading.of({"train": [data]}))
    for part, source in (("train", split.train), ("val", split.val)):
        for image in read_annotated(source, USUAL, {}):
            if not source.twinned()[image.number]:
                yield source.path(image.number), part, list(image.boxes.names)


def _fitted(scratch, task, paths, parts, cells):
    with (scratch / f"{task}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "split", "label"), *zip(paths, parts, cells, strict=True)])
    return tutee.fit(_MODEL, scratch / f"{task}.csv", scratch / task, task=task, overwrite=True, quiet=True)["scores"]


def main(scratch, data):
    scratch.mkdir(parents=True, exist_ok=True)
    paths, parts, objects = zip(*_rows(data), strict=True)
    train = np.array(parts) == "train"
    names = sorted({name for own in objects for name in own})
    has = np.array([[name in own for name in names] for own in objects])
    varies = np.minimum(has[train].sum(0), (~has[train]).sum(0)) >= _LEAST_EACH_WAY
    varies &= has[~train].any(0)
    has, names = has[:, varies], np.array(names)[varies]
    counts = np.array(list(map(len, objects)))

    tags = _fitted(scratch, "multi-label", paths, parts, [";".join(names[row]) or "[]" for row in has])
    numbers = _fitted(scratch, "regression", paths, parts, counts)
    embedded = tutee.embed(scratch / "regression", scratch / "regression.csv", quiet=True)
    assert embedded["paths"] == list(paths)
    features = StandardScaler().fit(embedded["embeddings"][train]).transform(embedded["embeddings"])

    precisions = []
    for truth in has.T:
        classifier = LogisticRegressionCV(**_LOGISTIC).fit(features[train], truth[train])
        precisions.append(average_precision_score(truth[~train], classifier.decision_function(features[~train])))
    ridge = RidgeCV(np.logspace(-1, 5, 13)).fit(features[train], counts[train])
    error = mean_absolute_error(counts[~train], ridge.predict(features[~train]))
    print(f"mean AP of {len(names)} names: tutee {tags['score']:.1%}, scikit-learn {np.mean(precisions):.1%}")
    print(f"mean absolute error: tutee {numbers['score']:.2f}, scikit-learn {error:.2f}")
    print(f"{numbers['coverage']:.1%} of {numbers['images']} held-out counts lie in their intervals")


if __name__ == "__main__":
    main(Path(sys.argv[1]), str(Path(sys.argv[2]).resolve()))
