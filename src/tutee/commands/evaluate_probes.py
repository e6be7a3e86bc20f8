"""`tutee eval --probe`: some backbones side by side, or one beside its start and its untrained self."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tutee import tasks
from tutee.commands.evaluation_result import EvalResult, result_key
from tutee.commands.named_model import NamedModel
from tutee.commands.options import SharedOptions
from tutee.commands.placement import placement_of
from tutee.config.settings import Reading, Settings
from tutee.config.tables import Table, merge
from tutee.config.tuning import Tuning
from tutee.data.catalogue.split import Split, open_split
from tutee.data.survey import Survey
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet
from tutee.system import terminal
from tutee.system.errors import InputError, some, unknown
from tutee.tasks.base import Task
from tutee.tasks.objective import FineTuner
from tutee.tasks.probe_table import Role, size_text
from tutee.tasks.prober import ProbeJob, Prober

logger = logging.getLogger(__name__)

FineTunerFactory = Callable[[Settings | None, Table], FineTuner]
"""Takes the settings of the model's own run, and those that the user gave."""


class _Contender(NamedTuple):
    key: str
    """Its key in the results."""
    role: Role
    name: str
    backbone: Backbone
    model: NamedModel
    """The model that it is, or whose baseline it is."""


def probers_for(probes: Sequence[str]) -> dict[type[Task], type[Prober]]:
    """Return the probers that have these probes, each by its task."""
    probers = {task: task.prober for task in tasks.TASKS if task.prober}
    known = [probe for prober in probers.values() for probe in prober.probes]
    for probe in probes:
        if probe not in known:
            raise unknown("probe", probe, known)
    return {task: prober for task, prober in probers.items() if set(prober.probes) & set(probes)}


def probe_models(
    models: Sequence[NamedModel],
    options: SharedOptions,
    probes: Sequence[str],
    baselines: bool,
    tuning: Tuning,
    fine_tuner: FineTunerFactory | None,
) -> EvalResult:
    prober_types = probers_for(probes)
    for task in prober_types:
        options = replace(options, data=tasks.reading_for(task, options.data))
    with terminal.waiting("Opening the images"):
        job = _open_job(models, options, probes, tuning)
        prober_types = prober_types or _default_prober(job)
        for setting, owner in tasks.foreign_settings(list(prober_types)).items():
            if owner.prober:
                options.refuse([f"data.{setting}"], f"is for --probe {owner.prober.probes[0]}")
        probers = [prober_type(job) for prober_type in prober_types.values()]
    if len(models) == 1:
        _log_other_rivals(models[0])

    result = EvalResult(model=models[0].name, results={}, headline={}, panels=[])
    for prober in probers:
        keys = []
        for key, role, name, backbone, model in _contenders(models, options, prober, baselines):
            tuner = fine_tuner and fine_tuner(model.settings, _runtime_and_seed(options))
            prober.measure(role, name, backbone, model.task, tuner)
            keys.append(key)
        _add_findings(result, keys, prober)
    result.skip_reasons = job.unreadable
    return result


def _default_prober(job: ProbeJob) -> dict[type[Task], type[Prober]]:
    """Return that of the task which `fit` would choose for the data, or else the first."""
    task = tasks.choose(job.split, job.data)
    if not (task.prober and task.prober.default_probes):
        task = tasks.TASKS[0]
    assert task.prober
    return {task: task.prober}


def _open_job(models: Sequence[NamedModel], options: SharedOptions, probes: Sequence[str], tuning: Tuning) -> ProbeJob:
    split = _open_split(models, options)
    if split.val is None:
        raise InputError("give held-out images with --val, or hold out a fifth of each class with --val 0.2")
    # Unless the user sets a limit, any share of unreadable images is skipped and listed.
    lenient = Reading.of({"max_unreadable": 1.0} | options.data.stated())
    return ProbeJob(
        split=split,
        val=split.val,
        data=Reading.of(split.settings | options.data.stated()),
        survey=Survey.of(split.train, lenient),
        probes=probes,
        size_was_asked=options.image_size is not None,
        placement=placement_of(options.runtime),
        seed=options.seed,
        tuning=tuning,
    )


def _open_split(models: Sequence[NamedModel], options: SharedOptions) -> Split:
    """The first run among the models supplies the images, unless the user names some. That run's split stays."""
    supplier = next((model for model in models if model.own_data()), models[0])
    data = supplier.reading(options.data)
    if not options.names_images:
        own = supplier.own_data()
        if not own.get("train"):
            raise InputError("give labelled images with --train, and held-out ones with --val")
        if options.val:
            own = {name: value for name, value in own.items() if name not in ("val", "val_share")}
        data = Reading.of(merge({"data": own}, {"data": data.stated()})["data"])
    kept = next(filter(None, (model.kept_split() for model in models)), None)

    def opening(rules: Reading) -> Split:
        return open_split(rules, options.train, options.val, kept, options.runtime.workers)

    return supplier.open_by_its_rules(data, opening)


def _contenders(
    models: Sequence[NamedModel], options: SharedOptions, prober: Prober, baselines: bool
) -> Iterator[_Contender]:
    """Yield one at a time, so that only one network is held. Only a single model gets its baselines."""
    job = prober.job
    train = job.split.train
    first_run = next((model.settings.data for model in models if model.settings), None)
    runs = [model.weights for model in models if model.weights.made_by_tutee]
    runs_side = max((max(run.preprocessing.size) for run in runs), default=0)
    for place, model in enumerate(models):
        if len(models) > 1 or prober.needs_whole_images:
            backbone = model.fair_backbone_for(train, options.data, job.survey, like=first_run, at_least=runs_side)
        else:
            backbone = model.backbone_for(train, options.data)
        yield _Contender(result_key(place, model.name), "baseline" if place else "model", model.name, backbone, model)
    if len(models) > 1 or not baselines:
        return

    (model,) = models
    preprocessing = backbone.preprocessing
    images = CropSet(train, prober.train_numbers, preprocessing, job.placement.workers)
    seed = model.settings.train.seed if model.settings else options.seed
    untrained = Backbone(model.weights, preprocessing).untrained(images, seed, job.placement.device)
    yield _Contender("untrained", "untrained", "untrained", untrained, model)
    if model.settings and model.settings.backbone.init and (start := model.start()):
        yield _Contender("init", "start", model.settings.backbone.init, Backbone(start, preprocessing), model)


def _runtime_and_seed(options: SharedOptions) -> Table:
    runtime = options.runtime.model_dump(include={"device", "workers", "precision", "fast"}, exclude_none=True)
    return {"runtime": runtime, "train": {"seed": options.seed}}


def _add_findings(result: EvalResult, keys: Sequence[str], prober: Prober) -> None:
    table, figures, headline = prober.conclude()
    for key, own in zip(keys, figures, strict=True):
        result.results.setdefault(key, {}).update(own)
    counts: dict[str, Any] = {"train_images": table.train_images, "val_images": table.val_images}
    result.headline = counts | result.headline | headline | {table.key: table.model_dump()}
    result.panels += table.panels()


def _log_other_rivals(model: NamedModel) -> None:
    """Say which models the run's own verdict was against, since they are not measured here."""
    rivals = []
    for table in model.summary.tables[:1] if model.summary else ():
        own, *others = (standing.contender for standing in table.standings())
        for other in others:
            if other.role in ("teacher", "baseline") or (other.role == "start" and other.size != own.size):
                rivals.append(f"{other.name} at {size_text(other.size)}")
    if rivals:
        logger.info(f"The run's verdict also compared {some(rivals)}; name a model after the run to compare it here.")
