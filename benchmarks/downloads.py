"""Timed runs beside the download, scored through timm and scikit-learn alone.

python benchmarks/downloads.py SCRATCH eurosat/train eurosat/val --seeds 0 1 2 -- adapt --labels none
python benchmarks/downloads.py SCRATCH cifar10/train cifar10/val -- pretrain --method distill --teacher ... --time 10m

The data are folders of class folders, or CSV files of path and label. Each run starts with an empty cache.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from tutee.model_io.kept_copy import open_copy


def labelled(data):
    if data.is_dir():
        return [(path, path.parent.name) for path in sorted(data.glob("*/*"))]
    with data.open(newline="") as file:
        return [(data.parent / path, label) for path, label in list(csv.reader(file))[1:]]


@torch.no_grad()
def features(model, transform, images):
    batches = (images[start : start + 128] for start in range(0, len(images), 128))
    inputs = (torch.stack([transform(Image.open(path).convert("RGB")) for path, _ in batch]) for batch in batches)
    return torch.cat([model(x).float() for x in inputs]).numpy(), np.array([label for _, label in images])


def scores(model, transform, train, val, bf16):
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        (x, y), (queries, truth) = (features(model.eval(), transform, images) for images in (train, val))
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    found = {"knn": knn.fit(x, y).score(queries, truth)}
    scaler = StandardScaler().fit(x)
    x, queries = scaler.transform(x), scaler.transform(queries)
    found["linear"] = LogisticRegression(C=0.1, max_iter=300).fit(x, y).score(queries, truth)
    random, few = np.random.default_rng(0), []
    for _ in range(10):
        rows = np.concatenate([random.permutation(np.flatnonzero(y == label))[:5] for label in np.unique(y)])
        few.append(LogisticRegression(max_iter=300).fit(x[rows], y[rows]).score(queries, truth))
    return {name: round(100 * float(score), 2) for name, score in (found | {"five labels": np.mean(few)}).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("scratch", "train", "val"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--bf16", action="store_true", help="Score in bf16, which some processors run far faster.")
    parser.add_argument("--scored", type=int, help="Score with only so many images of each part, taken evenly.")
    split = sys.argv.index("--")
    given, command = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    train, val, starts = labelled(given.train), labelled(given.val), {}
    if given.scored:
        train, val = (images[:: -(-len(images) // given.scored)] for images in (train, val))
    for seed in given.seeds:
        run, began = given.scratch / f"seed-{seed}", time.time()
        words = [*command, given.train, "--val", given.val, "--out", run, "--seed", seed]
        cache = {"TUTEE_CACHE": str(given.scratch / f"cache-{seed}")}
        subprocess.run([sys.executable, "-m", "tutee", *map(str, words)], env=os.environ | cache, check=True)
        result = {"seed": seed, "seconds": round(time.time() - began)}
        model = timm.create_model(f"local-dir:{run}/backbone", pretrained=True)
        config = timm.data.resolve_model_data_config(model)
        transform, size = timm.data.create_transform(**config), tuple(config["input_size"][1:])
        result |= {"size": size, "run": scores(model, transform, train, val, given.bf16)}
        if (run / "models/init").is_dir():
            if size not in starts:  # timm would resize the download's positions otherwise than transformers does.
                model.load_state_dict(open_copy(run / "models/init").create(size).state_dict())
                starts[size] = scores(model, transform, train, val, given.bf16)
            result["start"] = starts[size]
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
