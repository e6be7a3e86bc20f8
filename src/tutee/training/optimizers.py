"""AdamW, SGD and LARS over named tensors, each of which may be one rank's shard of a parameter."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tutee.config import settings

logger = logging.getLogger(__name__)

Norms = Callable[[Sequence[Tensor]], Tensor]
"""Gives the norms of the whole tensors that these are shards of."""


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
        self.factors = {name: (factors or {}).get(name, 1.0) for name in weights}
        self._torch: torch.optim.Optimizer | None = None
        if weights:  # A pipeline stage may hold nothing to train.
            self._torch = self._make_torch_optimizer()

    def _make_torch_optimizer(self) -> torch.optim.Optimizer:
        grouped: defaultdict[tuple[bool, float], list[Tensor]] = defaultdict(list)
        for name, weight in self.weights.items():
            decays = weight.ndim > 1
            grouped[decays, self.factors[name]].append(weight)
        groups = [
            {"params": params, "decays": decays, "factor": factor} for (decays, factor), params in grouped.items()
        ]

        spec = self.spec
        if spec.name != "adamw":  # LARS is SGD with momentum on rescaled gradients.
            return torch.optim.SGD(groups, momentum=spec.momentum, foreach=self.fast)
        device = next(iter(self.weights.values())).device
        if self.fast and device.type in ("cpu", "cuda"):
            return torch.optim.AdamW(groups, betas=spec.betas, eps=spec.eps, weight_decay=0.0, fused=True)
        return torch.optim.AdamW(groups, betas=spec.betas, eps=spec.eps, weight_decay=0.0, foreach=self.fast)

    def step(
        self, gradients: Mapping[str, Tensor], lr: float, weight_decay: float, resting: tuple[str, ...] = ()
    ) -> None:
        """Update the tensors that have a gradient, which is used up. Others keep their moments and step counts.

        Those under the `resting` prefixes update their moments alone.
        """
        if self._torch is None or not gradients:
            return
        if self.spec.name == "lars":
            self._apply_trust_ratios(gradients, weight_decay)
            weight_decay = 0.0  # It is in the gradients now.
        self._set_rates(self._torch, gradients, lr, weight_decay)
        for name, gradient in gradients.items():
            self.weights[name].grad = _laid_out_like(self.weights[name], gradient)

        resting_weights = {name: self.weights[name].clone() for name in gradients if name.startswith(resting)}
        self._torch.step()
        for name, weight in resting_weights.items():
            self.weights[name].copy_(weight)
        self._torch.zero_grad()

    def _set_rates(
        self, optimizer: torch.optim.Optimizer, gradients: Mapping[str, Tensor], lr: float, weight_decay: float
    ) -> None:
        """Put the rate into torch's groups or, where the momentum is to add up whole steps, into the gradients."""
        in_momentum = self.spec.lr_in_momentum and self.spec.name != "adamw"
        if in_momentum:
            torch._foreach_mul_(list(gradients.values()), [lr * self.factors[name] for name in gradients])
        for group in optimizer.param_groups:
            rate = lr * group["factor"]
            decay = weight_decay if group["decays"] else 0.0
            if in_momentum:
                group.update(lr=1.0, weight_decay=decay * rate)
            else:
                group.update(lr=rate, weight_decay=decay)

    def _apply_trust_ratios(self, gradients: Mapping[str, Tensor], weight_decay: float) -> None:
        """Add the decay to each gradient of two dimensions or more, and scale it to the norm of its weight."""
        names = [name for name in gradients if self.weights[name].ndim > 1]
        if not names:
            return
        steps = [gradients[name].add_(self.weights[name], alpha=weight_decay) for name in names]
        weight_norms = self.norms([self.weights[name] for name in names])
        step_norms = self.norms(steps)
        ratios = torch.where((weight_norms > 0) & (step_norms > 0), self.spec.trust * weight_norms / step_norms, 1.0)
        for step, ratio in zip(steps, ratios, strict=True):  # A kernel for each is cheaper than a wait for the ratios.
            step.mul_(ratio)

    def state(self) -> dict[str, Tensor]:
        """Return the moments and step counts, each under the name "parameter/moment"."""
        if self._torch is None:
            return {}
        state = {}
        for name, weight in self.weights.items():
            for kind, value in self._torch.state.get(weight, {}).items():
                state[f"{name}/{kind}"] = value
        return state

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


def _laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """Fused kernels walk memory in order, and pair up the wrong elements if the layouts differ."""
    if gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)


def scale(tensors: Sequence[Tensor], factors: Sequence[float], fast: bool) -> None:
    """Multiply each tensor by its own factor, in place. With factors on the device, that would be a kernel for each."""
    if not fast:
        for tensor, factor in zip(tensors, factors, strict=True):
            tensor.mul_(factor)
    elif any(factor != 1 for factor in factors):
        torch._foreach_mul_(list(tensors), list(factors))  # Documented, despite the underscore.


def ema_update(teacher: Sequence[Tensor], student: Sequence[Tensor], momentum: float, fast: bool) -> None:
    """Move each of the teacher's tensors towards the student's, in place."""
    if fast and teacher:
        torch._foreach_lerp_(list(teacher), list(student), 1 - momentum)
        return
    for average, weight in zip(teacher, student, strict=True):
        average.mul_(momentum).add_(weight, alpha=1 - momentum)


# The rates for a batch of 256 beyond which no published or tried recipe lies, by a wide margin.
_PLAUSIBLE_RATES = {"adamw": (1e-8, 0.1), "lars": (5e-3, 50.0), "sgd": (1e-5, 20.0)}


def warn_of_implausible_rate(optimizer: settings.Optimizer) -> None:
    """A rate that suits another optimiser is the usual slip."""
    lowest, highest = _PLAUSIBLE_RATES[optimizer.name]
    is_adamw = optimizer.name == "adamw"
    name = "AdamW" if is_adamw else optimizer.name.upper()
    rate = optimizer.lr
    if rate > highest:
        guess = " That is a rate for LARS; AdamW's is about 0.001." if is_adamw else ""
        logger.warning(
            f"The learning rate {rate:g} is far too high for {name}.{guess} Lower --lr, or set optimizer.name."
        )
    elif 0 < rate < lowest:
        guess = "" if is_adamw else " That may be a rate for AdamW."
        logger.warning(
            f"The learning rate {rate:g} is far too low for {name}.{guess} Raise --lr, or set optimizer.name."
        )
