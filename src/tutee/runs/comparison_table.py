"""A comparison of models as rows of text, for the terminal and the report."""

from tutee.columns import aligned
from tutee.evaluation.comparison import PROBES, Comparison, Entry
from tutee.model_io.model_card import public_name

_ROLES = {"trained": "not kept", "start": "start", "teacher": "teacher"}
_HEADINGS = {"knn": "kNN", "linear": "linear", "five_labels": "5 labels"}


def size_text(size: tuple[int, int]) -> str:
    return f"{size[0]} px" if size[0] == size[1] else f"{size[0]}x{size[1]} px"


def title(entry: Entry) -> str:
    return public_name(entry.name) + (f" ({_ROLES[entry.role]})" if entry.role in _ROLES else "")


def caption(comparison: Comparison) -> str:
    return (
        f"{comparison.val_images:,} held-out images, by probes on {comparison.train_images:,} training images. "
        "The lead is the first row's in kNN, in points, with its 95% interval."
    )


def rows(comparison: Comparison) -> list[list[str]]:
    probes = [probe for probe in PROBES if any(probe in entry.scores for entry in comparison.entries)]
    table = [["", "input", *(_HEADINGS[probe] for probe in probes), "balanced", "lead", "GFLOP", "weights"]]
    for entry in comparison.entries:
        lead = entry.lead.get("knn")
        table.append(
            [
                title(entry),
                size_text(entry.size),
                *(f"{entry.scores[probe]:.1%}" if probe in entry.scores else "" for probe in probes),
                f"{entry.balanced:.1%}",
                f"{100 * lead.mean:+.1f} ({100 * lead.low:+.1f} to {100 * lead.high:+.1f})" if lead else "",
                *((f"{entry.gflop:.3g}", f"{entry.parameters / 1e6:.1f}M") if entry.parameters else ("", "")),
            ]
        )
    return table


def lines(comparison: Comparison) -> list[str]:
    return [caption(comparison), *aligned(rows(comparison))]
