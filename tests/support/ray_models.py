"""Factories for the Ray tests. They run from a copy in each test's own folder."""

import contextlib
import logging
import os
import time
from pathlib import Path

import torch
from torch import nn


class Net(nn.Module):
    """The first worker to trace one outside the cache `spare` says where it is in the file `trap`, and hangs."""

    def __init__(self, width, trap, spare):
        super().__init__()
        self.linear = nn.Linear(4, width)
        self.trap, self.spare = trap, spare

    def forward(self, x):
        if self.trap and not (cache := os.environ["ORCHESTRATE_CACHE_DIR"]).startswith(self.spare):
            with contextlib.suppress(FileExistsError):
                Path(self.trap).symlink_to(f"{cache}/{os.getpid()}")
                time.sleep(600)
        return self.linear(x).relu()


def net(width=1, unused=None, trap=None, spare="nothing"):
    print(f"built in {Path(os.environ['ORCHESTRATE_CACHE_DIR']).parents[3].name}")
    return Net(width, trap, spare).eval(), (torch.randn(2, 4),)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Net(2, None, "nothing")

    def forward(self, x):
        return self.inner(x if x.sum() > 0 else -x)


def split():
    return Branching().eval(), (torch.randn(2, 4),)


def meeting(place, width, unused=None):
    """Its compile, which holds the lock, does not end until one of another width has begun."""

    def meet(record):
        event = getattr(record, "event", None)
        if event and event.phase == "trace":
            Path(place, f"tracing-{width}").touch()
            while len([*Path(place).glob("tracing-*")]) < 2:
                time.sleep(0.05)
        return True

    logging.getLogger("orchestrator").addFilter(meet)
    return net(width)


def with_neighbours():
    from generated.sizes import WIDTH

    assert Path(__file__).is_relative_to(Path(os.environ["ORCHESTRATE_CACHE_DIR"]).parent), "not the shipped copy"
    assert not Path(".env").exists()
    return net(WIDTH + int(Path("extra.txt").read_text()))


def raises():
    raise ValueError("no such model")
