"""The one way to read stored tables, and each step from an old version to the next."""

import copy
import json

import pytest
from pydantic import BaseModel
from safetensors import safe_open

from tests.support import FIXTURES
from tutee.config.settings import RECIPE_SECTIONS, Settings
from tutee.config.tables import flatten, read_config, read_toml, validate
from tutee.methods import METHODS
from tutee.methods.supervised import Supervised
from tutee.system import migrations
from tutee.system.errors import LaterFormat
from tutee.system.stored import Damaged, Format

STORED = FIXTURES / "stored"
FORMATS = {name: value for name, value in vars(migrations).items() if isinstance(value, Format)}


def stored_json(path):
    return json.loads((STORED / path).read_text())


def stored_head(path):
    with safe_open(STORED / path, "pt") as file:
        return json.loads(file.metadata()["task"])


# For each step, by its format and the version that it starts from: a table, and some of what it has to become.
STEPS = {
    ("SETTINGS", 1): (
        read_toml(STORED / "format-1/stopped/config.toml"),
        {"views.fit": "crop", "backbone.trained_blocks": "all", "monitor.select": False, "optimizer.layer_decay": 1},
    ),
    ("SETTINGS", 2): (
        {"format": 2, "method": {"name": "classify", "classes": ["a", "b"], "labels_checksum": 7}},
        {"method.name": "supervised", "method.task": "classification", "method.objective.classes": ["a", "b"]},
    ),
    ("SETTINGS", 3): (
        {"format": 3, "method": {"name": "simclr", "out_dim": 8}, "monitor": {"resize_start": True}},
        {"method.neighbours": 0, "method.anchor_weight": 0, "monitor.resize_start": None},
    ),
    ("RUN", 3): (
        {"format": 3, "request": {}, "chosen": {"monitor": {"resize_start": True, "bank": 9}}},
        {"chosen.monitor.resize_start": None, "chosen.monitor.bank": 9},
    ),
    ("BASELINES", 2): (
        {"format": 2, "measurements": {"comparison": [{}]}},
        {"measurements.comparison": [{"depths": 1}]},
    ),
    ("SUMMARY", 2): ({"format": 2, "steps": 3}, {"steps": 3, "guarded": None}),
    ("FIT", 3): ({"format": 3}, {"rivals": [], "description": ""}),
    ("HEAD", 2): ({"format": 2, "name": "classification"}, {"depths": []}),
    ("RUN", 2): (
        {"format": 2, "request": {"method": {"name": "segment", "labels_checksum": 7}}},
        {"request.method.task": "segmentation", "request.method.objective.labels_checksum": 7},
    ),
    ("BASELINES", 1): (
        {"format": 1, "predictions": [], "start_scores": [], "masks": [{"training": 0.5}]},
        {"measurements.segmentation": [{"training": [0.5, 0]}], "masks": None},
    ),
    ("FIT", 2): ({"format": 2, "scores": {"accuracy": 0.9, "miou": 0.5}}, {"scores.score": 0.5}),
    ("RUN", 1): (stored_json("format-1/stopped/run.json"), {"has_catalogue": False}),
    ("SUMMARY", 1): (
        stored_json("format-1/finished/summary.json") | {"init": "model", "baselines": {"untrained": 0.5}},
        {"has_assessment": False, "baselines.init": 0.5, "baselines.untrained": None},
    ),
    ("CHECKPOINT", 1): (
        {"format": 1, "tensors_crc32": 7, "progress": {}},
        {"parts.tensors.safetensors": 7, "tensors_crc32": None},
    ),
    ("FIT", 1): (stored_json("fitted-1/classifier/fit.json"), {"has_output_record": False}),
    ("HEAD", 1): (stored_head("fitted-1/classifier/backbone/head.safetensors"), {"commonest": None}),
}


def test_every_step_has_a_case():
    steps = {(name, version) for name, stored in FORMATS.items() for version in range(1, stored.version)}
    assert steps == STEPS.keys()


