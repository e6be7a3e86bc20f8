"""A classifier on a backbone's embeddings. The class is in a folder's name, or else in the file's: scratch_12.jpg.

python examples/classifier.py runs/a labelled/ [new-photo.jpg ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tutee


def classes_of(paths):
    """The deepest level of folders that differs between the images, or else their names without the numbers."""
    levels = zip(*(Path(path).parent.parts[::-1] for path in paths), strict=False)
    names = [Path(path).stem.rstrip("0123456789").rstrip("_- ") for path in paths]
    for labels in (*levels, names):
        if 1 < len(set(labels)) < len(paths):
            return list(labels)
    raise tutee.InputError("neither the folders nor the file names give two classes; make one folder for each class")


def main(model, labelled, *images):
    with tempfile.TemporaryDirectory() as folder:
        tutee.embed(model, labelled, out := Path(folder, "labelled.npz"))
        with np.load(out) as stored:
            features, labels = stored["embeddings"], classes_of(stored["paths"].tolist())
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(features, labels)
    print(f"Fitted to {len(labels):,} images of {len(classifier.classes_)} classes.")

    backbone = tutee.load(model)
    for image in images:
        with torch.no_grad():
            chances = classifier.predict_proba(backbone(backbone.preprocess(image)[None]).numpy())[0]
        print(f"{image}: {classifier.classes_[chances.argmax()]} ({chances.max():.0%})")
    return classifier


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except tutee.InputError as error:
        sys.exit(f"error: {error}")
