"""A toy task in one file: it predicts a number for each image, by least squares on the pooled feature."""

import numpy as np
import torch

from tutee.evaluation.scores import UNBOUNDED, Metric, of_mean
from tutee.tasks.base import Claim, Fitted, Task
from tutee.tasks.tally import Tally

MEAN_ERROR = Metric("The mean error", of_mean(lambda errors: float(errors[0])), False, UNBOUNDED, ".3f")


def numbers_of(images):
    column = images.index.column("number")
    return np.array([float(column[number] or "nan") for number in range(len(images))])


class ErrorTally(Tally):
    def __init__(self, images, held_out, mean):
        super().__init__(MEAN_ERROR, images, held_out)
        self.truth = numbers_of(images)
        self.mean = mean

    def statistics(self, answer):
        return np.abs(answer.output.numpy() - self.truth[answer.number])

    def constant_score(self, numbers):
        return float(np.abs(self.truth[numbers] - self.mean).mean())


class Brightness(Task):
    name = "brightness"
    target = "number"
    metric = MEAN_ERROR
    output_names = ("value",)

    mean: float

    @classmethod
    def claim(cls, split, data):
        return Claim.ASKED  # The built-in regression would otherwise come first.

    @classmethod
    def has_targets(cls, images):
        return images.index.column("number").codes >= 0

    @classmethod
    def fit(cls, job):
        numbers, features = job.pooled_features(np.flatnonzero(cls.has_targets(job.split.train)), job.backbone)
        targets = torch.from_numpy(numbers_of(job.split.train)[numbers]).float()
        centred = features - features.mean(0)
        ridge = centred.T @ centred + 0.01 * torch.eye(features.shape[1])
        weight = torch.linalg.solve(ridge, centred.T @ targets)[None]
        state = {"weight": weight, "bias": targets.mean() - weight @ features.mean(0)}
        return Fitted(cls(state=state, mean=float(targets.mean())), job.backbone, len(numbers))

    def describe(self, output):
        return {"prediction": float(output[0])}

    def tally(self, images, held_out, data, preprocessing):
        return ErrorTally(images, held_out, self.mean)
