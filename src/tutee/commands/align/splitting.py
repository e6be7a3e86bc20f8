"""Whether a method's step depends on how its batch is split.

The reference takes the candidate's micro-batches, for BatchNorm's sake, so both sides would mix the rows of different
images alike. Here the reference runs one batch in two ways, with BatchNorm on fixed statistics.
"""

import math

import torch
from torch import Tensor

from tutee.commands.align.result import Row
from tutee.commands.align.tolerances import tolerances_for
from tutee.data.augment.views import Batch
from tutee.nets.layers.norms import fix_statistics
from tutee.parallel.plan import Plan, micro_batches


def split_rows(plan: Plan, step: int, batch: Batch) -> list[Row]:
    """Compare two micro-batch sizes on one fp64 process. The plan is of no further use afterwards."""
    if plan.settings.train.batch_size < 2:
        return []
    plan.tap = None
    fix_statistics(plan.student)
    fix_statistics(plan.teacher)

    size = plan.settings.micro_batch_size
    other_size = _other_size(size)
    results = _results(plan, step, batch, size)
    others = _results(plan, step, batch, other_size)
    note = (
        f"micro-batches of {size} and of {other_size} give different results, "
        "so the method mixes the rows of its images"
    )
    return [_row(step, f"split/{name}", value, others.get(name), note) for name, value in results.items()]


def _other_size(size: int) -> int:
    """Return a micro-batch size that cuts the batch in other places."""
    if size > 2:
        return size // 2 + 1
    return 1 if size == 2 else 2


def _results(plan: Plan, step: int, batch: Batch, micro_batch_size: int) -> dict[str, Tensor]:
    """Return the batch's loss terms, its statistics and its whole gradient."""
    plan.micro_batches = micro_batches(plan.settings.train.batch_size, micro_batch_size)
    losses = plan.run(step, batch, 1.0)
    if losses.miscounted():
        plan.student.zero_grad()
        losses = plan.run(step, batch, 1.0, counts=losses.true_divisors())
    gradient = torch.cat([weight.grad.flatten() for weight in plan.student.parameters() if weight.grad is not None])
    plan.student.zero_grad()

    results = {}
    for name, mean in losses.means().items():
        kind = "loss" if name in losses.terms else "statistic"
        results[f"{kind}/{name}"] = mean
    results["gradient"] = gradient * losses.correction()
    return results


def _row(step: int, name: str, value: Tensor, other: Tensor | None, note: str) -> Row:
    if other is None or value.shape != other.shape:
        return Row(step, name, ok=False, note=note)
    # A mean may cancel to nothing, as a correlation does.
    least_scale = 1e-30 if name == "split/gradient" else 0.1
    difference = value - other
    relative = float(difference.norm()) / max(float(other.norm()), least_scale)
    lengths = float(value.norm() * other.norm())
    cosine = float((value * other).sum()) / lengths if lengths else math.nan

    tolerance = tolerances_for("fp64", {}).gradient
    ok = relative <= tolerance
    return Row(step, name, ok, float(difference.abs().max()), relative, cosine, tolerance, "" if ok else note)
