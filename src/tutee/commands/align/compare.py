"""One step's tensors from two sides, row by row in the order of computation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tutee.commands.align.tolerances import Tolerances
from tutee.methods.base import Method
from tutee.nets.backbones.families import has_batch_norm
from tutee.nets.stage import PACKED

_KINDS = ("views", "teacher", "student", "loss", "statistic", "gradient", "updated")
_UPDATES = ("student", "optimizer", "teacher", "older", "method")
_KINKS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.Hardsigmoid, nn.MaxPool2d)


@dataclass
class Row:
    """How one tensor of one step differs between the two sides."""

    step: int
    name: str
    ok: bool
    absolute: float = math.nan
    """The largest difference of one element."""
    relative: float = math.nan
    cosine: float = math.nan
    tolerance: float = math.nan
    """What `relative` may reach."""
    note: str = ""


class Comparer:
    """Chooses each tensor's tolerance from what the method's networks hold."""

    def __init__(self, method: Method[Any], tolerances: Tolerances) -> None:
        self.tolerances, self._student = tolerances, method.student
        networks = [network for network in (method.teacher, method.student) if network]
        stages = {f"{network.role}/{stage.name}": stage for network in networks for stage in network.stages}
        self._place = {name: place for place, name in enumerate(stages)}
        self._place |= {f"gradient/{name}": -place for place, name in enumerate(method.student.weights())}
        # BatchNorm divides by a small difference, and a backbone in one piece gathers the error of its whole depth.
        self._rough = {
            name for name, stage in stages.items() if has_batch_norm(stage) or stage.name in ("backbone", "frozen")
        }
        self.kinked = method.has_kinks or any(isinstance(module, _KINKS) for module in method.student.modules())

    def _order(self, name: str) -> tuple[int, int, str]:
        kind, _, rest = name.partition("/")
        if kind == "updated":
            return _KINDS.index(kind), _UPDATES.index(rest.partition(".")[0]), name
        return _KINDS.index(kind), self._place.get(name, self._place.get(name.rpartition("/")[0], 0)), name

    def rows(
        self, step: int, candidate: Mapping[str, Tensor], reference: Mapping[str, Tensor], before: Mapping[str, Tensor]
    ) -> list[Row]:
        whole_gradient = math.hypot(*(float(x.norm()) for name, x in reference.items() if name.startswith("gradient/")))
        rows = []
        for name in sorted(candidate.keys() | reference.keys(), key=self._order):
            ours, theirs = candidate.get(name), reference.get(name)
            if ours is None or theirs is None:
                rows.append(
                    Row(step, name, False, note=f"missing from the {'candidate' if ours is None else 'reference'}")
                )
            elif ours.shape != theirs.shape:
                rows.append(Row(step, name, False, note=f"shape {tuple(ours.shape)} against {tuple(theirs.shape)}"))
            elif broken := int((~(ours.isfinite() & theirs.isfinite())).sum()):
                rows.append(
                    Row(step, name, False, note=f"{broken / ours.numel():.0%} is not finite or was never computed")
                )
            else:
                rows.append(self._row(step, name, ours.double(), theirs.double(), before, whole_gradient))
                if name.startswith("views/"):
                    rows.append(self._sharpness(step, name, ours, theirs))
        return rows

    @property
    def _carried_error(self) -> float:
        """Packed outputs are not replaced by the leader's, so their stage's rounding reaches the loss and the state."""
        packed = any(name.startswith(PACKED) for stage in self._student.stages for name in stage.written)
        return self.tolerances.stage if packed else 0.0

    def _sharpness(self, step: int, name: str, ours: Tensor, theirs: Tensor) -> Row:
        """A missing blur or filter barely moves the pixels, but it does move the differences between neighbours."""
        found, expected = (float(views.diff().square().mean().sqrt()) for views in (ours, theirs))
        error, tolerance = abs(found - expected) / max(expected, 0.01), self.tolerances.sharpness
        return Row(step, f"{name}/sharpness", error <= tolerance, abs(found - expected), error, 1.0, tolerance)

    def _row(
        self, step: int, name: str, ours: Tensor, theirs: Tensor, before: Mapping[str, Tensor], whole_gradient: float
    ) -> Row:
        limits, (kind, _, rest) = self.tolerances, name.partition("/")
        error, scale, rounding = float((ours - theirs).norm()), float(theirs.norm()), 0.0
        if kind == "views":  # Against the range of a pixel.
            tolerance, scale = limits.views, math.sqrt(theirs.numel())
        elif kind in ("teacher", "student"):
            tolerance = limits.rough_stage if name.rpartition("/")[0] in self._rough else limits.stage
        elif kind in ("loss", "statistic"):  # A mean may cancel to nothing, as a correlation does.
            tolerance, scale = max(limits.loss, self._carried_error), max(scale, 0.1)
            if kind == "statistic" and not theirs.ndim:
                tolerance = max(tolerance, limits.kinked_gradient if self.kinked else 0)  # Ranks and matches jump.
        elif kind == "gradient":  # Some are zero but for rounding, such as that of a bias before BatchNorm.
            tolerance, rounding = (
                limits.kinked_gradient if self.kinked else limits.gradient,
                limits.gradient_noise * whole_gradient,
            )
        elif "running_" in rest:  # BatchNorm's statistics come from the forward pass, in its precision.
            tolerance, scale = limits.rough_stage, max(scale, 0.01 * math.sqrt(theirs.numel()))
        else:  # The change is compared, or a wrong update would hide behind the size of the weight.
            start = before.get(rest, torch.zeros(())).double()
            rounding = limits.storage * max(scale, float(start.norm()))
            ours, theirs = ours - start, theirs - start
            tolerance = max(limits.update, self._carried_error if rest.startswith("method.") else 0)
            scale = float(theirs.norm())
        scale = max(scale, rounding, 1e-30)
        tolerance += rounding / scale
        lengths = float(ours.norm() * theirs.norm())
        cosine = float((ours * theirs).sum()) / lengths if lengths else float(error == 0)
        absolute = float((ours - theirs).abs().max()) if ours.numel() else 0.0
        return Row(step, name, error / scale <= tolerance, absolute, error / scale, cosine, tolerance)
