"""The plan that carries out a layout."""

from typing import Any

from tutee.engine.layout import Layout
from tutee.engine.plans.local import Plan
from tutee.engine.plans.pipeline import Pipeline
from tutee.engine.plans.replicated import Ddp, Fsdp
from tutee.engine.world import World
from tutee.methods.base import Method

_PLANS: dict[str, type[Plan]] = {"single": Plan, "ddp": Ddp, "fsdp": Fsdp, "pipeline": Pipeline}


def make_plan(method: Method[Any], world: World, layout: Layout) -> Plan:
    return _PLANS[layout.plan](method, world, layout)
