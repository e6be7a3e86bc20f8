"""Holding out a share of the images."""

import shutil

import numpy as np
import pytest
from PIL import Image

import tutee
from tests.data.catalogue.support import (
    labels,
    opened,
    write_tree,
)
from tests.support import pretrain, tiny
from tutee.data.catalogue.stored import Kept


@pytest.fixture
def patients(tmp_path):
    return write_tree(
        tmp_path / "data", " ".join(f"{c}/p{c}{n}_#.png" for c, count in (("a", 15), ("b", 5)) for n in range(count))
    )


def test_a_share_is_stratified_and_the_same_wherever_the_data_lies(patients, tmp_path):
    write_tree(patients, "loose#.png")
    val = labels(opened(patients, val=0.2).val)
    assert sorted(val.values()) == ["a"] * 9 + ["b"] * 3
    assert labels(opened(shutil.copytree(patients, tmp_path / "moved"), val="20%", seed=3).val) == val


def test_a_share_keeps_groups_copies_and_tiles_together(patients):
    for number in range(15):
        Image.open(patients / f"a/pa{number}_0.png").save(patients / f"a/copy{number}.bmp")
    rows = "".join(
        f"{path.name},{path.parent.name},{path.name.partition('_')[0]}\n" for path in patients.glob("*/*.png")
    )
    (table := patients.parent / "labels.csv").write_text("file,label,Patient\n" + rows)
    for options in (
        {"settings": {"data.group": r"p[ab]\d+"}},
        {"settings": {"data.group": "patient"}, "labels": table},
    ):
        options["settings"]["data.tile"] = 8
        split = opened(patients, val=0.4, **options)
        trained, held = (
            {n.partition("#")[0].partition("_")[0].replace("copy", "pa").removesuffix(".bmp") for n in labels(part)}
            for part in (split.train, split.val)
        )
        assert (len(trained), len(held), trained & held) == (12, 8, set())
        assert len(set(split.val.groups())) < len(split.val) / 8


def test_a_run_keeps_its_held_out_share_when_labels_are_corrected(patients, tmp_path):
    rows = [(path.name, path.parent.name) for path in sorted(patients.glob("*/*"))]
    (table := tmp_path / "labels.csv").write_text("".join(f"{name},{label}\n" for name, label in rows))
    settings = tiny("byol", {"train.steps": 2})
    out = tmp_path / "run"
    assert pretrain(patients, out, settings, val=0.2, labels=table)["knn_images"] == 12
    held = [entry.path for entry in Kept.read(out / "catalogue.jsonl.gz", "").entries if entry.split == "val"]
    table.write_text("".join(f"{name},{'ab'[n % 2]}\n" for n, (name, _) in enumerate(rows)))
    assert pretrain(patients, out, settings | {"train.steps": 3})["images"] == 48
    scored = tutee.evaluate(out, probe="knn", baselines=False, workers=0)["results"]["model"]["knn"]["per_class"]
    assert scored["a"]["images"] == sum(
        n % 2 == 0 for n, (name, label) in enumerate(rows) if f"{patients}/{label}/{name}" in held
    )


def test_a_dataset_can_be_split_too(tmp_path):
    items = [(np.random.default_rng(n).integers(0, 256, (8, 8, 3), np.uint8), n % 2) for n in range(20)]
    dataset = type("Items", (), {"__len__": lambda _: 20, "__getitem__": lambda _, n: items[n]})()
    assert tutee.check(dataset, val=0.2, workers=0)["val"]["classes"] == {"0": 2, "1": 2}
