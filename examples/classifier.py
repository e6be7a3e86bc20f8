"""A classifier on a backbone's embeddings, for folders with one subfolder a class.

python examples/classifier.py runs/a labelled/ new-photo.jpg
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


def main(model, labelled, *images):
    with tempfile.TemporaryDirectory() as folder:
        tutee.embed(model, labelled, out := Path(folder, "labelled.npz"))
        with np.load(out) as stored:
            features, labels = stored["embeddings"], [Path(path).parent.name for path in stored["paths"]]
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(features, labels)

    backbone = tutee.load(model)
    with torch.no_grad():
        new = backbone(torch.stack([backbone.preprocess(image) for image in images])).numpy()
    for image, label, chances in zip(images, classifier.predict(new), classifier.predict_proba(new), strict=True):
        print(f"{image}: {label} ({chances.max():.0%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
