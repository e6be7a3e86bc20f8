"""A comparison of models as rows of text, for the terminal and the report."""

from tutee.evaluation.comparison import PROBES, Comparison, Contender, Difference
from tutee.evaluation.iou import MaskComparison
from tutee.model_io.model_card import public_name
from tutee.system.columns import aligned

_ROLES = {"trained": "not kept", "start": "start", "teacher": "teacher"}
_HEADINGS = {"knn": "kNN", "linear": "linear", "five_labels": "5 labels"}


def size_text(size: tuple[int, int]) -> str:
    return f"{size[0]} px" if size[0] == size[1] else f"{size[0]}x{size[1]} px"


def title(entry: Contender) -> str:
    return public_name(entry.name) + (f" ({_ROLES[entry.role]})" if entry.role in _ROLES else "")


def _twins(comparison: Comparison | MaskComparison, measure: str) -> str:
    if not comparison.twinned:
        return ""
    return (
        f" Another {comparison.twinned:,} have a twin in training and are left out; with them the first row's "
        f"{measure} would seem to be {comparison.entries[0].with_twins:.1%}."
    )


def caption(comparison: Comparison) -> str:
    return (
        f"{comparison.val_images:,} held-out images, by probes on {comparison.train_images:,} training images."
        f"{_twins(comparison, 'kNN accuracy')} The lead is the first row's in kNN, in points, with its 95% interval."
    )


def _lead(lead: Difference | None) -> str:
    return f"{100 * lead.mean:+.1f} ({100 * lead.low:+.1f} to {100 * lead.high:+.1f})" if lead else ""


def _cost(entry: Contender) -> tuple[str, str]:
    return (f"{entry.gflop:.3g}", f"{entry.parameters / 1e6:.1f}M") if entry.parameters else ("", "")


def rows(comparison: Comparison) -> list[list[str]]:
    probes = [probe for probe in PROBES if any(probe in entry.scores for entry in comparison.entries)]
    table = [["", "input", *(_HEADINGS[probe] for probe in probes), "balanced", "lead", "GFLOP", "weights"]]
    for entry in comparison.entries:
        table.append(
            [
                title(entry),
                size_text(entry.size),
                *(f"{entry.scores[probe]:.1%}" if probe in entry.scores else "" for probe in probes),
                f"{entry.balanced:.1%}",
                _lead(entry.lead.get("knn")),
                *_cost(entry),
            ]
        )
    return table


def lines(comparison: Comparison) -> list[str]:
    return [caption(comparison), *aligned(rows(comparison))]


def mask_caption(comparison: MaskComparison) -> str:
    return (
        f"{comparison.val_images:,} held-out masks, by a linear probe on {comparison.train_images:,} training masks."
        f"{_twins(comparison, 'mIoU')} The lead is the first row's, in points. Intervals are at 95%."
    )


def mask_rows(comparison: MaskComparison) -> list[list[str]]:
    return [["", "input", "mIoU", "interval", "lead", "GFLOP", "weights"]] + [
        [title(e), size_text(e.size), f"{e.miou:.1%}", "{:.1%} to {:.1%}".format(*e.interval), _lead(e.lead), *_cost(e)]
        for e in comparison.entries
    ]


def mask_class_rows(comparison: MaskComparison) -> list[list[str]]:
    entries = comparison.entries
    names = sorted(entries[0].per_class, key=entries[0].per_class.__getitem__)
    return [["class", *map(title, entries)]] + [
        [name, *(f"{e.per_class[name]:.1%}" if name in e.per_class else "" for e in entries)] for name in names
    ]


def mask_lines(comparison: MaskComparison) -> list[str]:
    return [mask_caption(comparison), *aligned(mask_rows(comparison))]
