"""A user's own method can do all that a built-in one can, and its loss cannot go wrong silently."""

import numpy as np
import pytest
import torch
from torch import nn

import tutee
from tests.ranks import train_step_on
from tests.support import CPU, VIT, assert_same, final_state, perturbed_method, pretrain
from tutee.cli.main import run as command_line
from tutee.methods import Loss, Panel, Sum, Validation, Verdict, ViewGroup
from tutee.nets.stage import Context
from tutee.parallel.world import joined
from tutee.runs.loggers import read_metrics
from tutee.training.build import step_inputs
from tutee.training.inputs import open_inputs
from tutee.training.request import TrainingRequest
from tutee.training.resolve import resolve

SETTINGS = VIT | {
    "views.size": 16,
    "train.batch_size": 12,
    "train.steps": 8,
    "runtime.precision": "fp64",
    "runtime.device": "cpu",
    "monitor.report": False,
}


class Plain(tutee.Method):
    name = "plain"

    def build(self, backbone):
        self.student = backbone.network(head=nn.Linear(backbone.width, 4))
        self.teacher = self.student.moving_average()

    def errors(self, output, target):
        return (output["first"] - target["second"]).square().sum(1), (output["second"] - 1).abs().sum(1)

    def loss(self, output, target, context):
        first, second = self.errors(output, target)
        return self.means(near=first, one=second)


class Selected(Plain):
    """Each term counts only some of the images, and none at all in some micro-batches."""

    def loss(self, output, target, context):
        first, second = self.errors(output, target)
        chosen = context.tensor(context.uniform("chosen", 2) < (0.3, 0.7))
        return self.means(near=first[chosen[:, 0]], one=second[chosen[:, 1]])


class OneSelected(Plain):
    def loss(self, output, target, context):
        return self.means(near=sum(self.errors(output, target))[context.tensor(context.positions % 5 != 1)])


class Weighted(Plain):
    """The first term's count is a tensor that is far from its guess, and the second one's is fixed."""

    def loss(self, output, target, context):
        (first, second), weights = self.errors(output, target), context.tensor(context.uniform("w", 1)[:, 0] / 20)
        near = Sum((first * weights).sum(), weights.sum(), len(context))
        return Loss({"near": near, "one": Sum(second.sum(), len(second))})


class Grouped(Plain):
    """Both views in one stream, whose target the loss needs for the whole batch."""

    batch_wide = ("both",)

    def views(self):
        return [ViewGroup("both", ("first", "second"))]

    def loss(self, output, target, context):
        first, second = target["both"].unflatten(0, (2, -1))[:, context.positions]
        return self.means(near=(output["both"] - torch.cat([second, first])).square().sum(1))


class Coupled(Selected):
    """A term of the whole batch's outputs and targets, beside terms of each micro-batch whose counts vary."""

    coupled, batch_wide = ("first", "second"), ("first",)

    def batch_loss(self, output, target, context):
        spread = (torch.cov(output["first"].T) - torch.cov(target["first"].T) + output["second"].std(0)).square()
        return self.means(spread=spread.flatten())


def resolved_with(method, images, settings):
    request = TrainingRequest.of(images, method=method, settings=SETTINGS | settings)
    return resolve(request, open_inputs(request))


def step_gradient(method, images, settings):
    """From SGD's first momentum, which is the gradient that the step used."""
    sgd = {"optimizer.name": "sgd", "optimizer.weight_decay": 0.0}
    resolved = resolved_with(method, images, settings | sgd)
    with joined(CPU) as world:
        train_step = train_step_on(world, resolved)
        train_step.step(3, *next(step_inputs(resolved, train_step.plan, range(3, 5), 0)))
        return {name.split("/")[0][10:]: x.numpy() for name, x in train_step.state("optimizer.").items()}


def autograd_gradient(method, images):
    """The whole batch in one pass, with no plan or accumulator."""
    resolved = resolved_with(method, images, {})
    built, context = perturbed_method(resolved), Context(0, 3, np.arange(12), CPU)
    batch = next(step_inputs(resolved, train_step_on_one(resolved).plan, range(3, 4), 0))[0]
    views = built.student_input(batch.views(slice(None), torch.float64), {}, context)
    results = built.student.double()(views, context), built.teacher.double()(views, context), context
    terms = built.loss(*results).terms | built.batch_loss(*results).terms
    sum(term.total / term.count for term in terms.values()).backward()
    return {name: weight.grad for name, weight in built.student.weights().items()}


def train_step_on_one(resolved):
    with joined(CPU) as world:
        return train_step_on(world, resolved)


def tensors(arrays):
    return {name: torch.from_numpy(x) for name, x in arrays.items()}


@pytest.mark.parametrize("method", [Selected, OneSelected, Weighted, Grouped, Coupled])
@pytest.mark.parametrize("micro", [12, 5, 1])
def test_the_gradient_is_the_whole_batchs_under_any_micro_batch_size(images, method, micro):
    found = step_gradient(method, images, {"runtime.micro_batch_size": micro})
    assert_same(tensors(found), autograd_gradient(method, images), 1e-11)


