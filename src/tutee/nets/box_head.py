"""A detector's head in the manner of FCOS (Tian et al. 2019), and its loss."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.nets.layers.resizing import bilinear

_WIDTH = 128
_FINE_WIDTH = 64
_FINER = 2  # It has this many points a side in each cell of the finest level.
_PRIOR = 0.01
_USUAL_REACH = 4.0  # From a point to a side of its box at the start, in steps between points.
_CANDIDATES = 9
_BOX_WEIGHT = 2.0


class BoxHead(nn.Module):
    """Turns a backbone's levels into a box and a logit for each class, at each point of a fine grid."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, _WIDTH) for width in widths)
        self.mix = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(8, _WIDTH), nn.GELU(), nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1)) for _ in range(2)
        )
        self.finer = nn.Sequential(
            nn.GroupNorm(8, _WIDTH),
            nn.GELU(),
            nn.Conv2d(_WIDTH, _FINE_WIDTH * _FINER**2, 1),
            nn.PixelShuffle(_FINER),
            nn.GELU(),
            nn.Conv2d(_FINE_WIDTH, _FINE_WIDTH, 3, padding=1),
            nn.GELU(),
        )
        self.out = nn.Conv2d(_FINE_WIDTH, 4 + classes, 1)
        nn.init.normal_(self.out.weight, std=0.01)
        assert self.out.bias is not None
        nn.init.constant_(self.out.bias, math.log(_PRIOR / (1 - _PRIOR)))
        nn.init.zeros_(self.out.bias[:4])

    def forward(self, *levels: Tensor) -> Tensor:
        """Turn (rows, h, w, width) levels into (rows, H, W, 4 + classes).

        The first four values are a box's left, top, right and bottom, as shares of the input's sides.
        """
        maps = [project(level).permute(0, 3, 1, 2) for project, level in zip(self.projections, levels, strict=True)]
        x = sum((bilinear(coarser, maps[0].shape[2:]) for coarser in maps[1:]), maps[0])
        for block in self.mix:
            x = x + block(x)
        values = self.out(self.finer(x)).permute(0, 2, 3, 1)
        values = values.to(torch.promote_types(values.dtype, torch.float32))

        height, width = values.shape[1:3]
        reach = _USUAL_REACH * values[..., :4].clamp(max=6).exp()
        across = reach[..., 0::2] / width
        down = reach[..., 1::2] / height
        x, y = _points(height, width, values).unbind(-1)
        corners = torch.stack([x - across[..., 0], y - down[..., 0], x + across[..., 1], y + down[..., 1]], -1)
        return torch.cat([corners, values[..., 4:]], -1)


def _points(height: int, width: int, like: Tensor) -> Tensor:
    """Return the (height, width, 2) places of a grid's points, across and then down, as shares of the sides."""
    down, across = ((torch.arange(side, device=like.device).to(like.dtype) + 0.5) / side for side in (height, width))
    return torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)


def _area(corners: Tensor) -> Tensor:
    sides = (corners[..., 2:] - corners[..., :2]).clamp_min(0)
    return sides[..., 0] * sides[..., 1]


def _overlaps(boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalised IoU (Rezatofighi et al. 2019) of each box with its true one."""
    inner = torch.cat([boxes[..., :2].maximum(truth[..., :2]), boxes[..., 2:].minimum(truth[..., 2:])], -1)
    outer = torch.cat([boxes[..., :2].minimum(truth[..., :2]), boxes[..., 2:].maximum(truth[..., 2:])], -1)
    union = _area(boxes) + _area(truth) - _area(inner)
    iou = _area(inner) / union
    return iou, iou - 1 + union / _area(outer)


@torch.no_grad()
def _assign(points: Tensor, truth: Tensor, is_object: Tensor) -> tuple[Tensor, Tensor]:
    """Return each point's object, and its weight for that one. The weights of each object add up to 1.

    An object takes the few points within it that are nearest to its centre, and at least the very nearest.
    """
    centres = (truth[..., :2] + truth[..., 2:]) / 2
    halves = (truth[..., 2:] - truth[..., :2]).clamp_min(1e-6) / 2
    offsets = (points - centres[:, :, None]).abs() / halves[:, :, None]
    distances = offsets.square().sum(-1)
    nearest, places = distances.topk(min(_CANDIDATES, len(points)), largest=False)
    usable = ((nearest < 1) | (nearest == nearest[..., :1])) & is_object[..., None]
    claims = torch.full_like(distances, torch.inf).scatter(2, places, nearest.where(usable, torch.inf))

    distance, owner = claims.min(1)
    is_taken = distance.isfinite().to(truth.dtype)
    is_owner = owner[:, None] == torch.arange(truth.shape[1], device=owner.device)[:, None]
    taken_by_each = (is_owner * is_taken[:, None]).sum(2)
    return owner, is_taken / taken_by_each.gather(1, owner).clamp_min(1)


def box_losses(output: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return the losses, summed over the objects.

    `targets` is (rows, boxes, 5): the corners as shares, and the class. The class -1 marks a region in which answers
    are not judged, and a box without area is padding. A point's class target is the overlap that its own box achieves
    (the quality focal loss of Li et al. 2020).
    """
    points = _points(output.shape[1], output.shape[2], output).flatten(0, 1)
    boxes = output[..., :4].flatten(1, 2)
    logits = output[..., 4:].flatten(1, 2)
    corners = targets[..., :4].to(boxes.dtype)
    classes = targets[..., 4].long()
    has_area = _area(corners) > 0
    owner, weights = _assign(points, corners, has_area & (classes >= 0))
    is_positive = weights > 0

    iou, generalised = _overlaps(boxes, corners.gather(1, owner[..., None].expand(-1, -1, 4)))
    is_its_class = classes.gather(1, owner)[..., None] == torch.arange(logits.shape[2], device=logits.device)
    quality = is_its_class * (iou.detach() * is_positive)[..., None]
    focal = (
        F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (logits.sigmoid() - quality).square()
    )

    within = ((points > corners[:, :, None, :2]) & (points < corners[:, :, None, 2:])).all(-1)
    is_judged = is_positive | ~(within & (classes < 0)[..., None]).any(1)
    return {
        "class_loss": (focal.sum(2) * is_judged).sum() / _CANDIDATES,
        "box_loss": _BOX_WEIGHT * ((1 - generalised) * weights).sum(),
    }
