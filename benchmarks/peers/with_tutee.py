"""tutee's side of each case."""

import contextlib
import itertools
import os
import tempfile
import time

import numpy as np
import torch

import tutee
from benchmarks.peers import cases, measure
from tutee.config.settings import Reading, Views
from tutee.data.augment.draws import ViewGroup
from tutee.data.augment.views import Batch, ViewMaker
from tutee.data.catalogue.split import open_images
from tutee.data.images.pixels import PixelFormat
from tutee.methods import recipe
from tutee.parallel.choose import make_plan
from tutee.parallel.world import joined
from tutee.system.allocator import keeping_freed_memory
from tutee.training.build import build_run, make_loader
from tutee.training.request import TrainingRequest
from tutee.training.step import TrainStep
from tutee.training.trial import perturb, resolve_trial


def _runtime(given):
    return {"device": given.device, "precision": given.precision, "compile": given.compile}


def views(given, folder, path):
    source = open_images(Reading.of({"train": [getattr(given, folder)]})).source
    groups = [ViewGroup("global", ("first", "second")), ViewGroup("local", ("local",) * 8)]
    settings, shrink = Views(**recipe("dino-vit-small")["views"]), 448 if path == "shrunk" else None
    maker = ViewMaker(source, groups, settings, PixelFormat(), 0, "device" if path == "device" else "host", shrink)

    def make(epoch):
        maker._kept.clear()  # Only a small data set stays decoded in memory.
        for numbers in np.array_split(np.arange(len(source)), max(1, len(source) // 8)):
            batch = maker.make(numbers, epoch)
            for images in batch.views(slice(None), torch.float32).values() if path == "floats" else ():
                images.sub_(0.45).div_(0.225)

    with keeping_freed_memory(torch.device(given.device)), tempfile.TemporaryDirectory() as os.environ["TUTEE_CACHE"]:
        return measure.time_views(make, len(source))


def stepper(given, name, fast=True, more=None):
    """One step from the middle of a run, on views that are already on the device."""
    settings = {"train.batch_size": cases.batch_size(name, given.device)} | cases.SMALLER.get(name, {}) | (more or {})
    size = settings["train.batch_size"]
    request = TrainingRequest.of(recipe=name, fast=fast, workers=0, settings=settings, **_runtime(given))
    built = build_run(resolve_trial(request))
    perturb(built.method)
    with joined(built.device) as world:
        train_step = TrainStep(make_plan(built.method, world, built.layout))
    batch = next(make_loader(built.resolved, train_step.plan).batches(range(1), 0, world.device))
    if batch.colour:  # On a GPU the colour is still to do, and the other side's step has none.
        finished = batch.views(slice(None), torch.float32)
        batch = Batch({group: x.unflatten(0, (-1, size)).permute(1, 0, 3, 4, 2) for group, x in finished.items()})
    steps = itertools.count(built.resolved.timeline.steps // 2)

    def one():
        assert not train_step.step(next(steps), batch).skipped

    return one


def step(given, name, fast=True):
    before = measure.peak_mb(given.device)
    one = stepper(given, name, fast)
    with keeping_freed_memory(torch.device(given.device)):
        return measure.time_steps(one, given.device, before, given.count)


def _train(given, folder, method, **length):
    """With all that a run does by default: the survey, health checks, a checkpoint and the report."""
    start = time.perf_counter()
    summary = tutee.pretrain(f"{given.cifar10}/train", folder, method=method, quiet=True, **length, **_runtime(given))
    return summary, time.perf_counter() - start


def _warm_up(given, method):
    """lightly's side compiles before its clock starts, too."""
    if given.compile:
        with tempfile.TemporaryDirectory() as folder:
            _train(given, folder, method, steps=5)


def run(given, method):
    _warm_up(given, method)
    with tempfile.TemporaryDirectory() as folder:
        summary, seconds = _train(given, folder, method, epochs=cases.RUN_EPOCHS)
        images = (
            summary["steps"]
            * tutee.pretrain(config=f"{folder}/config.toml", dry_run=True, quiet=True)["train"]["batch_size"]
        )
    return {"images_per_s": images / seconds, "seconds": seconds, "health_share": summary["health_seconds"] / seconds}


def _steps_per_s(train, data, skipped, timed, settings, **options):
    """Loading, steps and logging, between two of the run's own reports. Starting and finishing are left out."""
    reported = {}

    class Timed(Exception):
        pass

    def note(row):
        reported[row["step"]] = time.perf_counter()
        if row["step"] == skipped + timed:
            raise Timed

    with tempfile.TemporaryDirectory() as run, contextlib.suppress(Timed):
        train(data, run, quiet=True, callback=note, settings=settings | {"monitor.log_every": skipped}, **options)
    return timed / (reported[skipped + timed] - reported[skipped])


def dino_run(given, folder):
    images, steps = cases.batch_size("dino", given.device), cases.dino_steps(given.device)
    settings = {"monitor.health_images": 0} if given.device == "cpu" else {}
    options = {"recipe": "dino-vit-small", "batch_size": images, **_runtime(given)}
    return {"images_per_s": images * _steps_per_s(tutee.pretrain, getattr(given, folder), *steps, settings, **options)}


def adapt(given, precision=None):
    """Of a run that is long enough to evaluate nothing between these steps."""
    options = (
        cases.ADAPTING | _runtime(given) | {"steps": 1000, "labels": "none", "precision": precision or given.precision}
    )
    options["settings"] = options["settings"] | {"train.images": 512, "monitor.guard_images": 0}  # For a quick start.
    rate = _steps_per_s(tutee.adapt, f"{given.eurosat}/train", *cases.ADAPT_STEPS, **options)
    return {"images_per_s": options["batch_size"] * rate}


def embed(given, precision=None):
    """With the opening of the model and of the folder, which the other sides leave out."""
    tutee.load(cases.EMBEDDER)
    start = time.perf_counter()
    done = tutee.embed(
        cases.EMBEDDER, given.embedded, device=given.device, precision=precision or given.precision, quiet=True
    )
    return {"images_per_s": done["images"] / (time.perf_counter() - start)}


def anomalies(given, name):
    """`fit` ends by predicting every held-out image. This also counts its threshold, pixel scores and report."""
    tutee.load(cases.EMBEDDER)
    options = {"task": "anomaly", "val": cases.HELD_OUT.get(name), "device": given.device, "precision": given.precision}
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        done = tutee.fit(cases.EMBEDDER, getattr(given, name), f"{folder}/run", quiet=True, **options)
    return {"seconds": time.perf_counter() - start, "auroc": done["scores"]["score"], "verdict": done["verdict"]}


def race(given, method):
    _warm_up(given, method)
    with tempfile.TemporaryDirectory() as folder:
        summary, seconds = _train(given, folder, method, time=f"{given.knn_seconds}s")
        knn = tutee.evaluate(folder, given.cifar10, probe="knn", baselines=False, quiet=True)["knn"]["20"]
    return {"knn": knn, "seconds": seconds, "steps": summary["steps"], "collapse": summary["collapse"]}
