"""Models whose own forward may have to run plainly, around a child that is worth compiling."""

import pytest
import torch
from torch import nn

import orchestrator

from .models import Lambda, assert_same


@pytest.fixture(scope="session")
def one_cache_folder(orchestrate_cache):
    return orchestrate_cache().root


@pytest.fixture
def one_cache(inference, one_cache_folder, monkeypatch):
    """A cache for all the tests that ask for it, so that `body` is compiled once."""
    monkeypatch.setenv("ORCHESTRATE_CACHE_DIR", str(one_cache_folder))


def around(function, **attributes):
    """The same weights each time."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Lambda(function, body=nn.Sequential(nn.Linear(4, 4), nn.Tanh()), **attributes)


def rows(count=3, seed=0):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))


def parts(fast):
    return {part.name: part.status for part in orchestrator.explain(fast).parts}


def assert_acts_alike(make, story):
    """`make()` gives a model and anything else. `story(module, model, other)` yields what must not differ."""
    told = []
    for is_compiled in (True, False):
        model, other = make()
        module = orchestrator.compile(model) if is_compiled else model
        torch.manual_seed(1)
        told.append([*story(module, model, other)])
        if is_compiled:
            fast = module
    assert_same(*told)
    assert "compiled" in parts(fast).values()
    return fast
