"""One file for each method. `__all__` holds what a user's own method may build on."""

from typing import Any

from tutee.config.defaults import Scale
from tutee.config.tables import Table, merge
from tutee.data.augment.draws import ViewGroup
from tutee.evaluation.health import Symptom
from tutee.methods import byol, dino, dinov2, distill, hpm, inpaint, lejepa, mae, moco, simclr
from tutee.methods.assessment import Findings, Panel, Verdict
from tutee.methods.base import Loss, Method, StoredTargets, Sum, Validation, WholeBatch
from tutee.system.errors import unknown

__all__ = [
    "Findings",
    "Loss",
    "Method",
    "Panel",
    "Scale",
    "StoredTargets",
    "Sum",
    "Symptom",
    "Validation",
    "Verdict",
    "ViewGroup",
    "WholeBatch",
]

_REGISTERED: tuple[type[Method[Any]], ...] = (
    dino.Dino,
    dinov2.Dinov2,
    lejepa.Lejepa,
    byol.Byol,
    moco.Moco,
    simclr.Simclr,
    mae.Mae,
    hpm.Hpm,
    inpaint.Inpaint,
    distill.Distill,
)
METHODS = {method.name: method for method in _REGISTERED}

DEFAULT = dino.Dino
CONTINUING = simclr.Simclr
"""The one that `tutee adapt` continues a trained model with."""
QUICKEST = moco.Moco
"""The one that learns soonest from scratch, which the demo shows."""


def named(name: str) -> type[Method[Any]]:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]


def recipes(own: type[Method[Any]] | None = None) -> dict[str, Table]:
    """Every recipe by name, with those of a user's own method."""
    return {
        name: merge({"method": {"name": method.name}}, table)
        for method in filter(None, (*METHODS.values(), own))
        for name, table in method.recipes().items()
    }


def recipe(name: str, own: type[Method[Any]] | None = None) -> Table:
    if name not in (known := recipes(own)):
        raise unknown("recipe", name, known)
    return known[name]
