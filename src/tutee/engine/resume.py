"""Deciding whether a command continues the run that is already in its folder."""

import json
from typing import Any

from tutee.config.request import Table, flatten, merge
from tutee.config.settings import RECIPE_SECTIONS
from tutee.data.manifest import manifest_difference
from tutee.engine.setup import Job, Setup, Sources, resolve
from tutee.errors import InputError, some
from tutee.outputs.run_folder import RunFolder

# Data and trained models are compared by content, so they may move. The limit only decides when a run gives up.
_FREE = ("data.train", "data.val", "data.max_unreadable", "backbone.init", "teacher.model")


def _recipe(table: Table) -> dict[str, Any]:
    flat = flatten(json.loads(json.dumps({name: table.get(name, {}) for name in RECIPE_SECTIONS})))
    return {name: value for name, value in flat.items() if name not in _FREE}


def resumed_setup(job: Job, sources: Sources, run: RunFolder) -> tuple[Setup, list[str]]:
    """The stored recipe with this command's runtime, and notices of what changed.

    Only settings that either command gave are compared, so that a run outlives a change of defaults.
    """
    if difference := manifest_difference(run.manifest, sources.train):
        raise InputError(f"{run.path} was trained on other images: {difference}; give a new --out")
    for option, checksum in sources.checksums().items():
        if checksum != run.read_origin()["checksums"][option]:
            began = "other weights" if checksum else "a model"
            raise InputError(f"{run.path} began with {began} for {option}; repeat it, or give a new --out")
    stored = run.read_settings()
    old, new = _recipe(stored), _recipe(resolve(job, sources).settings.table())
    asked = _recipe(job.request).keys() | _recipe(run.read_origin()["request"]).keys() | {"method.name"}
    if changed := [name for name in sorted(asked) if old.get(name) != new.get(name)]:
        listed = (f"{name} was {old.get(name, 'not set')} and is now {new.get(name, 'not set')}" for name in changed)
        raise InputError(f"{run.path} has another recipe: {some(listed)}; repeat its settings, or give a new --out")
    request = merge({name: stored.get(name, {}) for name in RECIPE_SECTIONS}, job.request)
    setup = resolve(job, sources, request)
    before, now = stored.get("runtime", {}), setup.settings.table()["runtime"]
    notices = [
        f"runtime.{name} changed from {before.get(name, 'its default')} to {now.get(name, 'its default')}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name) and name != "workers"
    ]
    return setup, notices
