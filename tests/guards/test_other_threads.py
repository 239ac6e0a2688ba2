"""What another thread does during a dry run, or between that and its binding, is never frozen."""

import contextvars
import functools
import logging
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.models import check
from support.splitting import around, one_cache, one_cache_folder, parts, rows  # noqa: F401
from torch import nn

import orchestrator
from orchestrator.arguments.call import Call
from orchestrator.capture.forward import Forward
from orchestrator.capture.record import Recorder, trace
from orchestrator.compat import gil
from orchestrator.dispatch import engine

pytestmark = pytest.mark.usefixtures("one_cache")
FACTOR = 2
PLACES = {}


def place(tell):
    """A place gives what reads its number, which is 2, and what puts another there."""
    return PLACES.setdefault(tell.__name__, tell)


@place
def an_attribute():
    holder = nn.Identity()
    holder.factor = 2
    return lambda: holder.factor, functools.partial(setattr, holder, "factor")


@place
def a_global():
    return lambda: FACTOR, functools.partial(globals().__setitem__, "FACTOR")


@place
def an_item_of_a_dict():
    table = {"factor": 2}
    return lambda: table["factor"], functools.partial(table.__setitem__, "factor")


@place
def an_item_of_a_list_that_c_reads():
    items = [2]
    return lambda: sum(items), functools.partial(items.__setitem__, 0)


@place
def a_cell():
    factor = 2
    read = lambda: factor  # noqa: E731
    return read, functools.partial(setattr, read.__closure__[0], "cell_contents")


@place
def a_slot():
    holder = type("Holder", (), {"__slots__": ("factor",)})()
    holder.factor = 2
    return lambda: holder.factor, functools.partial(setattr, holder, "factor")


@place
def an_override():
    kind = type("Child", (type("Base", (), {"factor": 2}),), {})
    return lambda: kind.factor, lambda number: delattr(kind, "factor") if number == 2 else setattr(kind, "factor", 3)


@place
def a_name_of_a_class():
    kind, names = type("22", (), {}), {2: "22", 3: "333"}
    return lambda: len(kind.__name__), lambda number: setattr(kind, "__name__", names[number])


@place
def an_array():
    array = np.full(4096, 2)
    return lambda: int(array[-1]), array.fill


@place
def a_weights_shape():
    weight = nn.Parameter(torch.ones(2))
    return lambda: len(weight), lambda number: setattr(weight, "data", torch.ones(number))


@place
def a_name_in_torch():
    functions = {2: F.selu, 3: F.celu}
    return lambda: 2 + (F.selu is F.celu), lambda number: setattr(F, "selu", functions[number])


def on_another_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    thread.join()


def logger_that_calls(function):
    """A forward that logs stays whole, and here waits for another thread at just that point."""
    logger, handler = logging.Logger("story"), logging.Handler()
    handler.emit = lambda record: on_another_thread(function, record.msg)
    logger.addHandler(handler)
    return logger


def test_the_count_of_switches_moves_only_if_another_thread_runs():
    switches, interval = gil.switches(), sys.getswitchinterval()
    sys.setswitchinterval(10)
    try:
        before = switches.value
        sum(range(1000))
        assert switches.value == before
    finally:
        sys.setswitchinterval(interval)
    on_another_thread(int)
    assert switches.value >= before + 2


@pytest.mark.parametrize("name", PLACES)
def test_a_change_that_is_undone_within_each_dry_run(name):
    (read, put), writer = PLACES[name](), types.SimpleNamespace(is_on=True)
    logger = logger_that_calls(lambda number: writer.is_on and put(number))
    fast = orchestrator.compile(
        around(lambda self, x: (self.body(x), read(), logger.warning(3), read(), logger.warning(2)))
    )
    assert [fast(rows())[3] for _ in range(2)] == [3, 3]  # As in eager.
    writer.is_on = False
    assert (fast(rows())[3], parts(fast)) == (2, {"": "compiled"})


@pytest.mark.parametrize("name", ["an_override", "a_weights_shape", "a_name_in_torch"])
def test_a_change_between_a_dry_run_and_its_binding(name, monkeypatch):
    (read, put), make = PLACES[name](), engine.make_binding
    fast = orchestrator.compile(around(lambda self, x: (self.body(x), read())))
    with monkeypatch.context() as patch:
        patch.setattr(engine, "make_binding", lambda *given: (on_another_thread(put, 3), make(*given))[1])
        fast.prepare(rows())
    try:
        assert (fast(rows())[1], parts(fast)) == (3, {"": "compiled"})
    finally:
        put(2)


