"""Factories for the Ray tests. They run from a copy in each test's own folder."""

import contextlib
import logging
import os
import time
from pathlib import Path

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(4, width)

    def forward(self, x):
        return self.linear(x).relu()


def after_each_trace(action):
    """The action runs while the compile holds its lock. In the forward, it would make the model run plainly."""

    def notice(record):
        event = getattr(record, "event", None)
        if event and event.phase == "trace":
            action()
        return True

    logging.getLogger("orchestrator").addFilter(notice)


def waits(trap):
    with contextlib.suppress(FileExistsError):
        Path(trap).symlink_to(f"{os.environ['ORCHESTRATE_CACHE_DIR']}/{os.getpid()}")
        time.sleep(600)


def net(width=1, unused=None, trap=None, spare="nothing"):
    """The first worker to trace one outside the cache `spare` says where it is in the file `trap`, and hangs."""
    cache = os.environ["ORCHESTRATE_CACHE_DIR"]
    print(f"built in {Path(cache).parents[3].name}")
    if trap and not cache.startswith(spare):
        after_each_trace(lambda: waits(trap))
    return Net(width).eval(), (torch.randn(2, 4),)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Net(2)

    def forward(self, x):
        return self.inner(x if x.sum() > 0 else -x)


def split():
    return Branching().eval(), (torch.randn(2, 4),)


def meeting(place, width, unused=None):
    """Its compile, which holds the lock, does not end until one of another width has begun."""

    def meet():
        Path(place, f"tracing-{width}").touch()
        while len([*Path(place).glob("tracing-*")]) < 2:
            time.sleep(0.05)

    after_each_trace(meet)
    return net(width)


def with_neighbours():
    from generated.sizes import WIDTH

    assert Path(__file__).is_relative_to(Path(os.environ["ORCHESTRATE_CACHE_DIR"]).parent), "not the shipped copy"
    assert not Path(".env").exists()
    return net(WIDTH + int(Path("extra.txt").read_text()))


def raises():
    raise ValueError("no such model")
