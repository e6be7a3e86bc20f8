"""BatchNorm over all replicas' parts of a micro-batch. torch's own refuses the CPU, and waits for a GPU."""

import functools
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch import distributed as dist

from tutee.system.errors import InputError


class _Gather(torch.autograd.Function):
    """Stacks the tensors of all replicas, and returns to each replica its part of the gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, group: Any) -> Tensor:
        context.group = group
        gathered = x.new_zeros(dist.get_world_size(group), *x.shape)
        gathered[dist.get_rank(group)] = x
        dist.all_reduce(gathered, group=group)
        return gathered

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total[dist.get_rank(context.group)], None


def _normalised(norm: Any, group: Any, x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shape = (1, -1, *[1] * (x.ndim - 2))
    # Every replica has as many rows. Combining variances avoids the cancellation in a sum of squares.
    own_moments = torch.stack(torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0))
    variances, means = _Gather.apply(own_moments, group).unbind(1)
    mean = means.mean(0)
    variance = (variances + (means - mean).square()).mean(0)
    if norm.track_running_stats:
        count = x.numel() // x.shape[1] * len(means)
        with torch.no_grad():
            norm.num_batches_tracked += 1
            momentum = 1 / norm.num_batches_tracked.to(mean.dtype) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean, momentum)
            norm.running_var.lerp_(variance * count / (count - 1), momentum)
    scale = (variance + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    y = (wide - mean.view(shape)) * scale.view(shape)
    if norm.affine:
        y = y + norm.bias.view(shape)
    return y.to(x.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(norm: Any, group: Any, x: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, x)
    y = _normalised(norm, group, x)
    if isinstance(norm, BatchNormAct2d):
        return norm.act(norm.drop(y))
    return y


def synchronise_batch_norm(network: nn.Module, group: Any) -> None:
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | BatchNormAct2d):
            module.forward = functools.partial(_forward, module, group)  # type: ignore[method-assign]
        elif module.training and getattr(module, "running_var", None) is not None:
            raise InputError(f"{type(module).__name__} keeps batch statistics that cannot be shared between replicas")
