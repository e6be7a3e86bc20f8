"""Each stage runs once, and timing a step on the one built method changes nothing that it then learns."""

import sys
from collections import Counter

import pytest

from tests.support import CPU, METHODS, assert_same, batches_for, final_state, heavy_but, pretrain, teacher_folder, tiny
from tutee.methods.byol import Byol
from tutee.parallel.plan import Plan
from tutee.parallel.world import World
from tutee.training import networks, planning, resolve, sizing
from tutee.training.allowance import held_length
from tutee.training.build import build_run, with_settings
from tutee.training.estimate import Estimate, estimate
from tutee.training.inputs import open_inputs
from tutee.training.request import TrainingRequest
from tutee.training.step import TrainStep


def without_length(method):
    return {name: value for name, value in tiny(method).items() if name != "train.steps"}


def count_calls(monkeypatch, *functions):
    calls = Counter()
    for function in functions:

        def counted(*arguments, function=function, **named):
            calls[function.__name__] += 1
            return function(*arguments, **named)

        for name, module in list(sys.modules.items()):
            if name.startswith("tutee.") and vars(module).get(function.__name__) is function:
                monkeypatch.setattr(module, function.__name__, counted)
    return calls


def test_a_timed_adapt_resolves_once_and_builds_once(split, tmp_path, monkeypatch):
    import tutee.commands.pretrain

    calls = count_calls(monkeypatch, open_inputs, resolve.resolve, sizing.size_run, networks.build_method, estimate)
    settings = {"monitor.report": False, "runtime.workers": 0}
    summary = tutee.adapt(split, tmp_path, init=teacher_folder("vit"), time="1s", settings=settings, quiet=True)
    assert summary["status"] == "finished"
    # Planning sizes the run too, to learn whether its method needs a first pass over the images.
    assert calls == {"open_inputs": 1, "resolve": 1, "size_run": 2, "build_method": 1, "estimate": 1}


def state_after_steps(built):
    train_step = TrainStep(Plan(built.method, World(CPU)))
    for step, batch in batches_for(built.resolved, train_step, range(2000, 2002)):
        assert not train_step.step(step, batch).skipped
    return train_step.state()


@pytest.mark.parametrize("method", heavy_but(METHODS, "dino", "simclr", "hpm", "dinov2-gram", "distill"))
def test_a_method_that_was_timed_and_given_its_length_equals_one_built_for_that_length(images, method):
    request = TrainingRequest.of(images, settings=without_length(method))
    inputs = open_inputs(request)
    chosen = {"train": held_length(50_000)}

    timed = build_run(resolve.resolve(request, inputs))
    assert estimate(timed).step_seconds > 0
    timed = with_settings(timed, resolve.with_length(timed.resolved, request, chosen))

    direct = build_run(resolve.resolve(request, inputs, chosen))
    assert timed.resolved.settings == direct.resolved.settings
    assert_same(state_after_steps(timed), state_after_steps(direct))


class ReadsTheLength(Byol):
    name = "reads-the-length"

    def build(self, backbone):
        super().build(backbone)
        for weight in self.student.heads()[0].parameters():
            weight.data *= 1 + 1 / self.timeline.steps


def test_a_users_method_is_built_for_the_length_that_is_stored(images, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "estimate", lambda _: Estimate(7.0, 0))
    settings = without_length("byol") | {"method.name": ReadsTheLength.name}
    pretrain(images, tmp_path / "timed", settings, method=ReadsTheLength, time="1s")
    pretrain(None, tmp_path / "again", None, method=ReadsTheLength, config=tmp_path / "timed/config.toml")
    assert_same(final_state(tmp_path / "again"), final_state(tmp_path / "timed"))
