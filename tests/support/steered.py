"""A model with a factor in every kind of place, and the changes that a user could make to it."""

import dataclasses
import os
import types

import numpy as np
import torch
from torch import nn

from support import steered_helper

FACTOR = 2.0
TENSOR = torch.linspace(0, 1, 5000)
ARRAY = np.linspace(0, 1, 5000, dtype=np.float32)
SHARED_ARRAY = ARRAY.copy()


@dataclasses.dataclass
class Config:
    inner: types.SimpleNamespace
    table: dict


def make_closure(factor):
    def scale(x):
        return x * factor

    def set_factor(value):
        nonlocal factor
        factor = value

    return scale, set_factor


class Adapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) + 1


class Steered(nn.Module):
    class_factor = 2.0

    def __init__(self):
        super().__init__()
        self.first, self.second, self.act = nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU()
        self.norm = nn.BatchNorm1d(4, track_running_stats=True)
        self.listed = [nn.Parameter(torch.randn(4))]
        self.factor, self.pick = 2.0, 0
        self.config = Config(types.SimpleNamespace(factor=2.0), {"factors": [2.0]})
        self.tensor = TENSOR.clone()
        self.scale, self.set_factor = make_closure(2.0)
        self.unused = os.urandom(8)

    def finish(self, x, shift=0.5):
        return x + shift

    def forward(self, x, mask=None, gain=1.0):
        h = self.norm(self.second(self.act(self.first(x.to(self.first.weight.dtype)))))
        h = h * self.factor * self.class_factor * FACTOR * self.config.inner.factor * self.config.table["factors"][0]
        h = steered_helper.scale(self.scale(h)) * gain + self.listed[0]
        h = h + self.tensor.max() + TENSOR.max() + torch.tensor(ARRAY).max() + torch.from_numpy(SHARED_ARRAY).max()
        h = h * float(os.environ.get("STEERED", 1)) * (int(os.environ.get("RANK", 0)) + 1)
        h = h + torch.ones(4) / 3
        if mask is not None:
            h = h * mask
        return (self.finish(h), h)[self.pick]


def build():
    torch.manual_seed(0)
    return Steered().eval(), torch.randn(3, 4)


def _other_weights(model):
    return {name: value + 1 for name, value in model.state_dict().items()}


# Each takes the model and pytest's monkeypatch.
NEW_VALUES = {
    "weights copied in": lambda m, p: m.load_state_dict(_other_weights(m)),
    "weights assigned": lambda m, p: m.load_state_dict(_other_weights(m), assign=True),
    "weight's data": lambda m, p: setattr(m.first.weight, "data", torch.ones(4, 4)),
    "parameter in a list": lambda m, p: m.listed.__setitem__(0, nn.Parameter(torch.ones(4))),
    "element of an attribute": lambda m, p: m.tensor.__setitem__(2500, 9),
    "element of a global": lambda m, p: TENSOR.__setitem__(2500, 9),
    "element of a shared array": lambda m, p: SHARED_ARRAY.__setitem__(2500, 9),
}
NEW_CODE = {
    "dtype": lambda m, p: m.to(torch.float64),
    "attribute": lambda m, p: setattr(m, "factor", 3.0),
    "class attribute": lambda m, p: p.setattr(Steered, "class_factor", 3.0),
    "nested config": lambda m, p: setattr(m.config.inner, "factor", 3.0),
    "list in a dict": lambda m, p: m.config.table["factors"].__setitem__(0, 3.0),
    "global": lambda m, p: p.setitem(globals(), "FACTOR", 3.0),
    "closure": lambda m, p: m.set_factor(3.0),
    "helper's global": lambda m, p: p.setattr(steered_helper, "FACTOR", 3.0),
    "helper": lambda m, p: p.setattr(steered_helper, "scale", lambda x: x - 1),
    "default argument": lambda m, p: p.setattr(Steered.finish, "__defaults__", (7.0,)),
    "element of an array": lambda m, p: ARRAY.__setitem__(2500, 9),
    "layer swapped": lambda m, p: setattr(m, "act", nn.Tanh()),
    "adapter": lambda m, p: setattr(m, "second", Adapter(m.second)),
    "hook": lambda m, p: m.act.register_forward_hook(lambda module, args, output: output + 1),
    "method of the class": lambda m, p: p.setattr(Steered, "finish", lambda self, x: -x),
    "method of the instance": lambda m, p: setattr(m, "finish", torch.neg),
    "function of torch": lambda m, p: p.setattr(nn.functional, "relu", lambda x, inplace: x.sin()),
    "another tensor returned": lambda m, p: setattr(m, "pick", 1),
    "one submodule in train()": lambda m, p: m.norm.train(),
    "weights tied": lambda m, p: setattr(m.second, "weight", m.first.weight),
}
NEW_SURROUNDINGS = {
    "environment variable": lambda m, p: p.setenv("STEERED", "3"),
    "rank": lambda m, p: p.setenv("RANK", "1"),
}


def restore():
    TENSOR.copy_(torch.linspace(0, 1, 5000))
    ARRAY[:] = SHARED_ARRAY[:] = np.linspace(0, 1, 5000, dtype=np.float32)
