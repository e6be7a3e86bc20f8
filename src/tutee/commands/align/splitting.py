"""Whether a method's step depends on how its batch is split.

The reference takes the candidate's micro-batches, for BatchNorm's sake, so both sides would mix the rows of different
images alike. Here the reference runs one batch in two ways, with BatchNorm on fixed statistics.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tutee.commands.align.compare import Row
from tutee.commands.align.tolerances import tolerances_for
from tutee.data.augment.views import Batch
from tutee.nets.layers.norms import fix_statistics
from tutee.parallel.plan import Plan, micro_batches


def _results(plan: Plan, step: int, batch: Batch, micro_batch_size: int) -> dict[str, Tensor]:
    plan.micro_batches = micro_batches(plan.settings.train.batch_size, micro_batch_size)
    losses = plan.run(step, batch, 1.0)
    if losses.miscounted():
        plan.student.zero_grad()
        losses = plan.run(step, batch, 1.0, counts=losses.true_divisors())
    gradient = torch.cat([w.grad.flatten() for w in plan.student.parameters() if w.grad is not None])
    plan.student.zero_grad()
    means = {f"{'loss' if name in losses.terms else 'statistic'}/{name}": x for name, x in losses.means().items()}
    return means | {"gradient": gradient * losses.correction()}


def split_rows(plan: Plan, step: int, batch: Batch) -> list[Row]:
    """Compare two micro-batch sizes on one fp64 process. The plan is of no further use afterwards."""
    size, batch_size = plan.settings.micro_batch_size, plan.settings.train.batch_size
    if batch_size < 2:
        return []
    other = size // 2 + 1 if size > 2 else 3 - size
    plan.tap = None
    for network in (plan.student, plan.teacher):
        fix_statistics(network)
    ours, theirs = (_results(plan, step, batch, each) for each in (size, other))
    note = f"micro-batches of {size} and of {other} give different results, so the method mixes the rows of its images"
    limit = tolerances_for("fp64", {}).gradient
    return [_row(step, f"split/{name}", x, theirs.get(name), limit, note) for name, x in ours.items()]


def _row(step: int, name: str, ours: Tensor, theirs: Any, limit: float, note: str) -> Row:
    if theirs is None or ours.shape != theirs.shape:
        return Row(step, name, False, note=note)
    # A mean may cancel to nothing, as a correlation does.
    relative = float((ours - theirs).norm()) / max(float(theirs.norm()), 1e-30 if name == "split/gradient" else 0.1)
    lengths = float(ours.norm() * theirs.norm())
    cosine = float((ours * theirs).sum()) / lengths if lengths else math.nan
    ok = relative <= limit
    return Row(step, name, ok, float((ours - theirs).abs().max()), relative, cosine, limit, "" if ok else note)
