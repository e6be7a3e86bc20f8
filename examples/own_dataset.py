"""Pretrain on a torch Dataset, follow the metrics with a callback, and evaluate the result.

python examples/own_dataset.py runs/digits
"""

import sys

import numpy as np
from sklearn.datasets import load_digits
from torch.utils.data import Dataset

import tutee


class Digits(Dataset):
    """Items are images without augmentation. A label may follow, and is used only for evaluation."""

    def __init__(self, part):
        digits = load_digits()  # Comes with scikit-learn.
        self.images, self.labels = (digits.images[part] * 255 / 16).astype(np.uint8), digits.target[part]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, number):
        return self.images[number], self.labels[number]


def main(out, steps=300):
    train, val, rows = Digits(slice(1400)), Digits(slice(1400, None)), []
    settings = {"views.flip": 0.0, "views.area": (0.7, 1.0)}  # A mirrored digit, or half of one, is another shape.
    tutee.pretrain(train, out, val=val, method="moco", steps=steps, settings=settings, callback=rows.append)
    print(f"The loss went from {rows[0]['loss']:.2f} to {rows[-1]['loss']:.2f}.")
    results = tutee.evaluate(out, train, val, probe="few-label")["results"]
    for name, found in results.items():
        print(f"{name}: {found['few-label']['5']['top1']:.1%} with five labels a class")
    return rows, results


if __name__ == "__main__":
    main(sys.argv[1])
