"""What holds for the package as a whole."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tutee
from tutee.methods import METHODS

SOURCE = Path(tutee.__file__).parent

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


def test_only_methods_and_help_text_name_a_method():
    name = re.compile(rf"\b({'|'.join(METHODS)})(ing|ation)?\b", re.IGNORECASE)
    models = re.compile(r"facebook/dinov2-\w+|DINOv2|\"dinov2\.?\"")  # It is also a family of public models.
    files = [path for path in SOURCE.rglob("*.*") if path.suffix in (".py", ".html")]
    naming = {path.relative_to(SOURCE).as_posix() for path in files if name.search(models.sub("", path.read_text()))}
    assert {path for path in naming if not path.startswith("methods/")} == {"cli/options.py"}


def test_every_module_and_class_says_what_it_is_for():
    for path in SOURCE.rglob("*.py"):
        module = ast.parse(path.read_text())
        for node in (module, *(node for node in module.body if isinstance(node, ast.ClassDef))):
            assert ast.get_docstring(node), f"{path}: {getattr(node, 'name', '')}"
