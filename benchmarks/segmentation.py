"""`fit` and `predict` on CamVid as it unpacks, scored from the written masks by scikit-learn.

python benchmarks/segmentation.py SCRATCH streets [--model facebook/dinov2-small]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import jaccard_score

UNLABELLED = 11


def timed(*words):
    began = time.time()
    subprocess.run([sys.executable, "-m", "tutee", *map(str, words)], check=True)
    return round(time.time() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("streets", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small")
    given = parser.parse_args()
    run, masks, test = given.scratch / "run", given.scratch / "masks", given.streets / "test"
    seconds = {
        "fit": timed("fit", given.model, given.streets, "--val", test, "--ignore", UNLABELLED, "--out", run),
        "predict": timed("predict", run, test, "--out", masks),
    }
    names = sorted(path.name for path in masks.iterdir())
    truth, said = (np.stack([Image.open(folder / n) for n in names]) for folder in (given.streets / "testannot", masks))
    independent = jaccard_score(truth[truth != UNLABELLED], said[truth != UNLABELLED], average="macro")
    own = json.loads((run / "fit.json").read_text())["scores"]["miou"]
    print(json.dumps({"seconds": seconds, "miou": own, "from the written masks": independent}))


if __name__ == "__main__":
    main()
