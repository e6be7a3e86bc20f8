"""Whichever file of a run is damaged, each verb gives the right result or one line that says what is wrong."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import tutee
from tests.support import assert_same, final_state, pretrain, teacher_folder, tiny, write_images
from tutee.cli.main import run as command_line
from tutee.system.tensor_files import checksum

DAMAGES = ("deleted", "emptied", "truncated", "zeroed")
KINDS = ("finished", "interrupted", "painter", "fitted")
WEIGHTS = Path("backbone/model.safetensors")


def damage(file, how, draw):
    content = file.read_bytes()
    cut = draw.randrange(1, len(content) - 1)
    if how == "deleted":
        file.unlink()
    else:
        zeroed = content[:cut] + bytes(len(content[cut : cut + 64])) + content[cut + 64 :]
        file.write_bytes({"emptied": b"", "truncated": content[:cut], "zeroed": zeroed}[how])


def train(kind, split, **options):
    if kind == "fitted":
        found = tutee.fit(teacher_folder("vit"), split, "run", quiet=True, workers=0, **options)
        return found["scores"], checksum(load_file("run/backbone/head.safetensors"))
    settings = tiny("inpaint" if kind == "painter" else "distill-stored", {"train.steps": 6, "checkpoint.every": 2})
    if kind != "painter":
        # It has every other kind of file: a start, stored targets, best weights and a held-out share.
        settings = {name: value for name, value in settings.items() if not name.startswith("backbone.")}
        settings |= {"backbone.init": teacher_folder("vit"), "monitor.select_every": 2, "data.val_share": 0.25}
    summary = pretrain(split / "train", "run", settings | {"monitor.eval_every": 3, "monitor.sample": 4}, **options)
    scores = [summary[name] for name in ("steps", "knn", "comparison", "selection", "validation")]
    return scores, checksum(load_file("run/backbone/model.safetensors"))


def verbs(kind, split):
    image = split / "val/a/000.png"

    def exported():
        tutee.export("run", "run/exported")
        return [checksum(load_file(file)) for file in sorted(Path("run/exported").glob("*.safetensors"))]

    def predicted():
        tutee.predict("run", split / "val", "run/said.csv", quiet=True, workers=0)
        return Path("run/said.csv").read_text()

    def reported():
        if command_line(["report", "run"]):
            raise tutee.InputError("run: the command line has printed it")

    found = {
        "embed": lambda: tutee.embed("run", split / "val", quiet=True, workers=0)["embeddings"].tolist(),
        "export": exported,
        "check": lambda: tutee.check(split / "val", model="run", quiet=True, workers=0)["suspects"],
        "fit": lambda: tutee.fit("run", split, "run/fitted", quiet=True, workers=0)["scores"],
    }
    if kind == "fitted":
        found |= {"predict": predicted, "load": lambda: tutee.load("run").predict(image)}
    else:
        found["eval"] = lambda: tutee.evaluate("run", probe="knn", quiet=True, workers=0, **HELD_OUT[kind == "painter"])
    if kind == "painter":
        found["load"] = lambda: tutee.load("run").inpaint(image, np.eye(24, 28)).tolist()
    return found | {"report": reported, "train": lambda: train(kind, split)}


HELD_OUT = [{}, {"val": 0.25}]


def outcome(verb):
    result = verb()
    return result["results"] if isinstance(result, dict) and "results" in result else result


def damages_to_try(kind, how, files):
    """Return pairs of a file and a damage: `how` for every file, or for "sampled" each damage once.

    The sample always has the backbone's weights, which every verb needs, and meets them with another damage in each
    kind of run.
    """
    if how != "sampled":
        return [(file, how) for file in files]
    others = [file for file in files if file != WEIGHTS]
    chosen = random.Random(kind).sample(others, len(DAMAGES) - 1)
    chosen.insert(KINDS.index(kind), WEIGHTS)
    return list(zip(chosen, DAMAGES, strict=True))


def damage_cases():
    for kind in KINDS:
        yield pytest.param(kind, "sampled", marks=pytest.mark.heavy)
        for how in DAMAGES:
            quick = (kind, how) == ("fitted", "zeroed")
            yield pytest.param(kind, how, marks=[] if quick else [pytest.mark.heavy, pytest.mark.soak])


@pytest.mark.parametrize(("kind", "how"), list(damage_cases()))
def test_every_verb_on_a_damaged_file(split, tmp_path, monkeypatch, kind, how):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tutee.runs.report.curves.curves", lambda *_: ())  # Drawing takes most of a report's time.
    if kind == "interrupted":
        with pytest.raises(tutee.TrainingError, match="Stopped at step 5"):
            train(kind, split, callback=lambda row: row["step"] == 4 and os.kill(os.getpid(), signal.SIGTERM))
    else:
        train(kind, split)
    whole = Path("run").rename("whole")
    files = sorted(path.relative_to(whole) for path in whole.rglob("*") if path.is_file() and path.stat().st_size)
    draw = random.Random(f"{kind} {how}")
    tried = verbs(kind, split)
    shutil.copytree(whole, "run")
    expected = {name: outcome(verb) for name, verb in tried.items()}
    refused = set()
    for file, harm in damages_to_try(kind, how, files):
        shutil.rmtree("run")
        damage(shutil.copytree(whole, Path("run")) / file, harm, draw)
        for name, verb in tried.items():
            case = f"{name} with {file} {harm}"
            try:
                assert outcome(verb) == expected[name], case
            except tutee.InputError as error:
                assert "\n" not in str(error) and "run" in str(error), case
                refused.add((name, file.parts[0]))
    assert ("embed", "backbone") in refused
    cannot_be_rebuilt = {"run.json", "catalogue.jsonl.gz", "best"}
    if kind == "fitted":  # A damaged file cannot be told from an edited one.
        assert train(kind, split, overwrite=True) == expected["train"]
    else:
        assert {file for name, file in refused if name == "train"} <= cannot_be_rebuilt


@pytest.fixture
def copied(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def test_lost_settings_do_not_switch_the_checks_off(copied, split, capsys):
    (copied / "config.toml").unlink()
    with pytest.raises(tutee.InputError, match=r"another recipe: optimizer\.lr"):
        pretrain(split, copied, tiny("byol", {"optimizer.lr": 0.2}))
    origin = json.loads((copied / "run.json").read_text())
    del origin["settings"]  # As the first release wrote it.
    (copied / "run.json").write_text(json.dumps(origin))
    with pytest.raises(tutee.InputError, match=r"config\.toml is missing; restore it"):
        pretrain(split, copied, tiny("byol"))


@pytest.mark.parametrize("summary", ["kept", "lost"])
def test_a_run_without_checkpoints_keeps_its_results(copied, run, split, summary):
    shutil.rmtree(copied / "checkpoints")
    path = copied / "summary.json"
    path.unlink() if summary == "lost" else path.write_text(path.read_text().replace("finished", "interrupted"))
    with pytest.raises(tutee.InputError, match="no checkpoint to go on from"):
        pretrain(split, copied, tiny("byol"))
    assert (copied / "metrics.jsonl").read_bytes() == (run / "metrics.jsonl").read_bytes()


def test_starting_again_is_announced(copied, run, split, capsys):
    for lost in ("checkpoints", "backbone"):
        shutil.rmtree(copied / lost)
    (copied / "summary.json").unlink()
    pretrain(split, copied, tiny("byol"), quiet=False)
    assert "reached step 8 but has no checkpoint" in capsys.readouterr().out
    assert_same(final_state(copied), final_state(run))


def _swap_labels(data):
    for name, other in ("ab", "bc", "ca"):
        for file in (data / "val" / name).glob("0*"):
            file.rename(data / "val" / other / f"x{file.name}")


def _swap_contents(data):
    """The names and the sizes stay."""
    a, b = (sorted((data / "val" / name).iterdir()) for name in "ab")
    for first, second in zip(a, b, strict=True):
        first.rename(spare := data / "spare"), second.rename(first), spare.rename(second)


@pytest.mark.parametrize("change", [_swap_labels, _swap_contents])
@pytest.mark.parametrize("stopped", [False, True])
def test_scores_follow_held_out_data_that_changed_in_place(split, tmp_path, change, stopped):
    data, settings = shutil.copytree(split, tmp_path / "data"), tiny("byol", {"monitor.eval_every": 2})
    for file in data.glob("val/*/*"):
        file.write_bytes(file.read_bytes().ljust(4000, b"\0"))
    stop = lambda row: stopped and row["step"] == 4 and os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
    with pytest.raises(tutee.TrainingError) if stopped else open(os.devnull):
        pretrain(data, tmp_path / "run", settings, callback=stop)
    before = json.loads((tmp_path / "run/summary.json").read_text())
    change(data)
    again, fresh = (pretrain(data, tmp_path / name, settings) for name in ("run", "fresh"))
    assert again["baselines"] == fresh["baselines"] != before["baselines"]
    assert again["comparison"] == fresh["comparison"]


def test_scores_follow_a_corrected_table_of_labels(images, tmp_path):
    table, names = tmp_path / "labels.csv", sorted(file.name for file in images.glob("*/*"))
    val = write_images(tmp_path / "val", 24, seed=1)
    for file in val.glob("*/*"):
        file.rename(file.with_name(f"v{file.name}"))

    def trained(folder, shift):
        rows = [f"{name},{'xyz'[n % 3]}\nv{name},{'xyz'[(n + shift) % 3]}\n" for n, name in enumerate(names)]
        table.write_text("image,label\n" + "".join(rows))
        return pretrain(images, tmp_path / folder, tiny("byol"), val=val, labels=table)["comparison"]

    assert trained("run", 0) != trained("run", 1) == trained("fresh", 1)


def test_a_finished_run_is_scored_again_on_fewer_queries(copied, run, split, tmp_path):
    again, fresh = (pretrain(split, out, tiny("byol", {"monitor.queries": 5})) for out in (copied, tmp_path / "fresh"))
    assert again["comparison"] == fresh["comparison"] != json.loads((run / "summary.json").read_text())["comparison"]


def test_scores_of_unknown_labels_are_made_again(copied, split):
    summary = json.loads((copied / "summary.json").read_text())
    stale = {name: value for name, value in summary.items() if name != "judged_on"}  # As the first release wrote it.
    (copied / "summary.json").write_text(json.dumps(stale | {"knn": 0.123}))
    assert pretrain(split, copied, tiny("byol"))["knn"] == summary["knn"]


def test_growing_a_run_names_its_damaged_summary(copied, split):
    (copied / "summary.json").write_text("{")
    with pytest.raises(tutee.InputError, match=r"summary\.json is missing or damaged"):
        pretrain(split, copied, tiny("byol", {"train.steps": 20}))


def test_a_limit_that_decides_which_images_train_is_part_of_the_recipe(copied, split):
    with pytest.raises(tutee.InputError, match=r"another recipe: data\.max_aspect"):
        pretrain(split, copied, tiny("byol", {"data.max_aspect": 50}))


def test_a_backbone_is_usable_without_its_runs_settings(copied, run, split):
    origin = json.loads((copied / "run.json").read_text())
    del origin["settings"]
    (copied / "run.json").write_text(json.dumps(origin))
    (copied / "config.toml").unlink()
    ours, whole = (tutee.embed(model, split / "val")["embeddings"] for model in (copied, run))
    assert (ours == whole).all()


@pytest.mark.parametrize("how", ["emptied", "truncated", "zeroed"])
def test_damaged_tiles_in_the_cache_are_cut_again(images, tmp_path, monkeypatch, run, how):
    monkeypatch.setenv("TUTEE_CACHE", str(tmp_path))
    expected = tutee.embed(run, images, settings={"data.tile": 8})["embeddings"]
    files = list(tmp_path.rglob("*.npy"))
    assert files
    for file in files:
        damage(file, how, random.Random(0))
    assert (tutee.embed(run, images, settings={"data.tile": 8})["embeddings"] == expected).all()
