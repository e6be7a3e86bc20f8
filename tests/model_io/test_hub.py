"""The hub's answers, simulated."""

import json
import shutil

import httpx
import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError, RevisionNotFoundError

import tutee
from tests.support import pretrain, teacher_folder, tiny


def answer(kind, status):
    return kind("refused", response=httpx.Response(status, request=httpx.Request("GET", "http://localhost")))


def behind_the_cache(cause):
    """The client looks in its cache after a failed request, and reports that."""
    error = LocalEntryNotFoundError("not in the cache")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (answer(HfHubHTTPError, 429), "rate limit"),
        (behind_the_cache(answer(HfHubHTTPError, 429)), "rate limit"),
        (answer(RevisionNotFoundError, 404), "nobody/model has no revision 'v9'"),
    ],
)
def test_each_refusal_has_its_own_message(monkeypatch, error, words):
    def refuse(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(tutee.InputError, match=words):
        tutee.load("nobody/model@v9")


@pytest.fixture
def branch(tmp_path, monkeypatch):
    """The commits of a model's main branch, of which the last is its tip."""
    commits = ["a" * 40]
    for commit, family in (("a" * 40, "vit"), ("b" * 40, "resnet")):
        shutil.copytree(teacher_folder(family), tmp_path / "snapshots" / commit)

    def download(name, file, revision):
        if not (path := tmp_path / "snapshots" / (revision or commits[-1]) / file).is_file():
            raise EntryNotFoundError(file)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return commits


def test_a_folder_with_the_owners_name_does_not_hide_the_model(branch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nobody").mkdir()
    assert tutee.load("nobody/model")


def test_a_run_keeps_to_the_revision_that_it_downloaded(branch, images, tmp_path):
    settings = {name: value for name, value in tiny("byol").items() if not name.startswith("backbone.")}
    pretrain(images, tmp_path / "run", settings | {"backbone.init": "nobody/model", "train.steps": 1})
    assert json.loads((tmp_path / "run/run.json").read_text())["revisions"] == {"nobody/model": "a" * 40}
    assert tutee.fit("nobody/model", images, tmp_path / "fit", quiet=True, workers=0)["revision"] == "a" * 40
    branch.append("b" * 40)
    assert pretrain(images, tmp_path / "run", settings | {"train.steps": 2}, init="nobody/model")["steps"] == 2
