"""Small models that return their loss."""

import torch
import torch.nn.functional as F
from torch import nn


class Classifier(nn.Sequential):
    def forward(self, x, target):
        return F.cross_entropy(super().forward(x), target)


def linear():
    return Classifier(nn.Linear(10, 10))


def batch_norm_net():
    return Classifier(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, activation="gelu", batch_first=True)
    return Classifier(nn.Embedding(20, 8), layer, nn.Flatten(), nn.Linear(40, 3))


def data(make, size):
    inputs = {
        linear: lambda: torch.randn(size, 10),
        batch_norm_net: lambda: torch.randn(size, 1, 5, 5),
        transformer: lambda: torch.randint(20, (size, 5)),
    }
    return inputs[make](), torch.randint(3, (size,))
