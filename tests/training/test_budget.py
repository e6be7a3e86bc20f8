"""Time budgets, on a clock that the test moves, and runs that grow."""

import json
import time
import tomllib

import pytest

import tutee
from tests.support import assert_same, final_state, heavy_but, pretrain, teacher_folder, tiny
from tutee.config.timeline import Length
from tutee.runs.loggers import read_metrics
from tutee.training import planning
from tutee.training.estimate import Estimate
from tutee.training.step import TrainStep


@pytest.fixture
def clock(monkeypatch):
    """Each step takes 10 s, which the plan underestimates. Nothing else takes any time."""
    now, step = [time.time()], TrainStep.step

    def slow(*arguments):
        now[0] += 10
        return step(*arguments)

    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(TrainStep, "step", slow)
    monkeypatch.setattr(planning, "estimate", lambda _: Estimate(7.0, 0))
    return lambda: now[0]


def timed(method="byol", *overrides):
    return {name: value for name, value in tiny(method, *overrides).items() if name != "train.steps"}


def stored(run):
    return tomllib.loads((run / "config.toml").read_text())


def interrupt_at(step):
    def callback(row):
        if row["step"] == step:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize("share", [0.1, 0.3, 0.55])
def test_the_stored_end_gives_back_the_step_that_the_clock_chose(share):
    for start in (0, 7):
        for step in range(start + 1, 400):
            length = Length(None, start, share)
            length.end = length.end_for(step)
            assert length.cooldown_from == step < length.end


@pytest.mark.parametrize("method", heavy_but(["byol", "hpm"], "byol"))
def test_a_timed_run_fills_its_budget_repeats_without_a_clock_and_grows(images, tmp_path, clock, method):
    run, began = tmp_path / "run", clock()
    summary = pretrain(images, run, timed(method), time="200s")
    assert clock() - began == pytest.approx(200, rel=0.1)
    assert summary["steps"] == summary["planned_steps"] == stored(run)["train"]["steps"]
    rates = [row["lr"] for row in read_metrics(run / "metrics.jsonl")]
    assert rates[0] <= rates[4] == rates[10] > rates[-2] > rates[-1] > 0
    pretrain(None, tmp_path / "again", None, config=run / "config.toml")
    assert_same(final_state(tmp_path / "again"), final_state(run))
    assert pretrain(images, run, timed(method), time="200s") == summary

    began = clock()
    assert pretrain(images, run, timed(method), time="6m")["steps"] > summary["steps"]
    assert clock() - began == pytest.approx(160, rel=0.15)
    pretrain(None, tmp_path / "long", None, config=run / "config.toml")
    assert_same(final_state(tmp_path / "long"), final_state(run))


@pytest.mark.parametrize("step", [5, 17], ids=["before the cool-down", "in it"])
def test_a_killed_timed_run_resumes_with_what_is_left(images, tmp_path, clock, step):
    run, settings = tmp_path / "run", timed("byol", {"checkpoint.every": 2})
    with pytest.raises(KeyboardInterrupt):
        pretrain(images, run, settings, time="200s", callback=interrupt_at(step))
    assert pretrain(images, run, settings, time="200s")["steps"] == pytest.approx(20, abs=2)
    pretrain(None, tmp_path / "again", None, config=run / "config.toml")
    assert_same(final_state(tmp_path / "again"), final_state(run))


def test_a_finished_cosine_continues_with_more_steps_or_time(images, tmp_path, clock):
    run = tmp_path / "run"
    pretrain(images, run, tiny("byol", {"train.steps": 4}))
    first = read_metrics(run / "metrics.jsonl")
    for steps in (8, 11):
        assert pretrain(images, run, tiny("byol", {"train.steps": steps}))["steps"] == steps
    assert pretrain(images, run, timed(), time="4m")["steps"] > 11
    assert read_metrics(run / "metrics.jsonl")[:4] == first
    pretrain(None, tmp_path / "again", None, config=run / "config.toml")
    assert_same(final_state(tmp_path / "again"), final_state(run))
    with pytest.raises(tutee.InputError, match="can only grow"):
        pretrain(images, run, tiny("byol"))


def test_adapt_stores_what_it_chose_and_repeats(split, tmp_path, clock, capsys):
    options = {"init": teacher_folder("vit"), "settings": {"monitor.report": False}}
    summary = tutee.adapt(split, tmp_path / "run", time="2m", **options)
    assert (summary["method"], summary["time_budget"], "untrained" in summary["baselines"]) == ("simclr", 120, False)
    assert "the last 1 blocks" in capsys.readouterr().out
    again = tutee.adapt(None, tmp_path / "again", config=tmp_path / "run/config.toml", quiet=True)
    assert (again["selection"], again["comparison"]) == (summary["selection"], summary["comparison"])
    files = [(tmp_path / name / "backbone/model.safetensors").read_bytes() for name in ("run", "again")]
    assert files[0] == files[1]
    assert json.loads((tmp_path / "run/run.json").read_text())["chosen"]["views"]["size"] == [32, 32]


@pytest.mark.heavy
def test_ranks_agree_on_the_cool_down(two_ranks, images, tmp_path):
    settings = timed("simclr", {"train.time": "3s", "runtime.precision": "fp64", "runtime.plan": "ddp"})
    assert two_ranks(pretrain, images, tmp_path / "run", settings)["status"] == "finished"
    config = tmp_path / "run/config.toml"
    config.write_text(config.read_text().replace('plan = "ddp"', ""))
    pretrain(None, tmp_path / "alone", None, config=config)
    assert_same(final_state(tmp_path / "alone"), final_state(tmp_path / "run"), 1e-7)


def test_adapt_resumes_with_its_own_time_rather_than_the_default(images, tmp_path, clock):
    options = {"init": teacher_folder("vit"), "quiet": True, "settings": {"monitor.report": False}}
    with pytest.raises(KeyboardInterrupt):
        tutee.adapt(images, tmp_path, time="90s", callback=interrupt_at(1), **options)
    assert tutee.adapt(images, tmp_path, **options)["time_budget"] == 90


def test_a_dry_run_estimates_time_and_memory(images, capsys):
    pretrain(images, None, tiny("simclr"), dry_run=True, quiet=False)
    assert " s a step; " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"), [({"time": "10"}, "its unit"), ({"time": "1m", "steps": 3}, "not both")]
)
def test_an_unclear_length_is_refused(images, options, message):
    with pytest.raises(tutee.InputError, match=message):
        tutee.pretrain(images, dry_run=True, **options)
