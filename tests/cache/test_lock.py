"""Locks, among real processes: one compile, whoever dies, and no wrong result where locking fails."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.caching import acquire, find, library_of, paused, resume, run, running

from orchestrator import UsageError
from orchestrator.cache import upkeep
from orchestrator.cache.lock import Lock
from orchestrator.cache.store import Cache, digest

HOLDER = "print(acquire(Cache(), 'a', building=pause))"


@pytest.fixture
def cache(orchestrate):
    return Cache()


@pytest.mark.parametrize("count", [6, 64])
def test_a_crowd_compiles_once(orchestrate, cache, count):
    run(f"crowd({count}, lambda _: acquire(Cache(), 'a', building=lambda: time.sleep(0.2)))")
    orchestrate.assert_compiled_once()
    orchestrate.assert_loaded(count - 1)
    orchestrate.assert_no_overlapping_holds()
    assert not list(cache.scratches.iterdir())


def test_threads_compile_once(cache):
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(lambda _: acquire(cache, "a"), range(4))) == ["compiled", *["loaded"] * 3]


def test_another_recipe_does_not_wait(orchestrate, cache):
    with running(HOLDER) as holder:
        paused(holder)
        assert acquire(cache, "b") == "compiled"
        assert resume(holder) == "compiled"
    assert [wait.details["acquired"] for wait in orchestrate.events("lock_wait")] == [True, True]


def test_a_waiter_names_the_holder_and_takes_over_when_it_is_killed(orchestrate, cache):
    announcing = "import logging; logging.basicConfig(stream=sys.stdout); print(acquire(Cache(), 'a'))"
    with running(HOLDER) as holder:
        paused(holder)
        with running(announcing) as waiter:
            assert f"process {holder.pid}" in waiter.stdout.readline()
            holder.kill()
            assert waiter.stdout.readline() == "compiled\n"
    assert orchestrate.events("lock_wait")[-1].details["acquired"]
    assert not list(cache.scratches.iterdir())


def test_a_stopped_holder_is_named_and_passed_and_may_resume(cache, monkeypatch, caplog):
    with running(HOLDER) as holder:
        paused(holder)
        holder.send_signal(signal.SIGSTOP)
        monkeypatch.setenv("ORCHESTRATE_LOCK_TIMEOUT", "0.1")
        assert acquire(cache, "a") == "compiled"
        assert f"process {holder.pid}" in caplog.text
        assert "ORCHESTRATE_LOCK_TIMEOUT" in caplog.text
        holder.send_signal(signal.SIGCONT)
        assert resume(holder) == "compiled"
    assert upkeep.check(cache) == (1, [])


def test_a_forked_child_does_not_keep_a_dead_holders_lock(cache):
    code = """
        held = lock.Lock(Cache(), digest('a'))
        assert held.acquire()
        if os.fork() == 0:
            pause()
        os._exit(0)
    """
    with running(code) as holder:
        paused(holder)
        holder.wait()
        assert Lock(cache, digest("a")).try_acquire()
        resume(holder)


@pytest.mark.parametrize("flock", ["raise OSError(errno.ENOLCK, 'no')", "raise OSError(errno.ENOSYS, 'no')", "pass"])
def test_without_a_working_flock_everybody_still_gets_a_whole_entry(orchestrate, cache, flock):
    run(f"""
        import errno, fcntl
        def flock(*_):
            {flock}
        fcntl.flock = flock
        crowd(6, lambda n: acquire(Cache(), 'a', building=lambda: time.sleep(0.05 * (n + 1))))
    """)
    assert orchestrate.count("compiled") + orchestrate.count("loaded") == 6
    assert find(cache, "a") == library_of("a")
    assert upkeep.check(cache) == (1, [])
    assert not list(cache.scratches.iterdir())


def test_a_failure_inside_releases_the_lock(cache):
    with pytest.raises(ZeroDivisionError):
        acquire(cache, "a", building=lambda: 1 / 0)
    assert Lock(cache, digest("a")).try_acquire()


def test_a_bad_time_out_is_named(cache, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_LOCK_TIMEOUT", "soon")
    with pytest.raises(UsageError, match="ORCHESTRATE_LOCK_TIMEOUT is 'soon'"):
        acquire(cache, "a")
