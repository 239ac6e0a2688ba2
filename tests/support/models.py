"""Small models, and comparing a compiled one with the plain one."""

import torch
from torch import nn

import orchestrator


class Lambda(nn.Module):
    """A model from a function of itself and its arguments, with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 3)).eval()


def assert_same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def check(fast, model, *args, **kwargs):
    """Call both, and return the compiled result if it is the plain one."""
    found = fast(*args, **kwargs)
    assert_same(found, model(*args, **kwargs))
    return found


def checked(model, *args, **kwargs):
    fast = orchestrator.compile(model)
    check(fast, model, *args, **kwargs)
    return fast


def statuses(fast):
    return [outcome.status for outcome in fast.outcomes]
