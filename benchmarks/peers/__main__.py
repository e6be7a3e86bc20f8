"""tutee beside its baselines: each in turn, in fresh processes, several times. See docs/performance.md."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.peers import inputs, measure
from benchmarks.peers.cases import CASES, WITHOUT_ONEDNN
from tutee.nets.layers.linear import onednn_is_faster
from tutee.system.devices import cores

_NOT_DATA = {"released": "the repository's history", "anomalib": "`pip install anomalib`"}
_DEFAULTS = "cpu", "fp32", False


def arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--data", type=Path, help="holds the data sets; the steps need none")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--knn-rounds", type=int, default=1, help="each takes over thirty minutes")
    parser.add_argument("--knn-seconds", type=int, default=600, help="of training on each side")
    parser.add_argument("--embedded-images", type=int, default=8000, help="of EuroSAT's")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--compile", action="store_true", help="on both sides")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="default: %(default)s")
    given = parser.parse_args()
    if strange := set(given.cases) - CASES.keys() - WITHOUT_ONEDNN.keys():
        parser.error(f"no case {', '.join(strange)}; choose from {', '.join(CASES)}")
    if min(given.rounds, given.knn_rounds, given.knn_seconds, given.embedded_images) < 1:
        parser.error("rounds, seconds and images must be at least 1")
    if given.data and not given.data.is_dir():
        parser.error(f"{given.data} is not a folder")
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    return given


def in_fresh_process(options, measurement):
    command = [sys.executable, "-m", "benchmarks.peers.one", json.dumps(options), *measurement.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{measurement} failed:\n{done.stderr}")
    print(f"  {measurement}: {done.stdout.splitlines()[-1]}", file=sys.stderr, flush=True)
    return json.loads(done.stdout.splitlines()[-1])


def compared(case, measured, peak, knn_seconds):
    """Ratios are taken within a round. Above 1 tutee is ahead, except that memory is its share of the baseline's."""
    theirs, ours = ([row[case.key] for row in measured[side]] for side in (case.baseline, case.ours))
    ratios = [a / b if case.key in ("ms", "seconds", "launches") else b / a for a, b in zip(theirs, ours, strict=True)]
    result = {"title": case.title, "against": case.baseline.split()[0].replace("plain", "--no-fast"), "unit": case.unit}
    result |= {"baseline": statistics.median(theirs), "tutee": statistics.median(ours), "target": case.target}
    result |= {"ratio": (ratio := statistics.median(ratios)), "spread": [min(ratios), max(ratios)], "met": None}
    if case.key == "knn" and case.target:
        in_time = all(row["seconds"] <= knn_seconds for row in measured[case.ours])
        result["met"] = result["tutee"] >= case.target and ratio > 1 and in_time
    elif case.target:
        result["met"] = ratio <= case.target if case.key == "mb" else ratio >= case.target
    if case.key == "seconds" and "operations" in measured[case.ours][0]:
        sides = {"baseline": case.baseline, "tutee": case.ours}
        result["share_of_peak"] = {
            name: measured[side][0]["operations"] / result[name] / peak for name, side in sides.items()
        }
    return result


def show(results):
    print(
        f"\n{'case':40}{'against':10}{'baseline':>9}{'tutee':>9} {'':9}{'ratio (spread)':24}{'target':14}share of peak"
    )
    for r in results.values():
        ratio = f"{r['ratio']:.2f} ({r['spread'][0]:.2f} to {r['spread'][1]:.2f})"
        target = "" if r["met"] is None else f"{r['target']:g}, {'met' if r['met'] else 'MISSED'}"
        shares = ", ".join(f"{share:.0%}" for share in r.get("share_of_peak", {}).values())
        print(
            f"{r['title']:40}{r['against']:10}{r['baseline']:9.4g}{r['tutee']:9.4g} {r['unit']:9}"
            f"{ratio:24}{target:14}{shares}"
        )


def main():
    given = arguments()
    known = CASES | WITHOUT_ONEDNN
    by_default = known if given.device == "cpu" and given.precision == "fp32" and onednn_is_faster() else CASES
    cases = {name: known[name] for name in given.cases or by_default}
    measured, peak, wanted = {}, 0.0, {need for case in cases.values() for need in case.needs}
    with tempfile.TemporaryDirectory() as scratch:
        folders = inputs.find(given.data, Path(scratch), wanted, given.embedded_images)
        for name in list(cases):
            if missing := [need for need in cases[name].needs if need not in folders]:
                need = _NOT_DATA.get(missing[0], f"{missing[0]}/ in --data")
                print(f"Skipping {name}: it needs {need}.", file=sys.stderr)
                del cases[name]
            elif "released" in cases[name].needs and (given.device, given.precision, given.compile) != _DEFAULTS:
                print(f"Skipping {name}: whole commands are timed with their default options.", file=sys.stderr)
                del cases[name]
        if not cases:
            sys.exit("Nothing to measure.")
        options = {"device": given.device, "precision": given.precision, "compile": given.compile, **folders}
        options["knn_seconds"] = given.knn_seconds
        for number in range(max(given.rounds, given.knn_rounds)):
            due = [
                case for case in cases.values() if number < (given.knn_rounds if case.key == "knn" else given.rounds)
            ]
            order = sorted(
                {side for case in due for side in (case.baseline, case.ours)}, key=lambda m: (m.split()[1:3], m)
            )
            peak = max(peak, measure.matrix_peak(given.device, given.precision))
            for measurement in order[:: -1 if number % 2 else 1]:  # Neither side always goes first.
                measured.setdefault(measurement, []).append(
                    in_fresh_process(options | {"count": not number}, measurement)
                )
    machine = {
        "device": torch.cuda.get_device_name() if given.device == "cuda" else torch.cpu.get_capabilities()["cpu_name"],
        "cores": cores(),
        "precision": given.precision,
        "compile": given.compile,
        "knn_seconds": given.knn_seconds,
        "embedded_images": given.embedded_images,
        "matrix_peak_gflops": round(peak / 1e9),
        **{name: metadata.version(name) for name in ("torch", "timm", "lightly")},
    }
    results = {name: compared(case, measured, peak, given.knn_seconds) for name, case in cases.items()}
    show(results)
    given.json.parent.mkdir(parents=True, exist_ok=True)
    given.json.write_text(json.dumps({"machine": machine, "cases": results, "measurements": measured}, indent=1))
    print("\n" + ", ".join(f"{name} {value}" for name, value in machine.items()) + f"\nWrote {given.json}.")


if __name__ == "__main__":
    main()