def test_a_thread_that_changes_nothing_in_reach_costs_no_replay(monkeypatch):
    """Nor is what the forward changes itself taken for that thread's doing."""
    elsewhere, variable, array = [], contextvars.ContextVar("depth"), np.ones(4096)
    logger = logger_that_calls(elsewhere.append)

    def forward(self, x):
        token = variable.set(1)
        self.is_set_up = True
        self.total = self.total + 1
        with torch.autocast("cpu", torch.float16, enabled=False):
            logger.warning(torch.get_autocast_dtype("cpu"))
        variable.reset(token)
        logger.warning(len(array))
        return self.body(x)

    made, make = [], engine.make_binding
    monkeypatch.setattr(engine, "make_binding", lambda *given: (made.append(1), make(*given))[1])
    for _ in ("traced", "replayed"):
        model = around(forward)
        model.register_buffer("total", torch.zeros(()))
        fast = orchestrator.compile(model)
        for _ in range(3):
            torch.testing.assert_close(fast(rows()), model.body(rows()))
        assert (int(model.total), parts(fast)) == (3, {"": "compiled"})
    assert elsewhere
    assert len(made) == 2


def traced_beside_a_thread(model, nap):
    """The other thread only sleeps, and so asks for the GIL again every `nap` seconds."""
    ended = threading.Event()

    def serve():
        while not ended.is_set():
            time.sleep(nap)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        call = Call(["x"], (rows(),), {})
        return trace(Forward(model, call, torch.device("cpu")), call.shapes, []).run
    finally:
        ended.set()
        thread.join()


@pytest.mark.parametrize(
    ("read", "is_sure"),
    [
        (lambda array: int(array[0]), True),
        (torch.tensor, True),
        (torch.as_tensor, False),
        (lambda array: float(np.sort(np.tile(array, 512))[0]), False),
    ],
    ids=["with the GIL", "a copy for torch", "its memory for torch", "NumPy without the GIL"],
)
def test_a_run_is_not_sure_if_a_thread_may_have_run_while_an_array_was_read(read, is_sure, request):
    """That thread could have overwritten the array and restored it. It runs only when the GIL is let go."""
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    array = np.arange(2048.0)
    model = around(lambda self, x: self.body(x) + torch.zeros(()).add(read(array)).sum())
    sys.setswitchinterval(10)
    run = traced_beside_a_thread(model, 0.0005)
    assert run.baseline.is_sure == is_sure


def test_an_array_that_changes_in_the_middle_of_a_traced_call_spoils_no_entry(monkeypatch):
    array, step = np.full(4, 2, np.float32), Recorder._step
    model = around(lambda self, x: x * torch.as_tensor(array))
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "_step", lambda *given: (on_another_thread(array.fill, 3), step(*given))[1])
        orchestrator.compile(model)(rows())
    array.fill(2)
    check(orchestrator.compile(model), model, rows())


def test_a_model_whose_check_outlasts_a_turn_of_the_gil_is_still_bound(request):
    """Here the turn is short, and elsewhere the model is large."""
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    model = around(lambda self, x: self.body(x), spare=nn.ModuleList(nn.Linear(1, 1) for _ in range(100)))
    sys.setswitchinterval(50e-6)
    interval = sys.getswitchinterval()
    run = traced_beside_a_thread(model, 0)
    assert run.baseline.is_sure
    assert sys.getswitchinterval() == interval


def test_a_python_that_hides_its_switches_runs_plainly_beside_other_threads(monkeypatch):
    monkeypatch.setattr(gil, "switches", lambda: gil.UNKNOWN)
    model = around(lambda self, x: self.body(x))
    fast = orchestrator.compile(model)
    on_another_thread(torch.no_grad()(check), fast, model, rows())
    assert parts(fast)[""] == "plain"


def test_the_hooks_that_a_trace_registers_for_itself_are_no_change():
    model = around(lambda self, x: (self.body(x), self.body[0](x)))
    with torch.enable_grad():
        call = Call(["x"], (rows(),), {})
        run = trace(Forward(model, call, torch.device("cpu")), call.shapes, []).run
    assert torch.utils.hooks.RemovableHandle.__init__.__code__ in run.reach.entered.values()
    assert run.baseline.is_sure
