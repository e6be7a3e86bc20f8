"""Deciding whether a command continues the run that is already in its folder."""

import json
from dataclasses import replace
from typing import Any

from tutee.config.settings import RECIPE_SECTIONS
from tutee.config.tables import Table, flatten, merge
from tutee.data.sources.manifest import manifest_difference
from tutee.errors import InputError, some
from tutee.request import Request
from tutee.runs.folder import RunFolder
from tutee.training.resolve import OpenedInputs, ResolvedRun, resolve

# Data and trained models are compared by content, so they may move. The limit only decides when a run gives up.
_FREE = ("data.train", "data.val", "data.max_unreadable", "backbone.init", "teacher.model")


def _recipe(table: Table) -> dict[str, Any]:
    flat = flatten(json.loads(json.dumps({name: table.get(name, {}) for name in RECIPE_SECTIONS})))
    return {name: value for name, value in flat.items() if name not in _FREE}


def resolve_resumed(request: Request, inputs: OpenedInputs, run: RunFolder) -> tuple[ResolvedRun, list[str]]:
    """The stored recipe with this command's runtime, and notices of what changed.

    Only settings that either command gave are compared, so that a run outlives a change of defaults.
    """
    if difference := manifest_difference(run.manifest, inputs.train):
        raise InputError(f"{run.path} was trained on other images: {difference}; give a new --out")
    for option, checksum in inputs.checksums().items():
        if checksum != run.read_origin()["checksums"][option]:
            began = "other weights" if checksum else "a model"
            raise InputError(f"{run.path} began with {began} for {option}; repeat it, or give a new --out")
    stored = run.read_settings()
    old, new = _recipe(stored), _recipe(resolve(request, inputs).settings.table())
    asked = _recipe(request.given).keys() | _recipe(run.read_origin()["request"]).keys() | {"method.name"}
    if changed := [name for name in sorted(asked) if old.get(name) != new.get(name)]:
        listed = (f"{name} was {old.get(name, 'not set')} and is now {new.get(name, 'not set')}" for name in changed)
        raise InputError(f"{run.path} has another recipe: {some(listed)}; repeat its settings, or give a new --out")
    given = merge({name: stored.get(name, {}) for name in RECIPE_SECTIONS}, request.given)
    # The recipe is the stored one, which an earlier release may have accepted with settings that have no effect.
    resolved = resolve(replace(request, spelt_out=frozenset()), inputs, given)
    before, now = stored.get("runtime", {}), resolved.settings.table()["runtime"]
    notices = [
        f"runtime.{name} changed from {before.get(name, 'its default')} to {now.get(name, 'its default')}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name) and name != "workers"
    ]
    return resolved, notices
