"""How close two pictures are, and a plain way to fill holes that a network has to beat. Pixels run from 0 to 1."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def psnr(mean_squared_error: float) -> float:
    return -10 * math.log10(mean_squared_error) if mean_squared_error else math.inf


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Of each (C, H, W) pair: an 11x11 Gaussian window of sigma 1.5, without padding."""
    window = (-((torch.arange(11, dtype=a.dtype, device=a.device) - 5) ** 2) / (2 * 1.5**2)).softmax(0)

    def local_mean(x: Tensor) -> Tensor:
        return F.conv2d(F.conv2d(x.flatten(0, 1)[:, None], window.view(1, 1, 1, 11)), window.view(1, 1, 11, 1))

    mean_a, mean_b = local_mean(a), local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (local_mean(a * b) - product) + 0.03**2) / (local_mean(a * a + b * b) - squares + 0.03**2)
    return (luminance * structure).reshape(len(a), -1).mean(1)


def neighbour_fill(images: Tensor, holes: Tensor, rounds: int = 60) -> Tensor:
    """Fill holes by repeatedly averaging each pixel's four neighbours, starting from a coarser fill."""
    known = (~holes).to(images.dtype)
    if max(images.shape[2:]) == 1:
        return images * known
    weight = F.avg_pool2d(known, 2, ceil_mode=True)
    coarse = F.avg_pool2d(images * known, 2, ceil_mode=True) / weight.clamp_min(1e-6)
    filled = F.interpolate(neighbour_fill(coarse, weight == 0, rounds), images.shape[2:], mode="bilinear")
    for _ in range(rounds):
        padded = F.pad(filled.where(holes, images), (1, 1, 1, 1), mode="replicate")
        filled = (padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1] + padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:]) / 4
    return filled.where(holes, images)
