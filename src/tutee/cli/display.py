"""Results as a person reads them."""

import math
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tutee.system.columns import aligned
from tutee.system.errors import printable, some

Result = Mapping[str, Any]


def _table(rows: Iterable[Sequence[str]], left: int = 1) -> None:
    print(*aligned(rows, left), sep="\n")


def _excess(row: Result) -> float:
    return row["relative"] / row["tolerance"] if row["tolerance"] > 0 else 0 if row["ok"] else math.inf


def alignment(result: Result) -> None:
    if "record" in result:
        print(f"Recorded in {result['record']}. Replay it anywhere with: tutee align --against {result['record']}")
        return
    rows = result["rows"]
    steps, failed = sorted({row["step"] for row in rows}), [row for row in rows if not row["ok"]]
    _table(
        [
            ("Set-up", f"{result['setup']}, steps {steps[0]} to {steps[-1]}"),
            ("Candidate", result["candidate"]),
            ("Reference", result["reference"]),
        ],
        2,
    )
    if failed:
        note = f" ({failed[0]['note']})" if failed[0]["note"] else ""
        print(f"\nNOT ALIGNED: {len(failed):,} of {len(rows):,} tensors differ.")
        print(f"First to diverge: {failed[0]['name']}, at step {failed[0]['step']}{note}.\n")
    else:
        print(f"\nALIGNED: all {len(rows):,} tensors agree.\n")
    shown = {row["name"]: row for row in failed[:1]}
    for row in sorted(failed or rows, key=_excess, reverse=True):
        if len(shown) < 6:
            shown.setdefault(row["name"], row)
    _table(
        [("tensor" if failed else "nearest to its tolerance", "step", "absolute", "relative", "tolerance", "cosine")]
        + [
            (
                name,
                str(row["step"]),
                *(f"{row[key]:.1e}" for key in ("absolute", "relative", "tolerance")),
                f"{row['cosine']:.6f}",
            )
            for name, row in shown.items()
        ]
    )
    print("", *result["notes"], sep="\n")


def timings(result: Result) -> None:
    _table(result["setup"].items(), 2)
    print()
    _table(
        [
            ("Input alone", f"{result['input_images_per_s']:,.1f} images/s"),
            ("Step alone", f"{result['step_images_per_s']:,.1f} images/s"),
            ("Together", f"{result['images_per_s']:,.1f} images/s"),
        ]
    )
    memory = f" Peak memory: {result['peak_memory_mb']:,.0f} MB." if result["peak_memory_mb"] else ""
    print(f"\nAn image costs {result['input_cpu_ms_per_image']:.2f} ms of host CPU.{memory}")
    print("A step, in ms:", ", ".join(f"{name} {ms:,.1f}" for name, ms in result["phases_ms"].items()))
    limits = {
        "input": "The input path is the limit.",
        "step": "The step is the limit.",
        "both": "Input and step compete.",
    }
    print(limits[result["limit"]], result["advice"])
    if "trace" in result:
        print(f"Open {result['trace']} in Perfetto for the timeline.")


def _listed(title: str, lines: Sequence[str], most: int = 10) -> None:
    if lines:
        more = [f"and {len(lines) - most:,} more; --json lists all"] if len(lines) > most else []
        print(f"\n{title}: {len(lines):,}", *(f"  {printable(line)}" for line in [*lines[:most], *more]), sep="\n")


def contents(result: Result) -> None:
    titled = {"Data": result, "Held out": result["val"], "Not used": result["unscored"]}
    parts = list(filter(None, titled.values()))
    print(f"Read as {result['layout']} (--layout chooses another reader), in {result['groups']:,} groups.\n")
    for title, part in titled.items():
        if not part:
            continue
        rows = [
            (title, part["location"]),
            ("Images", f"{part['images']:,} ({part['readable']:,} readable)"),
        ]
        if classes := part["classes"]:
            sizes = f"{min(classes.values()):,} to {max(classes.values()):,} images each"
            rows.append(("Classes", f"{len(classes):,} ({some(classes)}), {sizes}; {part['unlabelled']:,} unlabelled"))
        targets = {"Masks": "masks", "Boxes": "boxes", "Tags": "tags", "Numbers": "number"}
        rows += [(name, f"for {part[key]:,} images") for name, key in targets.items() if part[key]]
        if part["range"]:
            rows += [
                ("Sizes", ", ".join(f"{name} {height}x{width}" for name, (height, width) in part["sizes"].items())),
                ("Channels", ", ".join(f"{count} in {images:,} images" for count, images in part["channels"].items())),
                ("Values", f"{part['range'][0]:g} to {part['range'][1]:g}, as {' and '.join(part['dtypes'])}"),
            ]
        _table(rows, 2)
    problems = {
        "Unreadable": [f"{path}: {reason}" for part in parts for path, reason in part["unreadable"].items()],
        "Blank": [path for part in parts for path in part["blank"]],
        "Groups of duplicates": [some(group) for part in parts for group in part["duplicates"]],
        "Held-out images that have a twin in training": [f"{held} ({twin})" for twin, held in result["leaks"] or ()],
    }
    for title, lines in problems.items():
        _listed(title, lines)
    _listed("Notes", result["warnings"], len(result["warnings"]))
    if not any(problems.values()):
        print("\nNo unreadable, blank or identical images.")
    if "suspects" in result:
        _suspects(result)
    elif reason := result["not_checked"].get("leaks"):
        print(f"\nLeaks between the parts: not checked, as {reason}.")
    if result["table"]:
        print(f"\nWrote {printable(result['table'])}. Correct it where it is wrong, and give it as DATA.")


