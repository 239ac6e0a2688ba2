"""State that a forward keeps, and what an executable cannot repeat."""

import copy
import functools
import logging
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support.models import Lambda, assert_same, check, checked, mlp, statuses
from torch import nn

import orchestrator

pytestmark = pytest.mark.usefixtures("inference")


def test_a_constant_that_is_filled_in_place_starts_afresh_on_each_call():
    def function(self, x):
        out = torch.zeros(3, 2)
        row = out[1]
        out[2].apply_(lambda value: value + 7)
        out[0] = x
        row += x * int(torch.arange(4).sum())
        return out, row.sum(), x[torch.tensor(1)]

    model = Lambda(function)
    fast = checked(model, torch.randn(2))
    check(fast, model, torch.randn(2))


def test_buffers_and_inputs_are_updated_in_place_and_prepare_advances_nothing():
    def function(self, x):
        self.calls += 1
        old, self.state = self.state, self.state * 0.5 + x.sum()
        return self.norm(x.mul_(2)) + torch.rand(()) * 0, old

    model = Lambda(function, norm=nn.BatchNorm1d(4), calls=nn.Buffer(torch.zeros(())), state=nn.Buffer(torch.ones(())))
    twin, fast = copy.deepcopy(model), orchestrator.compile(model)
    x, state = torch.randn(4, 5).t(), torch.get_rng_state()
    before = x.clone()
    fast.prepare(x)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same((x, model.state_dict()), (before, twin.state_dict()))
    for _ in range(3):
        assert_same(fast(x), twin(before))
    assert_same((x, model.state_dict()), (before, twin.state_dict()))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.length = None, 0

    def forward(self, x):
        if len(x) > self.length:
            self.table, self.length = torch.arange(len(x)).sin(), len(x)
        return x + self.table[: len(x)] + cached_ones(len(x))


@functools.cache
def cached_ones(count):
    return torch.ones(count)


def test_a_lazily_built_table_holds_no_placeholder(inference):
    model, x = Table(), torch.randn(5)
    fast = orchestrator.compile(model, fullgraph=True)
    fast.prepare(x)
    assert (model.table, model.length) == (None, 0)
    found = fast(x)
    assert (type(model.table), type(cached_ones(5)), model.length) == (torch.Tensor, torch.Tensor, 5)
    assert_same(found, model(x))
    cached_ones.cache_clear()
    traces = len(inference.events("trace"))
    assert statuses(checked(Table(), x)) == ["loaded"]
    assert len(inference.events("trace")) == traces


CALLS = 0
COLLECTED = []


def count_globally(self, x):
    global CALLS
    CALLS += 1
    return x


def count_in_attribute(self, x):
    self.count += 1
    return x


def keep_in_attribute(self, x):
    self.last = x * 2
    return x


def behave_differently_at_first(self, x):
    first, self.count = self.count == 0, 1
    return x * 2 if first else x * 3


def swallow_the_error(self, x):
    try:
        return x * float(x.sum())
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "needs the values"),
        (lambda self, x: x[x > 0], "needs the values"),
        (lambda self, x: torch.tensor(x.tolist()), "needs the values"),
        (lambda self, x: x.clone().apply_(abs), "needs the values"),
        (swallow_the_error, "needs the values"),
        (lambda self, x: x if random.random() < 2 else -x, "uses `random`"),
        (lambda self, x: x * np.random.rand(), "uses `rand`"),
        (lambda self, x: x * time.time(), "uses `time`"),
        (lambda self, x: torch.manual_seed(0) and torch.rand(3), "cannot be traced"),
        (lambda self, x: torch.rand(3, generator=self.generator), "Generator"),
        (lambda self, x: x if x.grad is None else x + 1, "reads a gradient"),
        (lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cannot be traced"),
        (lambda self, x: x + ((zeros := torch.zeros(3)).numpy().fill(1) or zeros), "it changes|read-only"),
        (count_globally, "changes `CALLS`"),
        (count_in_attribute, "changes `count`"),
        (behave_differently_at_first, "changes `count`"),
        (keep_in_attribute, "keeps a computed tensor in `Lambda.last`"),
        (lambda self, x: COLLECTED.append(x * 2), "changes `COLLECTED`"),
        (lambda self, x: x @ torch.ones(7), "RuntimeError"),
    ],
)
def test_with_fullgraph_what_an_executable_cannot_repeat_is_an_error_at_the_users_code(function, message):
    model, state = Lambda(function, count=0, generator=torch.Generator()), random.getstate()
    with pytest.raises(orchestrator.CompileError, match=message) as raised:
        orchestrator.compile(model, fullgraph=True)(torch.ones(3))
    assert str(Path(__file__).parents[1]) in str(raised.value)
    assert (model.count, CALLS, COLLECTED, hasattr(model, "last"), random.getstate()) == (0, 0, [], False, state)


def test_with_fullgraph_a_hook_that_collects_outputs_is_an_error_on_a_hit_too():
    model, x, outputs = mlp(), torch.randn(2, 4), []
    check(fast := orchestrator.compile(model, fullgraph=True), model, x)
    hook = model[0].register_forward_hook(lambda module, args, output: outputs.append(output))
    with pytest.raises(orchestrator.CompileError, match="changes `outputs`"):
        fast(x)
    assert outputs == []
    hook.remove()
    check(fast, model, x)


def test_logs_and_signal_handlers_are_not_the_models_side_effects(caplog):
    def function(self, x):
        logging.getLogger("model").warning("hello")
        for _ in range(30):
            x = x + 1
        return x

    received, before = [], signal.signal(signal.SIGPROF, lambda *_: received.append(None))
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
    try:
        assert orchestrator.compile(Lambda(function), fullgraph=True)(torch.ones(1)) == 31
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert (bool(received), "hello" in caplog.text) == (True, True)


def test_two_buffers_that_start_as_one_tensor_part_ways():
    def function(self, x):
        self.a = self.a + x + self.b
        return self.a - self.b

    model = Lambda(function, a=nn.Buffer(torch.ones(2)))
    model.register_buffer("b", model.a)
    twin, fast = copy.deepcopy(model), orchestrator.compile(model)
    for _ in range(3):
        assert_same(fast(torch.ones(2)), twin(torch.ones(2)))
