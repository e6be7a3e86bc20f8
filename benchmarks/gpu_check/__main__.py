"""Everything that needs a GPU, in one command and one JSON file. With --device cpu it is a shorter rehearsal.

Each check is a process of its own with a time limit, so one that fails or hangs costs only itself.
"""

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tutee.methods import METHODS
from tutee.system.devices import cores

ROOT = Path(__file__).parents[2]
PRECISIONS = ("fp32", "tf32", "bf16")
_SHARE_FOR_CHECKS = 0.55  # Of the time. The benchmarks then have the machine to themselves.


def checks(device):
    """Commands by name, the quickest to tell most first. A rehearsal compiles only one method."""
    one = ["-m", "benchmarks.gpu_check.checks", device]
    found = {"resume": [*one, "resume"], "plans": [*one, "plans"]}
    for precision in PRECISIONS:
        found[f"align {precision}"] = [*one, "align", "eager", precision, ",".join(METHODS)]
    if device == "cuda":  # The tests that align are covered above.
        found["tests"] = [
            "-m",
            "pytest",
            "-q",
            "tests/training/test_cuda.py",
            "-k",
            "not method_aligns and not compiled",
        ]
        found["verbs and tasks"] = ["-m", "pytest", "-q", "tests/simulated/every_verb.py"]
        found["replay"] = ["-m", "pytest", "-q", "tests/training/test_cuda.py", "-k", "replayed"]
    for method in METHODS if device == "cuda" else ["simclr"]:
        precisions = ",".join(PRECISIONS if device == "cuda" else PRECISIONS[:1])
        found[f"align {method} compiled"] = [*one, "align", "compiled", precisions, method]
    return found


def benchmarks(device):
    options = ["--rounds", "1", "--device", device, "--precision", "bf16" if device == "cuda" else "fp32"]
    cases = [["dino-run"], ["dino", "dino-memory"], ["dinov2", "dinov2-memory"], ["mae"]]
    return {
        f"bench {names[0]}": ["-m", "benchmarks.peers", *names, *options, "--json", "RESULT"]
        for names in (cases if device == "cuda" else cases[:1])
    }


def attempt(words, deadline, threads=None):
    """The status, and whatever the command wrote to its result file even if it then failed."""
    if (began := time.monotonic()) >= deadline:
        return {"status": "not run", "seconds": 0}
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w+", errors="replace") as log:
        result = Path(scratch, "result.json")
        own = {"HF_HUB_OFFLINE": "1", "TUTEE_CACHE": f"{scratch}/cache", "RESULT": str(result)}
        own |= dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS") if threads else (), str(threads))
        command = [sys.executable, *(str(result) if word == "RESULT" else word for word in words)]
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | own, stdout=log, stderr=log, process_group=0)
        try:
            status = "failed" if process.wait(deadline - began) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        found = {"status": status, "seconds": round(time.monotonic() - began, 1), "output": log.read()[-3000:]}
        with contextlib.suppress(OSError, ValueError):
            found["result"] = json.loads(result.read_text())
        return found


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the checks whose names contain one of these")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=460, help="for all of it; default: %(default)s")
    parser.add_argument("--json", type=Path, default=Path("build/gpu-check.json"), help="default: %(default)s")
    given, began = parser.parse_args(), time.monotonic()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error('torch sees no CUDA device; to rehearse, give ARGS="--device cpu"')
    shared, alone = (
        {name: words for name, words in group.items() if not given.only or any(part in name for part in given.only)}
        for group in (checks(given.device), benchmarks(given.device))
    )
    if not shared | alone:
        parser.error(
            f"no check has such a name; choose from {', '.join(checks(given.device) | benchmarks(given.device))}"
        )
    name = torch.cuda.get_device_name() if given.device == "cuda" else "cpu: a rehearsal"
    machine = {"device": name, "cores": cores(), "torch": torch.__version__, "python": platform.python_version()}
    results = {name: {"status": "not run"} for name in shared | alone}

    def record(name, found):
        results[name] = found
        print(f"{name:28}{found['status']:11}{found['seconds']:6.0f} s", flush=True)
        given.json.write_text(json.dumps({"format": 1, "machine": machine, "checks": results}, indent=1))

    given.json.parent.mkdir(parents=True, exist_ok=True)
    halfway = began + given.seconds * (_SHARE_FOR_CHECKS if alone else 1)
    with ThreadPoolExecutor(cores()) as pool:
        for name, found in zip(
            shared, pool.map(lambda words: attempt(words, halfway, 1), shared.values()), strict=True
        ):
            record(name, found)
    for name, words in alone.items():
        record(name, attempt(words, began + given.seconds))
        for case in results[name].get("result", {}).get("cases", {}).values():
            print(f"  {case['title']}: {case['tutee']:.4g} against {case['baseline']:.4g} {case['unit']}")
    passed = sum(found["status"] == "passed" for found in results.values())
    print(f"{passed} of {len(results)} passed in {time.monotonic() - began:.0f} s. Wrote {given.json}.")
    sys.exit(passed < len(results))


if __name__ == "__main__":
    main()
