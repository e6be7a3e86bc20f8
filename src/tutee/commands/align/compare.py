"""One step's tensors from two sides, row by row in the order of computation."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tutee.commands.align.result import Row
from tutee.commands.align.tolerances import Tolerances
from tutee.methods.base import Method
from tutee.nets.backbones.families import has_batch_norm
from tutee.nets.stage import PACKED

_KINDS = ("views", "teacher", "student", "loss", "statistic", "gradient", "updated")
_UPDATES = ("student", "optimizer", "teacher", "older", "method")
_KINKS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.Hardsigmoid, nn.MaxPool2d)


class _Limit(NamedTuple):
    """How far a tensor may be from the reference: `tolerance * scale + rounding`, in the Euclidean norm."""

    tolerance: float
    scale: float
    rounding: float = 0.0


def has_kinks(method: Method[Any]) -> bool:
    """Whether rounding can tip a ReLU, a maximum or an ordering, and so make a gradient jump."""
    return method.has_kinks or any(isinstance(module, _KINKS) for module in method.student.modules())


class Comparer:
    """Chooses each tensor's tolerance from what the method's networks hold."""

    def __init__(self, method: Method[Any], tolerances: Tolerances) -> None:
        self._tolerances = tolerances
        self._student = method.student
        self._has_kinks = has_kinks(method)
        networks = [network for network in (method.teacher, method.student) if network]
        stages = {f"{network.role}/{stage.name}": stage for network in networks for stage in network.stages}
        self._places = {name: place for place, name in enumerate(stages)}
        self._places |= {f"gradient/{name}": -place for place, name in enumerate(method.student.weights())}
        # BatchNorm divides by a small difference, and a backbone in one piece gathers the error of its whole depth.
        self._rough_stages = {
            name for name, stage in stages.items() if has_batch_norm(stage) or stage.name in ("backbone", "frozen")
        }

    def rows(
        self, step: int, candidate: Mapping[str, Tensor], reference: Mapping[str, Tensor], before: Mapping[str, Tensor]
    ) -> list[Row]:
        """Compare every tensor that either side has. `before` is the state that both began the step with."""
        gradient_norms = [float(tensor.norm()) for name, tensor in reference.items() if name.startswith("gradient/")]
        whole_gradient = math.hypot(*gradient_norms)
        rows = []
        for name in sorted(candidate.keys() | reference.keys(), key=self._order):
            obstacle = _why_not_comparable(candidate.get(name), reference.get(name))
            if obstacle:
                rows.append(Row(step, name, ok=False, note=obstacle))
                continue
            actual = candidate[name].double()
            expected = reference[name].double()
            if name.startswith("updated/") and "running_" not in name:
                rows.append(self._update_row(step, name, actual, expected, before))
            else:
                rows.append(_row(step, name, actual, expected, self._limit(name, expected, whole_gradient)))
            if name.startswith("views/"):
                rows.append(self._sharpness_row(step, name, candidate[name], reference[name]))
        return rows

    def _order(self, name: str) -> tuple[int, int, str]:
        kind, _, rest = name.partition("/")
        if kind == "updated":
            place = _UPDATES.index(rest.partition(".")[0])
        else:
            place = self._places.get(name, self._places.get(_stage_of(name), 0))
        return _KINDS.index(kind), place, name

    @property
    def _carried_error(self) -> float:
        """Packed outputs are not replaced by the leader's, so their stage's rounding reaches the loss and the state."""
        packed = any(name.startswith(PACKED) for stage in self._student.stages for name in stage.written)
        return self._tolerances.stage if packed else 0.0

    def _limit(self, name: str, expected: Tensor, whole_gradient: float) -> _Limit:
        tolerances = self._tolerances
        kind = name.partition("/")[0]
        norm = float(expected.norm())
        if kind == "views":  # They are measured against the range of a pixel.
            return _Limit(tolerances.views, math.sqrt(expected.numel()))
        if kind in ("teacher", "student"):
            is_rough = _stage_of(name) in self._rough_stages
            return _Limit(tolerances.rough_stage if is_rough else tolerances.stage, norm)
        if kind in ("loss", "statistic"):
            tolerance = max(tolerances.loss, self._carried_error)
            if kind == "statistic" and expected.ndim == 0 and self._has_kinks:  # Ranks and matches jump.
                tolerance = max(tolerance, tolerances.kinked_gradient)
            return _Limit(tolerance, max(norm, 0.1))  # A mean may cancel to nothing, as a correlation does.
        if kind == "gradient":  # Some are zero but for rounding, such as that of a bias before BatchNorm.
            tolerance = tolerances.kinked_gradient if self._has_kinks else tolerances.gradient
            return _Limit(tolerance, norm, rounding=tolerances.gradient_noise * whole_gradient)
        # What is left are BatchNorm's statistics. They come from the forward pass, in its precision.
        return _Limit(tolerances.rough_stage, max(norm, 0.01 * math.sqrt(expected.numel())))

    def _update_row(self, step: int, name: str, actual: Tensor, expected: Tensor, before: Mapping[str, Tensor]) -> Row:
        """The change is compared, or a wrong update would hide behind the size of the weight."""
        start = before.get(name.removeprefix("updated/"), torch.zeros(())).double()
        tolerance = self._tolerances.update
        if name.startswith("updated/method."):
            tolerance = max(tolerance, self._carried_error)
        rounding = self._tolerances.storage * max(float(expected.norm()), float(start.norm()))
        expected_change = expected - start
        limit = _Limit(tolerance, float(expected_change.norm()), rounding)
        return _row(step, name, actual - start, expected_change, limit)

    def _sharpness_row(self, step: int, name: str, actual: Tensor, expected: Tensor) -> Row:
        """A missing blur or filter barely moves the pixels, but it does move the differences between neighbours."""
        expected_sharpness = _sharpness(expected)
        absolute = abs(_sharpness(actual) - expected_sharpness)
        relative = absolute / max(expected_sharpness, 0.01)
        tolerance = self._tolerances.sharpness
        return Row(step, f"{name}/sharpness", relative <= tolerance, absolute, relative, 1.0, tolerance)


def _stage_of(name: str) -> str:
    """Return "student/head" for "student/head/global"."""
    return name.rpartition("/")[0]


def _sharpness(views: Tensor) -> float:
    return float(views.diff().square().mean().sqrt())


def _why_not_comparable(actual: Tensor | None, expected: Tensor | None) -> str | None:
    if actual is None:
        return "missing from the candidate"
    if expected is None:
        return "missing from the reference"
    if actual.shape != expected.shape:
        return f"shape {tuple(actual.shape)} against {tuple(expected.shape)}"
    not_finite = int((~(actual.isfinite() & expected.isfinite())).sum())
    if not_finite:
        return f"{not_finite / actual.numel():.0%} is not finite or was never computed"
    return None


def _row(step: int, name: str, actual: Tensor, expected: Tensor, limit: _Limit) -> Row:
    difference = actual - expected
    error = float(difference.norm())
    scale = max(limit.scale, limit.rounding, 1e-30)
    relative = error / scale
    tolerance = limit.tolerance + limit.rounding / scale

    lengths = float(actual.norm() * expected.norm())
    cosine = float((actual * expected).sum()) / lengths if lengths else float(error == 0)
    absolute = float(difference.abs().max()) if difference.numel() else 0.0
    return Row(step, name, relative <= tolerance, absolute, relative, cosine, tolerance)
