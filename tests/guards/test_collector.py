"""A pause of the collector ends with the last block that wants it, and leaves the user's own settings alone."""

import contextlib
import gc
import os
import threading
import weakref

import pytest

from orchestrator import collector, floors


@pytest.fixture(autouse=True)
def _as_before():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)
    gc.enable()


def collects():
    """Whether a cycle is freed unasked."""

    def cycle():
        pass

    cycle.itself, reference = cycle, weakref.ref(cycle)
    del cycle
    kept = [[] for _ in range(30_000)]
    return bool(kept) and reference() is None


@contextlib.contextmanager
def paused_by_another_thread():
    has_paused, may_end = threading.Event(), threading.Event()

    def pause():
        with collector.paused():
            has_paused.set()
            may_end.wait()

    thread = threading.Thread(target=pause)
    thread.start()
    has_paused.wait()
    try:
        yield
    finally:
        may_end.set()
        thread.join()


def test_a_pause_outlasts_an_earlier_one_of_another_thread():
    with contextlib.ExitStack() as later:
        with paused_by_another_thread():
            later.enter_context(collector.paused())
        assert not collects()
    assert collects()


@pytest.mark.parametrize("turn_off", [gc.disable, lambda: gc.set_threshold(0)])
def test_what_the_user_turns_off_during_a_pause_stays_off(turn_off):
    with paused_by_another_thread():
        turn_off()
    assert not collects()


def test_a_child_forked_during_another_threads_pause_collects():
    with paused_by_another_thread():
        if not (child := os.fork()):
            os._exit(not collects())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("step", range(8))
def test_ctrl_c_around_any_read_or_write_leaves_the_users_value(step):
    values, steps = [700], iter(range(100))

    def interruptible(function):
        def call(*arguments):
            if next(steps) == step:
                raise KeyboardInterrupt
            result = function(*arguments)
            if next(steps) == step:
                raise KeyboardInterrupt
            return result

        return call

    floor = floors.Floor(interruptible(lambda: values[-1]), interruptible(values.append))
    with pytest.raises(KeyboardInterrupt), floor.at_least(9000):
        pass
    assert values[-1] == 700
