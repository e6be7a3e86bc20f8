"""Small charts for a fitted run's report, each as the address of an <img>."""

import io
from typing import Any

import numpy as np
from PIL import Image

from tutee.data.thumbnails import data_uri

_SIDE = 720
_MOST_DOTS = 5000


def _axes() -> Any:
    from matplotlib.figure import Figure  # Slow to import.

    axes = Figure(figsize=(6, 3.6), dpi=_SIDE / 6, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _as_uri(axes: Any) -> str:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="png")
    return data_uri(Image.open(buffer).convert("RGB"), _SIDE)


def scatter_chart(truth: np.ndarray, predicted: np.ndarray, margin: float) -> str:
    axes = _axes()
    ends = np.array([min(truth.min(), predicted.min()), max(truth.max(), predicted.max())])
    axes.fill_between(ends, ends - margin, ends + margin, color="#dde3ea")
    axes.plot(ends, ends, color="#5b6470", linewidth=1)
    step = 1 + len(truth) // _MOST_DOTS
    axes.scatter(truth[::step], predicted[::step], s=12, color="#0b6bcb")
    axes.set(xlabel="true", ylabel="predicted")
    return _as_uri(axes)


def score_chart(good: np.ndarray, defective: np.ndarray, threshold: float) -> str:
    axes = _axes()
    bins = np.histogram_bin_edges(np.concatenate([good, defective, [threshold]]), 40)
    axes.hist([good, defective], bins, stacked=True, color=["#2e9e6b", "#c9362b"], label=["good", "defective"])
    axes.axvline(threshold, color="#5b6470", label="threshold")
    axes.set(xlabel="score", ylabel="images")
    axes.legend(frameon=False)
    return _as_uri(axes)
