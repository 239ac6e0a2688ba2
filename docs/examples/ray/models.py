"""The factory for the jobs in orchestrate.toml."""

import torch
from torch import nn


def scorer(batch=1):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1)).eval()
    return model, (torch.zeros(batch, 16),)
