"""Calls from many threads, with any thread count, and after a fork."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.models import Lambda, check, checked, mlp, statuses
from support.processes import run_each

import orchestrator

pytestmark = pytest.mark.usefixtures("inference")


def test_any_thread_count_runs_it():
    script = """
        import sys, torch, orchestrator
        from support import models
        torch.set_grad_enabled(False)
        torch.set_num_threads(int(sys.argv[1]))
        model = models.Lambda(lambda self, x: (x.sum(), x.sum(0), x.var()))
        print(*models.statuses(models.checked(model, torch.randint(4, (int(sys.argv[2]), 300)).double())))
    """
    assert run_each(script, (1, 2000), (16, 2000), (16, 2001), (1, 2001)) == ["compiled", "loaded"] * 2


def test_threads_make_the_first_call_together(inference):
    model, barrier = mlp(), threading.Barrier(4)
    fast = orchestrator.compile(model)

    @torch.no_grad()
    def work(seed):
        barrier.wait()
        for _ in range(200):
            check(fast, model, torch.full((2, 4), float(seed)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    inference.assert_compiled_once()
    assert statuses(fast) == ["compiled"]


def test_other_threads_run_during_a_call():
    fast, x = orchestrator.compile(Lambda(lambda self, x: x @ x @ x @ x)), torch.randn(1500, 1500)
    fast.prepare(x)
    ticks, thread = 0, threading.Thread(target=torch.no_grad()(fast), args=(x,))
    thread.start()
    while thread.is_alive():
        ticks += 1
        time.sleep(0.001)
    assert ticks > 10


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_calls_it():
    model, x = Lambda(lambda self, x: (x * 2).sum(0)), torch.ones(500, 500)
    fast = checked(model, x)
    if (child := os.fork()) == 0:
        os._exit(int(fast(x)[0] != 1000))
    assert os.waitpid(child, 0)[1] == 0
