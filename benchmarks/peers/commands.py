"""Whole commands from start to exit, under this tree's source or an earlier commit's."""

import compileall
import os
import subprocess
import sys
import tempfile
import time

_COMMANDS = {
    "moco": "pretrain {cifar10} --out {out} --method moco --steps 400",
    "adapt": "adapt {flowers} --out {out} --steps 200 --batch-size 64 --image-size 112",
    "embed": "embed resnet50 {photos} --out {out}.npz",
    "dry-run": "pretrain {small} --out {out} --dry-run",
    "check": "check {small}",
}


def command(given, name, source):
    """With compiled bytecode, as after an installation, and with nothing in tutee's cache."""
    compileall.compile_dir(source, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        words = [word.format(out=f"{scratch}/out", **vars(given)) for word in _COMMANDS[name].split()]
        environment = os.environ | {"PYTHONPATH": source, "TUTEE_CACHE": f"{scratch}/cache"}
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "tutee", *words], env=environment, check=True, stdout=subprocess.DEVNULL)
        return {"seconds": time.perf_counter() - start}
