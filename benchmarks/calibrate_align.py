"""The largest error of clean runs over many seeds, beside `tutee align`'s tolerances.

python benchmarks/calibrate_align.py [--seeds 10] [--only WORD]
"""

import argparse
import os
import tempfile
from collections import defaultdict

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
from torch.utils.data import TensorDataset

import tutee
from tutee.parallel.launch import launch

SMALL = {
    "backbone.name": "vit_mini",
    "backbone.args": {"embed_dim": 64, "depth": 2, "num_heads": 2},
    "backbone.drop_path": 0.1,
    "views.size": 16,
}
EXTRA = {
    "dino": {"views.local_crops": 2, "views.local_size": 8, "method.hidden_dim": 64, "method.out_dim": 256},
    "distill": {"method.teacher_size": 16},
}
ALONE = {
    "fp32": {},
    "accumulation": {"micro_batch_size": 3},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "compile": {"compile": True},
}
SPREAD = {name: {"plan": name, "micro_batch_size": 4} for name in ("ddp", "fsdp")}
SPREAD |= {name: {"schedule": name, "micro_batch_size": 4} for name in ("gpipe", "1f1b", "tspipe")}
SHARED_TOLERANCE = {"teacher": "stage", "student": "stage", "statistic": "loss"}


def sweep(cases, seeds):
    for method, name, options in cases:
        worst = defaultdict(lambda: (0, 0))
        alarms = []
        for seed in range(seeds):
            result = tutee.align(method=method, seed=seed, steps=2, settings=SMALL | EXTRA.get(method, {}), **options)
            if result.get("first_divergence"):
                alarms.append(result["first_divergence"])
            for row in result.get("rows", ()):
                kind = row["name"].partition("/")[0]
                kind = SHARED_TOLERANCE.get(kind, kind)
                worst[kind] = max(worst[kind], (row["relative"] / row["tolerance"], row["relative"]))
        if worst:
            cells = (f"{kind} {error:.0e} ({share:.0%})" for kind, (share, error) in worst.items())
            print(f"{method:8}{name:13}{len(alarms)} alarms in {seeds}:", ", ".join(cells), *alarms[:1], flush=True)


def spread_sweep(cases, seeds):
    torch.distributed.init_process_group("gloo")  # Once, rather than for each seed.
    sweep(cases, seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", nargs="+", default=[*ALONE, *SPREAD])
    args = parser.parse_args()

    def cases(resolved_runs):
        return [
            (method, name, options)
            for name, options in resolved_runs.items()
            if name in args.only
            for method in ("dino", "hpm")
        ]

    others = [(method, "fp32", {}) for method in ("byol", "moco", "mae", "inpaint") if "fp32" in args.only]
    print("In brackets: the share of its tolerance that the worst row used.")
    with tempfile.TemporaryDirectory() as scratch:
        if others:  # Any model serves as the teacher.
            noise = TensorDataset(torch.rand(8, 3, 16, 16))
            tutee.pretrain(noise, scratch, method="mae", steps=1, settings=SMALL, quiet=True)
            others.append(("distill", "fp32", {"teacher": scratch}))
        sweep(others + cases(ALONE), args.seeds)
    if cases(SPREAD):
        launch(2, spread_sweep, cases(SPREAD), args.seeds)


if __name__ == "__main__":
    main()
