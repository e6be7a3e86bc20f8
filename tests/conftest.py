import gc
import os

# Tests run side by side and start processes of their own.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import pytest

from tests.ranks import Ranks
from tests.support import pretrain, tiny, write_images, write_scenes


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection, also in a forked process, walks every imported library.


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["TUTEE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """24 small pictures in three class folders."""
    return write_images(tmp_path_factory.mktemp("images"), 24)


@pytest.fixture(scope="session")
def split(tmp_path_factory):
    """The same with train/ beside val/."""
    root = tmp_path_factory.mktemp("split")
    write_images(root / "train", 24)
    write_images(root / "val", 9, seed=1)
    return root


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Pictures with masks of three classes, in train/ and val/."""
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root / "train", 16)
    write_scenes(root / "val", 6, seed=1)
    return root


@pytest.fixture(scope="session")
def two_ranks():
    yield (ranks := Ranks(2))
    ranks.close()


@pytest.fixture(scope="session")
def run(split, tmp_path_factory):
    """A finished run of a tiny ViT. Leave it as it is."""
    pretrain(split, folder := tmp_path_factory.mktemp("runs") / "vit", tiny("byol"))
    return folder


@pytest.fixture(scope="module")
def quick_heads():
    """For tests in which a fitted head's quality does not matter."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tutee.tasks.masks.head_fitter.MAX_STEPS", 10)
        patch.setattr("tutee.evaluation.solver.STRENGTHS", (100.0,))
        yield


@pytest.fixture(scope="module")
def short_heads():
    """For tests in which a segmenter has to learn the simple scenes, and no more."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tutee.tasks.masks.head_fitter.MAX_STEPS", 60)
        yield
