"""Whatever a forward changes, it changes exactly once for each call, and `prepare` changes nothing."""

import collections
import contextlib
import contextvars
import functools
import heapq
import io
import operator
import os
import queue
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from support.models import assert_same, check
from support.splitting import around, assert_acts_alike, one_cache, one_cache_folder, parts, rows  # noqa: F401
from torch import nn

import orchestrator
from orchestrator.compat import private

pytestmark = pytest.mark.usefixtures("one_cache")

# Each is the body of a forward, with `y` computed and `s` some state. Those in UNDOABLE touch only Python's objects.
UNDOABLE = [
    "s.count += 1",
    "self.body[0].bias.data.sub_(float(y.mean()))",
    "s.groups['all'].append(y)",
    "same(s).items.append(1)",
    "self.body[0].bias.data = self.body[0].bias + 1",
    "s.count = s.count + 1",
    "self.count += 1",
    "setattr(s, 'count', s.count + 1)",
    "object.__setattr__(self, 'count', self.count + 1)",
    "self.__dict__['count'] += 1",
    "type(s).total += 1",
    "global COUNT; COUNT += 1",
    "bump()",
    "s.table[len(s.table)] = 1",
    "s.table['last'] = y",
    "s.table.setdefault('all', []).append(1)",
    "s.tally['calls' if y is not None else 'none'] += 1",
    "s.tally.update(['calls'])",
    "s.items.append(y)",
    "s.items += [1]",
    "alias = s.items\nalias += [1]",
    "add = s.items.append\nadd(1)",
    "list.append(s.items, 1)",
    "s.items[:0] = [1]",
    "s.recent.appendleft(1)",
    "s.seen.add(len(s.seen))",
    "s.array[0] += 1",
    "view = s.array[:1]\nview += 1",
    "self.last = y.detach()",
    "self.last = y\nself.last = None\ns.count += 1",
    "try:\n    int(y.sum())\nfinally:\n    s.count += 1",
    "try:\n    s.items.append(1)\nfinally:\n    s.recent.append(1)",
    "try:\n    s.items.append(1)\nexcept:\n    s.recent.append(1)",
    "with counting():\n    pass",
]
OTHERS = [
    "s.evicting(1); s.evicting(2)",
    "s.push(1)",
    "s.table.get('none', s.items).append(1)",
    "s.dotted.count = s.dotted.count + 1",
    "same(s.seen).add(len(s.seen))",
    "list.append(*(s.items, 1))",
    "setattr(*(s, 'count', s.count + 1))",
    "np.add(s.array, 1, out=s.array)",
    "np.add(s.array, 1, s.array)",
    "np.clip(s.array + 1, 0, 9, s.array)",
    "np.dot(np.eye(2), s.array + 1, s.array)",
    "np.add.at(s.array, 0, 1)",
    "flat = s.array.flat\nflat[0] += 1",
    "view = s.tail[:1]\nview += 1",
    "torch.as_tensor(s.array).add_(1)",
    "getattr(s.items, 'append')(1)",
    "s.add_to(s.items, 1)",
    "s.set_count(s.count + 1)",
    "same.items.append(1)",
    "kept = s.made_once()\nkept.append(1)",
    "[each.append(1) for each in (s.items,)]",
    "for each in [s.items]: each.append(1)",
    "operator.setitem(s.table, len(s.table), 1)",
    "heapq.heappush(s.items, 1)",
    "s.jobs.put(1)",
    "print('hello', file=s.file)",
    "s.variable.set(s.variable.get() + 1)",
    "same(s).count += 1",
    "s.items.append(next(s.numbers))",
    "os.environ['WRITTEN'] = os.environ['WRITTEN'] + '1'",
    "self.body[0].bias.requires_grad_(not self.body[0].bias.requires_grad)",
    "torch.manual_seed(5)",
]
PROGRAM = """
import numpy as np

COUNT = 0

def make_bump():
    count = 0
    def bump(by=1):
        nonlocal count
        count += by
        return count
    return bump

bump, same = make_bump(), lambda value: value
same.items = s.items

@contextlib.contextmanager
def counting():
    yield
    s.count += 1

def forward(self, x):
    y = self.body(x)
{body}
    return y
"""


def make(body):
    state = type("State", (), {"total": 0})()
    vars(state).update(count=0, table={}, tally=collections.Counter(), items=[], recent=collections.deque())
    vars(state).update(seen=set(), array=np.zeros(2), jobs=queue.Queue(), file=io.StringIO(), push=state.items.append)
    vars(state).update(variable=contextvars.ContextVar("count", default=0), numbers=iter(range(9)))
    dotted = type("Dotted", (dict,), {"__getattr__": dict.get, "__setattr__": dict.__setitem__})(count=0)
    vars(state).update(groups=collections.defaultdict(list), dotted=dotted, made_once=functools.cache(lambda: []))
    vars(state).update(tail=state.array[1:], add_to=list.append, set_count=functools.partial(setattr, state, "count"))
    state.evicting = functools.lru_cache(1)(lambda key: state.items.append(key))
    names = {
        "s": state,
        "contextlib": contextlib,
        "heapq": heapq,
        "operator": operator,
        "os": os,
        "torch": torch,
    }
    exec(PROGRAM.format(body="\n".join(f"    {line}" for line in body.splitlines())), names)
    os.environ["WRITTEN"] = "1"
    return around(names["forward"], count=0, last=None), names


