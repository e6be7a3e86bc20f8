"""Hard Patches Mining (Wang et al. 2023): MAE that learns which patches are hard, and hides more and more of them."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.config.settings import Settings, Share
from tutee.methods import masks
from tutee.methods.assessment import Findings, Panel
from tutee.methods.base import Loss, Sum, Validation
from tutee.methods.masked import Masked, MaskedOptions, standardise
from tutee.nets.decoders import WANTED
from tutee.nets.stage import Context, Flow, Stage


class HpmOptions(MaskedOptions):
    """How difficulty is learnt, and how far it steers the mask."""

    difficulty_loss: Literal["relative", "absolute"] = "relative"
    """Learn the order of the patch losses, or their standardised values."""
    hard_share: Share = 0.5
    """Share of the hidden patches that is chosen by difficulty in the last epoch."""


def _centred_ranks(values: Tensor) -> Tensor:
    return values.detach().argsort(1).argsort(1).to(values.dtype) - (values.shape[1] - 1) / 2


def rank_correlation(a: Tensor, b: Tensor) -> Sum:
    """Spearman's correlation of two (images, patches) tensors, within each image."""
    return Sum(F.cosine_similarity(_centred_ranks(a), _centred_ranks(b)).sum(), len(a))


def relative_loss(predicted: Tensor, true: Tensor) -> Sum:
    """Over ordered pairs of an image's hidden patches whose true losses differ."""
    order = (true[:, :, None] - true[:, None, :]).sign()
    probability = torch.sigmoid(order * (predicted[:, :, None] - predicted[:, None, :]))
    images, hidden = true.shape
    total = -((probability + 1e-6).log() * order.abs()).sum()
    # Two losses tie only by rounding, which is not worth running a step again.
    return Sum(total, (order != 0).sum(), images * hidden * (hidden - 1), approximate=True)


def absolute_loss(predicted: Tensor, true: Tensor) -> Sum:
    return Sum((predicted - standardise(true)).square().sum(), true.numel())


class Hpm(Masked[HpmOptions]):
    """A second decoder predicts each patch's loss, and the EMA teacher's prediction chooses the mask."""

    name = "hpm"
    Options = HpmOptions
    decoders = ("decoder", "difficulty")
    has_kinks = True
    guides = ("difficulty",)
    caption = "White patches are predicted to be hard, and the training mask hides more of them."

    @classmethod
    def panels(cls, settings: Settings, findings: Findings) -> Sequence[Panel]:
        meaning = "Rank correlation of predicted and true patch losses."
        difficulty = Panel("Difficulty", meaning, {"rank_correlation": "predicted"}, {"chance": 0.0})
        return [*super().panels(settings, findings), difficulty]

    def averaged(self, stages: list[Stage], encoder: int) -> list[Stage]:
        teacher = [stage.as_teacher() for stage in stages]
        for stage in teacher:
            stage.unused = stage.only == "decoder"  # Nothing reads the teacher's reconstruction.
        return teacher

    def hard_count(self, step: int) -> int:
        epoch = step // self.timeline.steps_per_epoch
        return int(self.hidden * self.options.hard_share * min(1.0, (epoch + 1) / self.timeline.epochs))

    def needs_teacher(self, step: int) -> bool:
        return self.hard_count(step) > 0 or self.options.target != "pixels"

    def mask(self, guide: Flow, context: Context) -> Tensor:
        if not guide:
            return super().mask(guide, context)
        rank = context.tensor(context.uniform("mask", self.patches).argsort(1).argsort(1))
        hard = self.hard_count(context.step)
        return masks.hard_mask(rank, guide["difficulty"], self.hidden, hard, self.settings.runtime.fast)

    def score(self, losses: Tensor, of_mean: Tensor, output: Flow) -> Loss:
        loss = super().score(losses, of_mean, output)
        predicted = output["difficulty"]
        learn = relative_loss if self.options.difficulty_loss == "relative" else absolute_loss
        loss.terms["difficulty_loss"] = learn(predicted, losses.detach())
        loss.statistics["rank_correlation"] = rank_correlation(predicted, losses)
        return loss

    def review(self, images: Tensor, output: Flow, target: Flow, context: Context) -> Validation:
        review = super().review(images, output, target, context)
        difficulty = target["difficulty"]
        foreseen = difficulty.gather(1, output[WANTED] - self.extra)
        review.sums["teacher_rank_correlation"] = rank_correlation(foreseen, self.patch_losses(output, target)[0])
        ranks = difficulty.argsort(1).argsort(1) / (self.patches - 1)
        review.pictures["difficulty"] = F.interpolate(ranks.view(-1, 1, *self.grid), images.shape[2:])
        hidden = self.student_input({"image": images}, {"difficulty": difficulty}, context)[WANTED] - self.extra
        review.pictures["training mask"] = self.with_patches(images, hidden, 0.5)
        return review
