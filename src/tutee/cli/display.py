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
    if row["tolerance"] > 0:
        return row["relative"] / row["tolerance"]
    return 0 if row["ok"] else math.inf


def alignment(result: Result) -> None:
    if "record" in result:
        print(f"Recorded in {result['record']}. Replay it anywhere with: tutee align --against {result['record']}")
        return
    rows = result["rows"]
    steps = sorted({row["step"] for row in rows})
    failed = [row for row in rows if not row["ok"]]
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
    table = [
        ["tensor" if failed else "nearest to its tolerance", "step", "absolute", "relative", "tolerance", "cosine"]
    ]
    for name, row in shown.items():
        errors = [f"{row[key]:.1e}" for key in ("absolute", "relative", "tolerance")]
        table.append([name, str(row["step"]), *errors, f"{row['cosine']:.6f}"])
    _table(table)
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
    parts = {title: part for title, part in titled.items() if part}
    print(f"Read as {result['layout']} (--layout chooses another reader), in {result['groups']:,} groups.\n")
    for title, part in parts.items():
        _table([(title, part["location"]), *_targets(part), *_pixels(part)], 2)

    problems = _problems(list(parts.values()), result["leaks"] or ())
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


def _targets(part: Result) -> list[tuple[str, str]]:
    rows = [("Images", f"{part['images']:,} ({part['readable']:,} readable)")]
    if classes := part["classes"]:
        sizes = f"{min(classes.values()):,} to {max(classes.values()):,} images each"
        rows.append(("Classes", f"{len(classes):,} ({some(classes)}), {sizes}; {part['unlabelled']:,} unlabelled"))
    for title, key in (("Masks", "masks"), ("Boxes", "boxes"), ("Tags", "tags"), ("Numbers", "number")):
        if part[key]:
            rows.append((title, f"for {part[key]:,} images"))
    if counts := part["box_classes"]:
        rows.append(("Objects", f"{sum(counts.values()):,} of {len(counts):,} classes ({some(counts)})"))
    return rows


def _pixels(part: Result) -> list[tuple[str, str]]:
    if not part["range"]:
        return []
    return [
        ("Sizes", ", ".join(f"{name} {height}x{width}" for name, (height, width) in part["sizes"].items())),
        ("Channels", ", ".join(f"{count} in {images:,} images" for count, images in part["channels"].items())),
        ("Values", f"{part['range'][0]:g} to {part['range'][1]:g}, as {' and '.join(part['dtypes'])}"),
    ]


def _problems(parts: Sequence[Result], leaks: Iterable[Sequence[str]]) -> dict[str, list[str]]:
    return {
        "Unreadable": [f"{path}: {reason}" for part in parts for path, reason in part["unreadable"].items()],
        "Blank": [path for part in parts for path in part["blank"]],
        "Faulty boxes": [
            f"{path}: {fault}" for part in parts for path, faults in part["box_faults"].items() for fault in faults
        ],
        "Groups of duplicates": [some(group) for part in parts for group in part["duplicates"]],
        "Held-out images that have a twin in training": [f"{held_out} ({twin})" for twin, held_out in leaks],
    }


def _suspects(result: Result) -> None:
    from tutee.commands.cleaning import KINDS

    print()
    tables = result.get("tables", {})
    rows = []
    for kind, suspects in result["suspects"].items():
        if suspects is None:
            rows.append(("not checked", KINDS[kind].title, result["not_checked"][kind]))
        else:
            rows.append((f"{len(suspects):,}", KINDS[kind].title, tables.get(kind, "")))
    _table(rows, 3)
    if "report" in result:
        print(f"\nOpen {printable(result['report'])} for their pictures. --exclude and --labels take the tables back.")
    else:
        print("\n--report FILE.html shows them and writes them as tables; --json lists them.")


def _scores(result: Result) -> None:
    from tutee import tasks

    print(printable(result["verdict"]))
    if result["scores"] and (rows := tasks.named(result["task"]).scores_type(**result["scores"]).summary_rows()):
        print()
        _table(rows)


def _unreadable(result: Result) -> None:
    _listed("Unreadable", [f"{path}: {reason}" for path, reason in result["skip_reasons"].items()])


def _remarks(result: Result) -> None:
    _unreadable(result)
    _listed("Notes", result["notices"])


def fitted(result: Result) -> None:
    from tutee import tasks
    from tutee.runs.fitted import Fit

    _scores(result)
    if result["description"]:
        print(f"\n{result['description']}")
    if rows := Fit.model_validate(result).comparison_rows():
        print()
        _table(rows)
    _unreadable(result)
    if result["to_label"]:
        table = printable(os.path.join(result["out"], result["to_label"]))
        print(f"\n{table} lists the images whose labels would tell most. Fill it in, and add it to --labels.")
    report = printable(os.path.join(result["out"], "report.html"))
    if result["scores"]:
        print(f"\nOpen {report} for the details and any mistakes. To use the model:\n")
    else:
        print(f"\nThe report is {report}. To use the model:\n")
    run = shlex.quote(printable(result["out"]))
    print(f"tutee predict {run} IMAGES --out {tasks.named(result['task']).writer.example}")


def predicted(result: Result) -> None:
    from tutee import tasks

    print(f"Wrote {result['images']:,} {tasks.named(result['task']).writer.noun} to {printable(result['out'])}.")
    if result["verdict"]:
        _scores(result)
    _remarks(result)


def evaluation(result: Result) -> None:
    from tutee import tasks

    if "verdict" in result:  # The models were fitted ones, and were scored as they are.
        for found in result["results"].values():
            print(printable(found["model"]), end=": ")
            _scores(found)
    probers = [task.prober for task in tasks.TASKS if task.prober and task.prober.table_type.key in result]
    if probers:
        print("\n\n".join("\n".join(prober.lines(result)) for prober in probers))
    if result["report"]:
        print(f"\nOpen {printable(result['report'])} for every class.")
    _remarks(result)


def embedding(result: Result) -> None:
    print(f"Wrote {result['images']:,} embeddings of width {result['width']} to {printable(result['out'])}.")
    if shape := result.get("patch_shape"):
        print(f"Each image also has {shape[0]} x {shape[1]} patches of width {shape[2]}.")
    _remarks(result)


def nearest(result: Result) -> None:
    if result["out"]:
        print(
            f"Wrote the nearest {len(result['paths']):,} of {result['images']:,} images to {printable(result['out'])}."
        )
    else:
        for path, similarity in zip(result["paths"], result["similarities"], strict=True):
            print(f"{similarity:6.3f}  {printable(path)}")
    _remarks(result)


def exported(result: Result) -> None:
    print(f"Wrote {printable(result['out'])}. Loaded back, its outputs agree to {result['error']:.0e}. To use it:\n")
    print(result["usage"])
    _listed("Notes", result["notices"])
