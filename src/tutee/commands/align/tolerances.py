"""How far a correct run may be from the reference. docs/align.md says how these were calibrated."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from tutee.system.errors import InputError, unknown


@dataclass(frozen=True)
class Tolerances:
    """Relative errors in the Euclidean norm."""

    stage: float
    rough_stage: float
    """Stages with BatchNorm, and backbones in one piece."""
    loss: float
    gradient: float
    kinked_gradient: float
    """Where rounding can tip a ReLU, a maximum or an ordering, the gradient jumps."""
    gradient_noise: float
    """The share of the whole gradient that any tensor may be off by on top."""
    update: float
    storage: float
    """The rounding of a stored weight, allowed on top of `update`."""
    views: float = 0.03
    sharpness: float = 0.15


_FP64 = Tolerances(
    stage=1e-12,
    rough_stage=1e-10,
    loss=1e-11,
    gradient=1e-9,
    kinked_gradient=1e-9,
    gradient_noise=1e-11,
    update=1e-9,
    storage=1e-15,
)
_FP32 = Tolerances(
    stage=3e-6,
    rough_stage=2e-4,
    loss=2e-5,
    gradient=1e-4,
    kinked_gradient=3e-2,
    gradient_noise=5e-6,
    update=1e-4,
    storage=3e-7,
)
_TEN_BITS = replace(_FP32, stage=4e-3, rough_stage=5e-2, gradient=2e-2, kinked_gradient=0.2, gradient_noise=2e-4)
# From the finest precision to the coarsest.
_BY_PRECISION = {
    "fp64": _FP64,
    "fp32": _FP32,
    "tf32": replace(_TEN_BITS, loss=_TEN_BITS.stage),  # It rounds the losses' own products too.
    "fp16": _TEN_BITS,
    "bf16": replace(_FP32, stage=3e-2, rough_stage=0.2, gradient=0.1, kinked_gradient=0.4, gradient_noise=1e-3),
}
BLIND_SPOTS = {
    "fp32": "fp32 cannot reveal a fault that moves a stage's output by less than about 3e-6.",
    **{
        name: f"{name} cannot reveal small faults, such as another GELU or epsilon; align in fp32 for those."
        for name in ("tf32", "bf16", "fp16")
    },
}


def coarser(*precisions: str) -> str:
    return max(precisions, key=list(_BY_PRECISION).index)


def tolerances_for(precision: str, overrides: Mapping[str, float]) -> Tolerances:
    """Return the precision's own tolerances, with the user's `overrides` by name."""
    defaults = _BY_PRECISION[precision]
    for name, value in overrides.items():
        if name not in asdict(defaults):
            raise unknown("tolerance", name, asdict(defaults))
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise InputError(f"the tolerance {name} must be a number that is not negative, not {value!r}")
    return replace(defaults, **overrides)
