"""Networks as a user writes them. This file imports nothing of tutee."""

import torch
from torch import nn


class Small(nn.Module):
    """It gives a vector. Its `view` fails on channels-last tensors, and its forward pass leaves `spare` out."""

    def __init__(self, activation=torch.relu):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.Dropout(0.1), nn.Conv2d(8, 4, 3))
        self.pool = nn.AdaptiveAvgPool2d(2)
        self.fc = nn.Linear(16, 12)
        self.spare = nn.Linear(12, 2)
        self.activation = activation

    def forward(self, images):
        return self.fc(self.pool(self.activation(self.body(images))).view(len(images), -1))


def small():
    return Small()


def with_map():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.GELU(), nn.Conv2d(8, 12, 3, 2, 1))


def grey_28():
    return nn.Sequential(nn.Conv2d(1, 4, 5, 4), nn.Flatten(), nn.Linear(144, 10))
