"""`on_miss="eager"`: the plain model answers while a worker compiles."""

import copy
import threading

import pytest
import torch
from support.learners import data, linear
from support.models import Lambda, assert_same, check, mlp, statuses
from support.processes import wait_until
from torch import nn

import orchestrator


def test_a_server_answers_throughout_and_then_switches(inference):
    unpicklable = threading.Lock()
    model = Lambda(lambda self, x: self.layers(x), layers=mlp(), lock=unpicklable)
    fast = orchestrator.compile(model, on_miss="eager", dynamic={"args": {0: "batch"}})
    answered, failures = [], []

    @torch.no_grad()
    def serve(size):
        try:
            wait_until(lambda: answered.append(check(fast, model, torch.randn(size, 4))) or fast.outcomes)
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=serve, args=(size,)) for size in (2, 3, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (failures, statuses(fast)) == ([], ["loaded"])
    assert len(answered) > 30
    (trace,), (build,) = inference.events("trace"), inference.events("compile")
    assert trace.process != build.process


def test_a_step_trains_plainly_and_then_through_the_executable(training):
    model = linear()
    twin, batch = copy.deepcopy(model), data(linear, 4)
    step = orchestrator.compile_step(model, torch.optim.Adam(model.parameters()), on_miss="eager", accumulate=2)
    optimizer = torch.optim.Adam(twin.parameters())

    def both():
        step(*batch)
        optimizer.zero_grad()
        twin(*batch).backward()
        optimizer.step()

    assert step.prepare(*batch).status == "pending"
    both()
    wait_until(lambda: step.prepare(*batch).status == "loaded")
    both()
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (Lambda(lambda self, x: x * int(x[0])), {}, "needs the values"),
        (nn.Tanh(), {"no.such": 1}, "no Inductor option"),
    ],
    ids=["trace", "build"],
)
def test_a_failure_is_reported_once_and_the_server_goes_on(inference, caplog, model, options, cause):
    fast = orchestrator.compile(model, on_miss="eager", options=options)
    wait_until(lambda: check(fast, model, torch.ones(2)) is None or caplog.text)
    for _ in range(3):
        check(fast, model, torch.ones(2))
    assert (len(caplog.records), cause in caplog.text, fast.outcomes) == (1, True, [])
