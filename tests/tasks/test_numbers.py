"""A number for each image."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_absolute_error, r2_score

import tutee
from tests.pictures import picture, read_rows, save, write_rows
from tests.support import teacher_folder
from tests.tasks.support import QUIET, predict_by_card
from tutee.data.tables.number_cells import parse_numbers
from tutee.evaluation.conformal import upper_bound
from tutee.evaluation.solver import Scaling
from tutee.tasks.numbers.fitting import solve_numbers


def write_measured(folder, count, seed=0, cell=lambda value: f"{value:.2f} mm".replace(".", ",")):
    random = np.random.default_rng(seed)
    rows = []
    for number, value in enumerate(random.uniform(0, 80, count)):
        save(folder / f"{seed}_{number}.png", picture(random) + np.array([value, 0, 0]))
        rows.append({"image": f"{seed}_{number}.png", "thickness": cell(value)})
    return write_rows(folder / "table.csv", rows)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("numbers")
    table = write_measured(root / "data", 80)
    return root, tutee.fit(teacher_folder("vit"), root / "data", root / "run", labels=table, val=0.25, **QUIET)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "2", "-0,25"], [1.5, 2, -0.25]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0.5"], [1234, 0.5]),
        (["1.234,5", "1.234.567"], [1234.5, 1234567]),
        (["1 234,5 kg", "0", "7kg"], [1234.5, 0, 7]),
        (["$1,200.50", "$3"], [1200.5, 3]),
        (["1e-3", "\u22122.5", "1.234"], [0.001, -2.5, 1.234]),
        (["12 %", "3.5%"], [12, 3.5]),
    ],
)
def test_numbers_are_read_as_they_were_meant(cells, values):
    assert parse_numbers(cells).values == dict(zip(cells, values, strict=True))


@pytest.mark.parametrize(
    "cells",
    [
        ["1,234", "7"],
        ["1.234", "0,5"],
        ["3 cm", "4 mm", "5 mm"],
        ["3", "4 mm", "5 mm"],
        *([cell, "1"] for cell in ("<0.5", "3-4", "1.2.3", "12..5", "1e999", "about 3", "1/2", "12:30", "5 6")),
    ],
)
def test_the_first_of_these_cells_is_refused(cells):
    assert list(parse_numbers(cells).faults) == cells[:1]


def test_a_bad_cell_is_refused_by_its_row(tmp_path):
    rows = read_rows(write_measured(tmp_path, 20))
    rows[7]["thickness"] = "n.d."
    with pytest.raises(tutee.InputError, match=r"0_7\.png has 'n\.d\.'"):
        tutee.fit(teacher_folder("vit"), tmp_path, tmp_path / "run", labels=write_rows(tmp_path / "table.csv", rows))


def test_the_scores_are_scikit_learns_on_the_written_answers(fitted, tmp_path):
    root, result = fitted
    assert result["task"] == "regression"
    assert result["scores"]["score"] < result["scores"]["commonest"] / 2
    table = write_measured(tmp_path / "new", 30, 1, cell=lambda value: round(value, 3))
    scores = tutee.predict(root / "run", table.parent, tmp_path / "p.csv", labels=table, **QUIET)["scores"]
    truth = {row["image"]: float(row["thickness"]) for row in read_rows(table)}
    rows = read_rows(tmp_path / "p.csv")
    true = np.array([truth[row["path"].rpartition("/")[2]] for row in rows])
    said, low, high = (np.array([float(row[name]) for row in rows]) for name in ("prediction", "low", "high"))
    assert scores["score"] == pytest.approx(mean_absolute_error(true, said), rel=1e-4)
    assert scores["r2"] == pytest.approx(r2_score(true, said), rel=1e-4)
    assert scores["coverage"] == pytest.approx(((low <= true) & (true <= high)).mean())


def test_numbers_in_another_unit_get_no_score(fitted, tmp_path):
    table = write_measured(tmp_path, 10, 1, cell=lambda value: f"{value / 10:.2f} cm")
    with pytest.raises(tutee.InputError, match="in mm, and these are in cm"):
        tutee.evaluate(fitted[0] / "run", val=tmp_path, labels=table, **QUIET)


def test_a_held_out_copy_of_a_training_image_is_not_scored(tmp_path):
    rows = read_rows(write_measured(tmp_path / "train", 20)) + read_rows(write_measured(tmp_path / "val", 6, 1))
    (tmp_path / "val/1_0.png").write_bytes((tmp_path / "train/0_0.png").read_bytes())
    table = write_rows(tmp_path / "all.csv", rows)
    result = tutee.fit(teacher_folder("vit"), tmp_path, tmp_path / "run", labels=table, **QUIET)
    assert (result["scores"]["images"], result["with_twins"]["twinned"]) == (5, 1)


def test_the_head_is_scikit_learns_ridge():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(60, 20, generator=generator) * 3 + 1
    targets = (features[:, :1] + torch.randn(60, 1, generator=generator)).double()
    solved = solve_numbers(features, targets, [torch.arange(60) % 5 == fold for fold in range(5)])
    scaled = Scaling.of(features)(features)
    expected = Ridge(solved.strength).fit(scaled, targets[:, 0]).predict(scaled)
    np.testing.assert_allclose(solved.layer(features)[:, 0], expected, atol=1e-3)


@pytest.mark.parametrize("groups", [9, 40])
def test_the_bound_holds_for_new_groups(groups):
    random = np.random.default_rng(0)
    above = []
    for _ in range(600):
        members = np.repeat(np.arange(groups), random.integers(1, 6, groups))
        scores = random.normal(size=groups)[members] + 0.1 * random.normal(size=len(members))
        above.append((random.normal(size=50) > upper_bound(scores, members, 0.1).value).mean())
    assert 0.06 < np.mean(above) < 0.11
    assert upper_bound(np.arange(4.0), np.arange(4), 0.1) == (3, 0.2)


def test_too_few_groups_for_an_interval_are_refused(tmp_path):
    table = write_measured(tmp_path, 8)
    with pytest.raises(tutee.InputError, match="takes 9 independent images"):
        tutee.fit(teacher_folder("vit"), tmp_path, tmp_path / "run", labels=table, **QUIET)


def test_a_fine_tuned_model_answers_in_the_numbers_own_scale(fitted, tmp_path):
    data = fitted[0] / "data"
    options = {"labels": data / "table.csv", "val": 0.25, "finetune": True, "epochs": 8, "lr": 0.01}
    scores = tutee.fit(teacher_folder("vit"), data, tmp_path, **options, **QUIET)["scores"]
    assert scores["score"] < scores["commonest"]


@pytest.mark.heavy
def test_the_card_repeats_predict(fitted, tmp_path, monkeypatch):
    run, image = fitted[0] / "run", fitted[0] / "data/0_1.png"
    found = predict_by_card(run, tmp_path, monkeypatch)(np.array(Image.open(image)))
    assert found == pytest.approx(tutee.load(run).predict(image), abs=0.05)


def test_a_point_among_hundreds_may_mark_thousands():
    assert list(parse_numbers(["850", "1.200", "990"]).faults) == ["1.200"]
