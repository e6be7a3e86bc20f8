"""The figures of the label probes, as the terminal shows them."""

from collections.abc import Mapping
from typing import Any

from tutee.system.columns import aligned
from tutee.system.errors import printable

Figures = Mapping[str, Any]

_KNN = "kNN, k = 20"
_CLASSES_SHOWN = 12


def accuracy_lines(model: str, results: Mapping[str, Figures]) -> list[str]:
    """Return tables with one column for each model in `results`: top-1, top-5, and the weakest classes."""
    columns = {name: _by_probe(figures) for name, figures in results.items()}
    own = columns["model"]
    lines = ["", f"The model is {printable(model)}. In brackets, each score's own 95% interval."]
    for key, title in (("top1", "Top-1"), ("top5", "Top-5")):
        if own[_KNN][key] is not None:
            rows = [[probe, *(_cell(column[probe], key) for column in columns.values())] for probe in own]
            lines += ["", *aligned([[title, *columns], *rows])]

    probe = next(name for name in ("fine-tuned", "linear", _KNN) if name in own)
    per_class = own[probe]["per_class"]
    weakest = sorted(per_class, key=lambda name: per_class[name]["top1"])
    title = "Weakest classes" if len(weakest) > _CLASSES_SHOWN else "By class"
    rows = [
        [name, *(_cell(column[probe]["per_class"][name], "top1") for column in columns.values())]
        for name in weakest[:_CLASSES_SHOWN]
    ]
    return [*lines, "", *aligned([[f"{title} ({probe})", *columns], *rows])]


def _by_probe(figures: Figures) -> dict[str, Figures]:
    titled = {_KNN: figures["knn"], "linear": figures.get("linear")}
    for shots, own in figures.get("few-label", {}).items():
        titled["1 label a class" if shots == "1" else f"{shots} labels a class"] = own
    titled["fine-tuned"] = figures.get("finetune")
    return {title: own for title, own in titled.items() if own}


def _cell(figures: Figures, key: str) -> str:
    low, high = figures[f"{key}_interval"]
    return f"{figures[key]:.1%} ({100 * low:.1f}-{100 * high:.1f})"