@pytest.mark.parametrize(("name", "version"), STEPS)
def test_a_step_gives_the_next_version(name, version):
    stored, expected = STEPS[name, version]
    untouched = copy.deepcopy(stored)
    upgraded = Format(FORMATS[name].steps[:version]).upgrade(stored, "sample")
    assert (stored["format"], upgraded["format"]) == (version, version + 1)
    assert {key: flatten(upgraded).get(key) for key in expected} == expected
    assert stored == untouched


@pytest.mark.parametrize("name", FORMATS)
def test_a_later_version_is_refused_and_todays_is_left_alone(name):
    stored = FORMATS[name]
    assert stored.upgrade(stored.stamped({"key": 1}), "sample") == {"format": stored.version, "key": 1}
    assert stored.upgrade(stored.metadata(), "sample") == {"format": stored.version}
    later = stored.version + 1
    with pytest.raises(LaterFormat, match=f"sample has format {later}, and this tutee reads {stored.version}; upgrade"):
        stored.upgrade({"format": later}, "sample")


def test_steps_run_in_order_from_the_stored_version():
    chain = Format((lambda table: table["ran"].append(1), lambda table: table["ran"].append(2)))
    ran = [chain.upgrade({"format": version, "ran": []}, "sample")["ran"] for version in (1, 2, 3)]
    assert ran == [[1, 2], [2], []]


class Sample(BaseModel):
    count: int


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe\xfd",
        b"[]",
        b'{"count": 1}',
        b'{"format": 0, "count": 1}',
        b'{"format": true, "count": 1}',
        b'{"format": 1}',
        b'{"format": 2, "count": "many"}',
    ],
)
def test_all_damage_is_one_error(tmp_path, content):
    renamed = Format((lambda table: table.update(count=table.pop("number")),))
    file = tmp_path / "sample.json"
    with pytest.raises(Damaged, match=r"sample\.json is missing; make it again"):
        renamed.read(file, Sample, "make it again")
    file.write_bytes(content)
    with pytest.raises(Damaged, match=r"sample\.json is damaged.*; make it again"):
        renamed.read(file, Sample, "make it again")
    file.write_text('{"format": 1, "number": 3}')
    assert renamed.read(file, Sample) == Sample(count=3)


@pytest.mark.parametrize("file", sorted(STORED.rglob("config.toml")), ids=lambda file: str(file.relative_to(STORED)))
def test_a_stored_run_leaves_nothing_of_its_recipe_to_todays_defaults(file):
    """If this fails for a new setting, give the settings a step that fills it in."""
    stored = read_config(file)
    today = validate(Settings, stored).table()
    options = {name: value for name, value in stored["method"].items() if name != "name"}
    today["method"] = (
        (METHODS | {Supervised.name: Supervised})[stored["method"]["name"]]
        .Options(**options)
        .model_dump(mode="json", exclude_none=True)
    )
    recipe = flatten({section: today[section] for section in RECIPE_SECTIONS})
    assert {name for name, value in recipe.items() if value != []} <= flatten(stored).keys()


def test_old_settings_keep_what_they_state_and_gain_what_they_lack():
    def upgraded(**sections):
        return migrations.SETTINGS.upgrade({"format": 1} | sections, "sample")

    distilled = upgraded(method={"name": "distill"}, views={"fit": "squash"}, data={"rules": 1})
    assert (distilled["method"]["targets"], distilled["views"]["fit"]) == ("online", "squash")
    assert "rules" not in distilled["data"]
    assert upgraded(method={"name": "distill", "targets": "stored"})["method"]["targets"] == "stored"
    assert upgraded(method={"name": "segment", "code": {"values": [0, 1]}})["method"]["code"]["instances"] is False
    assert upgraded(method={"name": "own", "weight": 2})["method"] == {"name": "own", "weight": 2}
    assert upgraded(train={"seed": 1}).keys() == {"format", "train"}  # A user's own file, and not a run's.


def test_a_summary_that_has_a_comparison_keeps_its_baselines_and_its_assessment():
    stored = stored_json("continued-1/finished/summary.json")
    assert migrations.SUMMARY.upgrade(stored, "sample") == stored | {"format": 3, "guarded": None, "to_label": None}
