"""The plan that carries out a layout."""

from typing import Any

from tutee.methods.base import Method
from tutee.parallel.layout import Layout
from tutee.parallel.pipeline.plan import Pipeline
from tutee.parallel.plan import Plan
from tutee.parallel.replicated import Ddp, Fsdp
from tutee.parallel.world import World

_PLANS: dict[str, type[Plan]] = {"single": Plan, "ddp": Ddp, "fsdp": Fsdp, "pipeline": Pipeline}


def make_plan(method: Method[Any], world: World, layout: Layout) -> Plan:
    return _PLANS[layout.plan](method, world, layout)
