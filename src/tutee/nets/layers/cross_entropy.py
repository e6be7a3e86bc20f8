"""Cross-entropy between wide logits, a few rows at a time."""

from typing import Any

import torch
from torch import Tensor

_VALUES_AT_ONCE = {"cpu": 2**19}


def _log_targets(teacher: Tensor, shift: Tensor, temperature: float) -> Tensor:
    return torch.add(shift, teacher, alpha=1 / temperature).log_softmax(-1)


class _Chunked(torch.autograd.Function):
    """Computes the loss and its gradient a few rows at a time, so that neither softmax has to be kept."""

    @staticmethod
    def forward(
        context: Any,
        student: Tensor,
        teacher: Tensor,
        shift: Tensor,
        weights: Tensor,
        temperatures: tuple[float, float],
    ) -> Tensor:
        gradient = torch.empty_like(student)
        total = student.new_zeros(())
        count = max(1, _VALUES_AT_ONCE.get(student.device.type, 2**26) // student.shape[1])
        for s, t, w, out in zip(*(x.split(count) for x in (student, teacher, weights, gradient)), strict=True):
            q = _log_targets(t, shift, temperatures[1]).exp_()
            log_p = (s / temperatures[0]).log_softmax(-1)
            total -= torch.linalg.vecdot(q, log_p) @ w
            torch.mul(log_p.exp_().sub_(q), w[:, None] / temperatures[0], out=out)
        context.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return context.saved_tensors[0].mul_(gradients[0]), None, None, None, None


def soft_cross_entropy(
    student: Tensor, teacher: Tensor, shift: Tensor, weights: Tensor, temperatures: tuple[float, float], fast: bool
) -> Tensor:
    """Return the weighted sum over rows of the cross-entropy between the teacher's and the student's softmax.

    `temperatures` divide the student's and the teacher's logits, in that order. `shift` is then added to the teacher's.
    """
    if fast:
        return _Chunked.apply(student, teacher, shift, weights, temperatures)
    q = _log_targets(teacher, shift, temperatures[1]).exp()
    return -((q * (student / temperatures[0]).log_softmax(-1)).sum(-1) * weights).sum()