def _suspects(result: Result) -> None:
    from tutee.commands.cleaning import KINDS

    print()
    tables = result.get("tables", {})
    _table(
        [
            ("not checked", KINDS[kind].title, result["not_checked"][kind])
            if rows is None
            else (f"{len(rows):,}", KINDS[kind].title, tables.get(kind, ""))
            for kind, rows in result["suspects"].items()
        ],
        3,
    )
    if "report" in result:
        print(f"\nOpen {printable(result['report'])} for their pictures. --exclude and --labels take the tables back.")
    else:
        print("\n--report FILE.html shows them and writes them as tables; --json lists them.")


def _scores(result: Result) -> None:
    print(printable(result["verdict"]))
    if scores := result["scores"]:
        key, counted = ("recall", "images") if scores["miou"] is None else ("iou", "pixels")
        weakest = sorted(((s[key], name, s["count"]) for name, s in scores["per_class"].items() if s[key] is not None))
        print()
        heading = "Weakest classes" if weakest[12:] else "By class", {"iou": "IoU"}.get(key, key), counted
        _table([heading, *((name, f"{score:.1%}", f"{count:,}") for score, name, count in weakest[:12])])


def fitted(result: Result) -> None:
    _scores(result)
    _listed("Unreadable", [f"{path}: {reason}" for path, reason in result["skip_reasons"].items()])
    run, out = (
        shlex.quote(printable(result["out"])),
        "masks/" if result["task"] == "segmentation" else "predictions.csv",
    )
    report = printable(os.path.join(result["out"], "report.html"))
    scores = result["scores"]
    content = "each class's score" + " and the mistakes" * (scores["accuracy"] < 1) if scores else None
    print(f"\nOpen {report} for {content}." if content else f"\nThe report is {report}.", "To use the model:\n")
    print(f"tutee predict {run} IMAGES --out {out}")


def predicted(result: Result) -> None:
    kind = "masks" if result["task"] == "segmentation" else "predictions"
    print(f"Wrote {result['images']:,} {kind} to {printable(result['out'])}.")
    if result["verdict"]:
        _scores(result)
    _remarks(result)


def _remarks(result: Result) -> None:
    _listed("Unreadable", [f"{path}: {reason}" for path, reason in result["skip_reasons"].items()])
    _listed("Notes", result["notices"])


def _percent(score: Result, key: str) -> str:
    low, high = score[f"{key}_interval"]
    return f"{score[key]:.1%} ({100 * low:.1f}-{100 * high:.1f})"


def _probes(found: Result) -> dict[str, Result]:
    few = {f"{shots} label{'s' * (shots != '1')} a class": score for shots, score in found.get("few-label", {}).items()}
    named = {"kNN, k = 20": found["knn"], "linear": found.get("linear"), **few, "fine-tuned": found.get("finetune")}
    return {name: score for name, score in named.items() if score}


def evaluation(result: Result) -> None:
    from tutee.evaluation.iou import MaskComparison
    from tutee.runs import comparison_table

    for found in result["results"].values() if "verdict" in result else ():
        print(printable(found["model"]), end=": ")
        _scores(found)
    if "comparison" in result:
        _accuracies(result)
    if "segmentation" in result:
        masks = MaskComparison(**result["segmentation"])
        print(*([""] if "comparison" in result else []), *comparison_table.mask_lines(masks), "", sep="\n")
        _table(comparison_table.mask_class_rows(masks)[:13])
    if result["report"]:
        print(f"\nOpen {printable(result['report'])} for every class.")
    _remarks(result)


def _accuracies(result: Result) -> None:
    from tutee.evaluation.comparison import Comparison
    from tutee.runs import comparison_table

    print(*comparison_table.lines(Comparison(**result["comparison"])), sep="\n")
    print(f"\nThe model is {printable(result['model'])}. In brackets, each score's own 95% interval.")
    columns = {name: _probes(found) for name, found in result["results"].items()}
    own = columns["model"]
    for key in ("top1", "top5"):
        if result["results"]["model"]["knn"][key] is not None:
            print()
            rows = ((probe, *(_percent(column[probe], key) for column in columns.values())) for probe in own)
            _table([(f"Top-{key[-1]}", *columns), *rows])
    probe = next(name for name in ("fine-tuned", "linear", "kNN, k = 20") if name in own)
    classes = sorted(own[probe]["per_class"], key=lambda name: own[probe]["per_class"][name]["top1"])
    title = f"{'Weakest classes' if classes[12:] else 'By class'} ({probe})"
    print()
    rows = ((name, *(_percent(c[probe]["per_class"][name], "top1") for c in columns.values())) for name in classes[:12])
    _table([(title, *columns), *rows])


def embedding(result: Result) -> None:
    print(f"Wrote {result['images']:,} embeddings of width {result['width']} to {printable(result['out'])}.")
    if shape := result.get("patch_shape"):
        print(f"Each image also has {shape[0]} x {shape[1]} patches of width {shape[2]}.")
    _remarks(result)


def exported(result: Result) -> None:
    print(f"Wrote {printable(result['out'])}. Loaded back, its outputs agree to {result['error']:.0e}. To use it:\n")
    print(result["usage"])
    _listed("Notes", result["notices"])
