"""The simulated device takes over a whole process, so its tests run in one of their own."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.heavy
@pytest.mark.parametrize("file", ["every_verb.py", "traffic.py"])
def test_on_the_simulated_device(file, tmp_path):
    here = Path(__file__).parent
    options = ["-p", "tests.simulated.device", "-p", "no:cacheprovider", "--basetemp", tmp_path, "--tb=short", "-q"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, here / file], cwd=here.parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:]
