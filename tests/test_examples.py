import pytest
import torch

from examples import classifier, own_dataset, own_method
from tests.ranks import learner_on
from tests.support import CPU, VIT, assert_same, learner_for
from tutee.config.request import build_request
from tutee.engine.prepare import step_inputs
from tutee.engine.setup import Job, open_sources, resolve
from tutee.engine.world import joined

SMALL = VIT | {"views.size": 16, "train.batch_size": 8, "train.steps": 8, "optimizer.eps": 1e-4, "method.width": 8}
PLANS = [{"runtime.plan": "ddp"}, {"runtime.plan": "fsdp"}, {"runtime.schedule": "gpipe"}, {"runtime.schedule": "1f1b"}]


def three_steps(images, plan):
    settings = SMALL | {"runtime.precision": "fp64", "runtime.micro_batch_size": 4, "runtime.device": "cpu"} | plan
    job = Job(build_request(data=images, method="ressl", settings=settings), own_method.Ressl)
    setup = resolve(job, open_sources(job))
    with joined(CPU) as world:
        learner = learner_on(world, setup) if plan else learner_for(setup)
        for step, inputs in enumerate(step_inputs(setup, learner.plan, range(3, 6), 0), 3):
            assert not learner.step(step, *inputs).skipped
        return {name: x.numpy() for name, x in learner.state("student.", "teacher.").items()}


def as_tensors(state):
    return {name: torch.from_numpy(x) for name, x in state.items()}


@pytest.mark.slow
def test_the_new_method_gives_one_result_under_every_plan(images, two_ranks):
    expected = as_tensors(three_steps(images, {}))
    for plan in PLANS:
        assert_same(as_tensors(two_ranks(three_steps, images, plan)), expected, 1e-8)
    older = as_tensors(two_ranks(three_steps, images, {"runtime.schedule": "tspipe"}))
    assert 1e-8 < max(float((older[name] - expected[name]).abs().max()) for name in expected) < 0.5


def test_the_new_method_aligns_and_trains(images, tmp_path):
    summary = own_method.main(images, tmp_path / "run", settings=SMALL)
    assert (summary["status"], summary["method"]) == ("finished", "ressl")


@pytest.mark.slow
def test_the_dataset_example(tmp_path, capsys):
    own_dataset.main(tmp_path / "run", steps=3)
    assert "with five labels a class" in capsys.readouterr().out


def test_the_classifier_example(run, split, capsys):
    classifier.main(run, split / "train", split / "val/b/001.png")
    assert "001.png: b (" in capsys.readouterr().out