def state_of(model, names):
    s, bias = names["s"], model.body[0].bias
    counts = [s.count, s.total, model.count, names["COUNT"], names["bump"](0), s.variable.get(), s.jobs.qsize()]
    counts += [len(s.file.getvalue()), len(os.environ["WRITTEN"]), bias.requires_grad, torch.initial_seed()]
    counts += [dict(s.groups), s.dotted.count, [*s.made_once()]]
    return [*counts, dict(s.table), dict(s.tally), [*s.items], [*s.recent], len(s.seen), s.array.copy(), bias.clone()]


@pytest.mark.parametrize("body", UNDOABLE + OTHERS)
def test_each_call_has_its_effect_once(body, monkeypatch):
    def story(module, model, names):
        for seed in range(3):
            yield module(rows(seed=seed)), state_of(model, names), model.last

    monkeypatch.setenv("WRITTEN", "")
    fast = assert_acts_alike(lambda: make(body), story)
    assert parts(fast) == {"": "plain", "body": "compiled"}


@pytest.mark.parametrize("body", UNDOABLE)
def test_prepare_has_none(body, monkeypatch):
    monkeypatch.setenv("WRITTEN", "")
    model, names = make(body)
    before, fast = state_of(model, names), orchestrator.compile(model)
    fast.prepare(rows())
    assert_same((state_of(model, names), model.last), (before, None))
    assert parts(fast) == {"": "plain", "body": "compiled"}


@pytest.mark.parametrize(
    "body",
    [
        "own = {}\nown['y'] = y\nown.update(z=1)\ny = own['y']",
        "own = [s.count]\nown += [y]\nown.append(1)\ny = own[1]",
        "own = type(s)()\nown.y = y\nsetattr(own, 'z', 1)",
        "own = dict(s.table)\nown['y'] = y",
        "token = s.variable.set(5)\ns.variable.reset(token)",
        "before, s.count = s.count, 7\ns.count = before",
    ],
)
def test_writes_to_what_the_forward_made_or_puts_back_keep_it_whole(body, monkeypatch):
    monkeypatch.setenv("WRITTEN", "")
    model, _ = make(body)
    fast = orchestrator.compile(model)
    check(fast, model, rows())
    assert parts(fast) == {"": "compiled"}


def test_a_hook_that_removes_itself_runs_once():
    def make():
        def once(module, args, output):
            handle.remove()
            return output * 2

        model = around(lambda self, x: self.body(x))
        handle = model.register_forward_hook(once)
        return model, None

    assert_acts_alike(make, lambda module, model, _: [module(rows()) for _ in range(3)])


def test_a_constant_that_the_forward_assigns_is_assigned_by_each_call():
    def function(self, x):
        self.width = x.shape[0]
        return self.body(x)

    model = around(function, width=0)
    fast = orchestrator.compile(model, dynamic=False)
    fast.prepare(rows())
    assert model.width == 0
    for count in (3, 3, 2, 3, 2):
        fast(rows(count))
        assert model.width == count
    model.width = 0
    fast(rows(2))
    assert (model.width, parts(fast)) == (2, {"": "compiled"})


def test_a_table_that_the_forward_built_may_be_changed_later():
    def function(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        return x + self.table

    model = around(function, table=None)
    fast = orchestrator.compile(model)
    fast(rows())
    model.table.mul_(2)
    check(fast, model, rows())


def test_a_cache_of_the_models_takes_no_stand_in():
    doubled = functools.cache(lambda tensor: tensor * 2)
    model = around(lambda self, x: self.body(x) + doubled(self.body[0].bias))
    check(orchestrator.compile(model), model, rows())
    assert type(doubled(model.body[0].bias)) is torch.Tensor


def test_other_threads_keep_their_writes_and_never_see_a_stand_in():
    def function(self, x):
        self.state = self.state + x.sum() * shared["factor"]
        shared["width"] = x.shape[1]
        for _ in range(30):
            x = x + 1
        return x

    def meddle():
        while not done.wait(0.0005):
            shared[len(kinds)] = None
            kinds.append((type(model.state), model.state.is_meta))

    shared, kinds, done = {"factor": 2}, [], threading.Event()
    model, thread = around(function, state=nn.Buffer(torch.zeros(()))), threading.Thread(target=meddle)
    thread.start()
    try:
        orchestrator.compile(model)(rows())
    finally:
        done.set()
        thread.join()
    assert ({*kinds}, len(shared)) == ({(torch.Tensor, False)}, len(kinds) + 2)
    assert_same(model.state, rows().sum() * 2)


@pytest.mark.parametrize("moment", [1, 7, 40, 150, 900, 4000])
def test_ctrl_c_during_a_trace_leaves_no_mode_on(moment):
    def interrupt(frame, event, arg):
        if private.function_mode_count() and next(events) == moment:
            signal.raise_signal(signal.SIGINT)

    model = around(lambda self, x: self.body(self.body(x) + moment).flip(0).cumsum(0))
    modes, events = private.modes(), iter(range(10**9))
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            orchestrator.compile(model)(rows())
    finally:
        sys.setprofile(None)
    assert (private.modes(), type(model(rows()))) == (modes, torch.Tensor)
