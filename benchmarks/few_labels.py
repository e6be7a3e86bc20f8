"""`fit` on NEU's steel with five labels a class, over several draws of them.

python benchmarks/few_labels.py SCRATCH steel [--draws 5] [--model facebook/dinov2-small]

The last 60 images of each class are held out, and the labels are drawn from the other 240.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import tutee


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("steel", type=Path)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--model", default="facebook/dinov2-small")
    given, accuracies = parser.parse_args(), []
    classes = sorted({path.stem.rpartition("_")[0] for path in given.steel.glob("*.jpg")})
    given.scratch.mkdir(parents=True, exist_ok=True)
    for draw in range(given.draws):
        random, rows = np.random.default_rng(draw), ["image,label,split"]
        for name in classes:
            rows += [f"{name}_{n + 1}.jpg,{name},train" for n in random.permutation(240)[:5]]
            rows += [f"{name}_{n + 1}.jpg,{name},test" for n in range(240, 300)]
        (table := given.scratch / f"labels-{draw}.csv").write_text("\n".join(rows))
        scores = tutee.fit(given.model, given.steel, given.scratch / f"draw-{draw}", labels=table, quiet=True)["scores"]
        accuracies.append(scores["accuracy"])
        print(json.dumps({"accuracy": scores["accuracy"], "calibration error": scores["calibration"]["error"]}))
    print(f"Mean accuracy: {np.mean(accuracies):.1%}")


if __name__ == "__main__":
    main()
