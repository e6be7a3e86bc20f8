"""A new method: ReSSL (Zheng et al. 2021), with the batch in place of its queue.

The student learns how similar each image is to the others, from a teacher that judges another view more sharply.
Nothing here knows of devices, so it runs under every plan:

    python examples/own_method.py photos/ runs/ressl [PLAN]
"""

import sys

import torch
from torch import nn
from torch.nn import functional as F

import tutee
from tutee.methods import Panel


class Ressl(tutee.Method):
    name = "ressl"
    batch_wide = ("first", "second")  # The loss gets the teacher's rows for the whole batch, from every rank.

    class Options(tutee.Method.Options):
        """These become settings, such as method.teacher_temperature."""

        width: int = 128
        student_temperature: float = 0.1
        teacher_temperature: float = 0.04

    @classmethod
    def defaults(cls, scale):
        """Sized to the run, and overridden by whatever the user gives."""
        return {"method": {"width": 512 if scale.imagenet else 128}}

    @classmethod
    def panels(cls, settings, findings):
        return [Panel("Relations", "Cross-entropy with the teacher's similarities.", {"relation_loss": "student"})]

    def build(self, backbone):
        hidden = 4 * self.options.width
        projector = nn.Sequential(
            nn.Linear(backbone.width, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, self.options.width)
        )
        self.student = backbone.network(projector=projector)
        self.teacher = self.student.moving_average()

    def loss(self, output, target, context):
        """output[view] is (images, width), for this micro-batch; target[view] is (batch, width)."""
        own = context.tensor(context.positions)
        losses = []
        for view, other in (("first", "second"), ("second", "first")):
            keys = F.normalize(target[other], dim=1)
            itself = own[:, None] == torch.arange(len(keys), device=keys.device)
            wanted = (keys[own] @ keys.T / self.options.teacher_temperature).masked_fill(itself, -1e4)
            guessed = F.normalize(output[view], dim=1) @ keys.T / self.options.student_temperature
            losses.append(F.cross_entropy(guessed.masked_fill(itself, -1e4), wanted.softmax(1), reduction="none"))
        # One value for each image. The plan takes the mean, however the batch is split.
        return self.means(relation_loss=(losses[0] + losses[1]) / 2)


def main(data, out, plan=None, **options):
    options |= {"devices": 2, "plan": plan} if plan else {}
    if not tutee.align(data, method=Ressl, **options)["aligned"]:
        sys.exit("This set-up does not compute the same training as one plain process.")
    return tutee.pretrain(data, out, method=Ressl, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
