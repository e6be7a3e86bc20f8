"""AdamW, SGD and LARS over named tensors, each of which may be one rank's shard of a parameter."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tutee.config import settings

Norms = Callable[[Sequence[Tensor]], Tensor]
"""The norms of the whole tensors that these are shards of."""


class Optimizer:
    """One update rule over this process's parts of the student's weights."""

    def __init__(
        self,
        spec: settings.Optimizer,
        weights: Mapping[str, Tensor],
        norms: Norms,
        fast: bool,
        factors: Mapping[str, float] | None = None,
    ) -> None:
        """`factors` multiply the rates of single tensors."""
        self.spec = spec
        self.weights = dict(weights)
        self.norms = norms
        self.fast = fast
        self._torch: torch.optim.Optimizer | None = None
        if not weights:  # A pipeline stage may hold nothing to train.
            return
        self.factors = {name: (factors or {}).get(name, 1.0) for name in weights}
        grouped: defaultdict[tuple[bool, float], list[Tensor]] = defaultdict(list)
        for name, weight in weights.items():  # Only one-dimensional tensors escape weight decay.
            grouped[weight.ndim > 1, self.factors[name]].append(weight)
        groups = [
            {"params": params, "decays": decays, "factor": factor} for (decays, factor), params in grouped.items()
        ]
        if spec.name == "adamw":
            fused = fast and next(iter(weights.values())).device.type in ("cpu", "cuda")
            kernel = {"fused": True} if fused else {"foreach": fast}
            self._torch = torch.optim.AdamW(groups, betas=spec.betas, eps=spec.eps, weight_decay=0.0, **kernel)
        else:  # LARS is SGD with momentum on rescaled gradients.
            self._torch = torch.optim.SGD(groups, momentum=spec.momentum, foreach=fast)

    def step(
        self, gradients: Mapping[str, Tensor], lr: float, weight_decay: float, resting: tuple[str, ...] = ()
    ) -> None:
        """Update the tensors that have a gradient, which is used up. Others keep their moments and step counts.

        Those under the `resting` prefixes update their moments alone.
        """
        if self._torch is None or not gradients:
            return
        if self.spec.name == "lars":
            self._trust(gradients, weight_decay)
            weight_decay = 0.0
        inside = self.spec.lr_in_momentum and self.spec.name != "adamw"
        if inside:
            torch._foreach_mul_(list(gradients.values()), [lr * self.factors[name] for name in gradients])
        for group in self._torch.param_groups:
            rate = lr * group["factor"]
            group["lr"] = 1.0 if inside else rate
            group["weight_decay"] = weight_decay * (rate if inside else 1) if group["decays"] else 0.0
        for name, gradient in gradients.items():
            weight = self.weights[name]
            # Fused kernels walk memory in order, and pair up the wrong elements if the layouts differ.
            weight.grad = gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)
        before = {name: self.weights[name].clone() for name in gradients if name.startswith(resting)}
        self._torch.step()
        for name, weight in before.items():
            self.weights[name].copy_(weight)
        self._torch.zero_grad()

    def _trust(self, gradients: Mapping[str, Tensor], weight_decay: float) -> None:
        names = [name for name in gradients if self.weights[name].ndim > 1]
        if not names:
            return
        weights = [self.weights[name] for name in names]
        steps = [gradients[name].add_(self.weights[name], alpha=weight_decay) for name in names]
        weight_norms, step_norms = self.norms(weights), self.norms(steps)
        ratios = torch.where((weight_norms > 0) & (step_norms > 0), self.spec.trust * weight_norms / step_norms, 1.0)
        scale(steps, ratios, self.fast)

    def state(self) -> dict[str, Tensor]:
        """{"parameter/moment": tensor}"""
        held = self._torch.state if self._torch else {}
        return {f"{name}/{kind}": value for name, w in self.weights.items() for kind, value in held.get(w, {}).items()}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        if self._torch is None:
            return
        self._torch.state.clear()
        for path, value in state.items():
            name, kind = path.rsplit("/", 1)
            weight = self.weights[name]
            if kind == "step":
                device = weight.device if self._torch.defaults.get("fused") else "cpu"
                self._torch.state[weight][kind] = value.to(device, torch.float32, copy=True)
            else:
                self._torch.state[weight][kind] = torch.empty_like(weight).copy_(value)


def scale(tensors: Sequence[Tensor], factors: Tensor, fast: bool) -> None:
    """Multiply each tensor by its own factor, in place."""
    if fast and tensors:
        torch._foreach_mul_(list(tensors), list(factors.unbind()))  # Documented, despite the underscore.
        return
    for tensor, factor in zip(tensors, factors, strict=True):
        tensor.mul_(factor)


def ema_update(teacher: Sequence[Tensor], student: Sequence[Tensor], momentum: float, fast: bool) -> None:
    """The teacher's moving average."""
    if fast and teacher:
        torch._foreach_lerp_(list(teacher), list(student), 1 - momentum)
        return
    for average, weight in zip(teacher, student, strict=True):
        average.mul_(momentum).add_(weight, alpha=1 - momentum)


# The rates for a batch of 256 beyond which no published or tried recipe lies, by a wide margin.
_PLAUSIBLE_RATES = {"adamw": (1e-8, 0.1), "lars": (5e-3, 50.0), "sgd": (1e-5, 20.0)}


def rate_concerns(optimizer: settings.Optimizer) -> list[str]:
    """A rate that suits another optimiser is the usual slip."""
    name, rate = optimizer.name, optimizer.lr
    (low, high), spelt = _PLAUSIBLE_RATES[name], {"adamw": "AdamW"}.get(name, name.upper())
    if rate > high:
        usual = " That is a rate for LARS; AdamW's is about 0.001." if name == "adamw" else ""
        return [f"The learning rate {rate:g} is far too high for {spelt}.{usual} Lower --lr, or set optimizer.name."]
    if 0 < rate < low:
        usual = " That may be a rate for AdamW." if name != "adamw" else ""
        return [f"The learning rate {rate:g} is far too low for {spelt}.{usual} Raise --lr, or set optimizer.name."]
    return []
