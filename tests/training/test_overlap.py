"""What keeps a GPU busy, as far as it can be shown without one."""

import functools
import threading

import pytest
import torch

import tutee
from tests.support import (
    CPU,
    METHODS,
    RESNET,
    assert_same,
    batches_for,
    final_state,
    heavy_but,
    pretrain,
    resolved_for,
    tiny,
    train_step_for,
    trained,
)
from tutee.data.augment import render_device
from tutee.data.augment.views import Batch
from tutee.data.loader import one_ahead
from tutee.runs import checkpoints


def test_training_goes_on_while_a_checkpoint_is_written(images, tmp_path, monkeypatch):
    save, went_on = checkpoints.save, threading.Event()

    def slow(*arguments):
        assert went_on.wait(60)
        save(*arguments)

    settings = tiny("dino", {"checkpoint.every": 4})
    pretrain(images, tmp_path / "plain", settings)
    monkeypatch.setattr(checkpoints, "save", slow)
    pretrain(images, tmp_path / "slow", settings, callback=lambda row: row["step"] == 7 and went_on.set())
    ours, theirs = (checkpoints.saved(tmp_path / name / "checkpoints")[0] for name in ("slow", "plain"))
    assert ours.name == "step-000000004"
    assert_same(checkpoints.load_tensors(ours), checkpoints.load_tensors(theirs))
    assert_same(final_state(tmp_path / "slow"), final_state(tmp_path / "plain"))


def test_a_failed_write_stops_the_run_before_the_next_is_due(images, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    def after_the_write(row):
        steps.append(row["step"])
        for thread in threading.enumerate():
            if thread.name.startswith("checkpoint"):
                thread.join()

    monkeypatch.setattr(checkpoints, "save_file", full)
    steps = []
    with pytest.raises(tutee.TrainingError, match="No space"):
        pretrain(images, tmp_path, tiny("byol", {"checkpoint.every": 4}), callback=after_the_write)
    assert steps[-1] <= 6


def test_the_next_batch_is_fetched_before_this_one_trains():
    fetched, batches = [], [Batch({"x": torch.tensor(number)}) for number in range(3)]
    source = (fetched.append(batch) or batch for batch in batches)
    assert [(int(batch.pixels["x"]), len(fetched)) for batch in one_ahead(source, CPU)] == [(0, 2), (1, 3), (2, 3)]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "settings",
    heavy_but(
        [*METHODS[:9], "inpaint-mit", "dinov2", "dinov2-sinkhorn", "dinov2-gram", "lejepa", "resnet"],
        soak=[*METHODS[4:9], "dinov2-sinkhorn", "dinov2-gram"],
    ),
)
@pytest.mark.parametrize("whole", [True, pytest.param(False, marks=pytest.mark.soak)], ids=["networks", "stages"])
def test_graphs_have_no_break_and_are_made_only_in_the_first_step(images, settings, whole):
    """HPM hides more hard patches with each epoch, and stochastic depth drops other rows at each step."""
    resolved = resolved_for(images, tiny("byol", RESNET) if settings == "resnet" else tiny(settings))
    train_step, graphs = train_step_for(resolved), []
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph.forward}
    for network in (train_step.plan.student, train_step.plan.teacher):
        for stage in network.stages:
            stage.compile_arithmetic(**options)
        if whole:
            network.compile_whole(**options)
    counts = []
    for step, batch in batches_for(resolved, train_step, range(4, 9) if "gram" in settings else range(2, 7)):
        assert not train_step.step(step, batch).skipped
        counts.append(len(graphs))
    assert counts[0] > 0
    assert counts == counts[:1] * 5


@pytest.mark.heavy
def test_a_compiled_dino_step_is_four_graphs_and_gives_the_eager_weights(images, monkeypatch):
    """They are the colours of each crop size, the teacher and the student."""
    graphs = []
    counting = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(torch, "compile", functools.partial(counting, fullgraph=True))
    monkeypatch.setattr("tutee.training.build.input_path", lambda *_: "device")
    monkeypatch.setattr(render_device, "_compiled", render_device._compiled.__wrapped__)
    torch.compiler.reset()
    settings = tiny("dino", {"runtime.precision": "fp64"})
    assert_same(trained(images, settings | {"runtime.compile": True}), trained(images, settings), 1e-9)
    assert len(graphs) == 4
