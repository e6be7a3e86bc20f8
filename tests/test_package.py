"""What holds for the package as a whole."""

import subprocess
import sys

import pytest

import tutee

_USING = """
import logging, os, sys, warnings, cv2, numpy, timm, torch
from PIL import Image

def state():
    return (cv2.getNumThreads(), torch.get_num_threads(), torch.get_rng_state().tolist(), dict(os.environ),
            Image.MAX_IMAGE_PIXELS, logging.root.level, list(logging.root.handlers), numpy.geterr())

cv2.setNumThreads(3)
before = state()
import tutee
[getattr(tutee, name) for name in tutee.__all__]
assert state() == before
run, out = sys.argv[1:]
tutee.load(run), tutee.evaluate(run, probe="knn"), tutee.export(run, out + "/timm")
tutee.embed(run, run + "/pictures", out + "/e.npz")
assert not [name for name in sys.modules if name.startswith(("tutee.training", "tutee.parallel"))]
assert cv2.getNumThreads() == 3
"""


@pytest.mark.heavy
def test_using_a_model_changes_no_global_state_and_loads_no_trainer(run, tmp_path):
    subprocess.run([sys.executable, "-c", _USING, run, tmp_path], check=True)


def test_the_released_names_still_import():
    released = "InputError Method TrainingError align check embed evaluate export load pretrain read_image"
    assert all(callable(getattr(tutee, name)) for name in released.split())