@pytest.mark.heavy
@pytest.mark.parametrize("method", [Selected, OneSelected, Weighted, Grouped, Coupled])
def test_and_under_every_plan(images, two_ranks, method):
    expected = autograd_gradient(method, images)
    for plan in (
        {"runtime.plan": "ddp"},
        {"runtime.plan": "fsdp"},
        {"runtime.schedule": "1f1b"},
        {"runtime.schedule": "tspipe"},
    ):
        assert_same(
            tensors(two_ranks(step_gradient, method, images, plan | {"runtime.micro_batch_size": 4})), expected, 1e-11
        )


@pytest.mark.parametrize("name", ["loss", "step", "lr", "knn", "grad_norm"])
def test_a_term_cannot_take_the_place_of_the_runs_own_metric(images, tmp_path, name):
    class Named(Plain):
        def loss(self, output, target, context):
            first, second = self.errors(output, target)
            return self.means(**{name: first, "other": second})

    pretrain(images, tmp_path, SETTINGS | {"train.steps": 1}, method=Named)
    (row,) = read_metrics(tmp_path / "metrics.jsonl")
    assert (row["step"], row["loss"]) == (1, pytest.approx(row[f"method_{name}"] + row["other"]))


def test_a_loss_that_cannot_be_added_up_and_a_misspelt_view_are_refused(images, tmp_path):
    class Summed(Plain):
        def loss(self, output, target, context):
            return self.means(near=sum(self.errors(output, target)).sum())

    with pytest.raises(tutee.InputError, match="'near' cannot be added up"):
        pretrain(images, tmp_path, SETTINGS, method=Summed, micro_batch_size=4)
    with pytest.raises(tutee.InputError, match="batch_wide must be a tuple"):
        pretrain(images, None, SETTINGS, method=type("Misspelt", (Plain,), {"batch_wide": ("frist",)}), dry_run=True)


class Centred(Plain):
    def loss(self, output, target, context):
        return super().loss({view: x - x.mean(0) for view, x in output.items()}, target, context)


class MixedUp(Plain):
    def student_input(self, views, guide, context):
        return {view: self.normalise((x + x.flip(0)) / 2) for view, x in views.items()}


class CentredAfterBatchNorm(Centred):
    def build(self, backbone):
        self.student = backbone.network(
            head=nn.Sequential(nn.BatchNorm1d(backbone.width), nn.Linear(backbone.width, 4))
        )
        self.teacher = self.student.moving_average()


@pytest.mark.parametrize(("method", "micro"), [(Centred, 12), (Centred, 1), (MixedUp, 4), (CentredAfterBatchNorm, 12)])
def test_align_finds_mixed_rows_on_one_device(images, method, micro):
    result = tutee.align(images, method=method, settings=SETTINGS, micro_batch_size=micro, steps=1)
    assert result["first_divergence"] == "split/loss/near"


def test_align_accepts_counts_that_differ(images):
    assert tutee.align(images, method=Selected, settings=SETTINGS, micro_batch_size=5, steps=1)["aligned"]


class Complete(Plain):
    inference = ("project",)
    caption = "Each picture is its input."
    builds = 0

    @classmethod
    def default_backbone(cls, images, size):
        return "vit_mini"

    @classmethod
    def defaults(cls, scale):
        return {"views": {"flip": 1 / scale.batch_size}}

    @classmethod
    def recipes(cls):
        return {"complete-short": {"train": {"steps": 3, "batch_size": 4}}}

    @classmethod
    def panels(cls, settings, findings):
        return [Panel("Nearness", "How near.", {"near": "student"}, {"steps": findings.scores.get("steps")})]

    @classmethod
    def verdict(cls, findings):
        return Verdict("good", f"It counted {findings.scores['steps']:g} steps.") if findings.scores else None

    def build(self, backbone):
        super().build(backbone)
        Complete.builds += 1
        self.state["steps"] = torch.zeros(())

    def update(self, statistics):
        self.state["steps"] += 1

    def validate(self, images, context):
        return Validation({"steps": Sum(self.state["steps"], 1)}, {"input": images})

    def project(self, images):
        return self.student({"x": images}, Context(0, 0, np.arange(len(images)), CPU))["x"], self.state["steps"]


@pytest.mark.heavy
def test_defaults_recipes_panels_verdict_and_inference(images, tmp_path, capsys):
    run, Complete.builds = tmp_path / "run", 0
    tutee.pretrain(images, run, method=Complete, recipe="complete-short", eval_every=1, settings={"monitor.sample": 4})
    assert "It counted 3 steps." in capsys.readouterr().out
    assert Complete.builds == 1
    assert all(line in (run / "config.toml").read_text() for line in ("flip = 0.25", 'name = "vit_mini"'))

    (run / "report.html").unlink()
    assert command_line(["report", str(run)]) == 0  # It has the run's folder, and not the class.
    assert all(text in (run / "report.html").read_text() for text in ("Nearness", "It counted 3", Complete.caption))
    tutee.export(run, tmp_path / "out")
    assert "It counted 3 steps." in (tmp_path / "out/README.md").read_text()

    model, inputs = tutee.load(run, method=Complete), torch.rand(2, 3, 24, 24)
    projected, steps = model.project(inputs)
    state = final_state(run)
    expected = nn.functional.linear(model(inputs), state["student.head.weight"], state["student.head.bias"])
    torch.testing.assert_close((projected, steps), (expected, torch.tensor(3.0)), atol=1e-5, rtol=1e-4)
    with pytest.raises(AttributeError, match="method="):
        tutee.load(run).project(inputs)
