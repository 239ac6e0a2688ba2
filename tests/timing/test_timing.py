"""The timing log, its text lines, and the pytest plugin."""

import logging
import random
import re

import pytest
from support.caching import acquire, add, age, run

from orchestrator.cache.store import Cache
from orchestrator.timing import log
from orchestrator.timing.log import Timer

pytest_plugins = ["pytester"]


def test_an_event_says_who_did_what(orchestrate, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_RUN", "nightly")
    timer = Timer(Cache(), "encoder")
    with pytest.raises(KeyError), timer.phase("trace", nodes=3):
        timer.key = "abc"
        raise KeyError
    [event] = orchestrate.events()
    assert event[:5] == ("trace", "abc", "encoder", "nightly", log.HOST)
    assert event.details == {"nodes": 3, "error": "KeyError"}
    assert timer.totals == {"trace": event.duration}


def test_a_phase_inside_its_namesake_counts_once(orchestrate):
    timer = Timer(Cache())
    with timer.phase("lock_held"), timer.phase("lock_held"):
        pass
    assert timer.totals["lock_held"] == max(event.duration for event in orchestrate.events())


def test_each_process_has_a_file_and_bad_lines_are_skipped(orchestrate):
    run("crowd(3, lambda n: acquire(Cache(), str(n)))")
    paths = list(Cache().logs.iterdir())
    assert len(paths) == 3
    whole = orchestrate.events()
    line = paths[0].read_bytes().splitlines()[0]
    with paths[0].open("ab") as file:
        file.write(b"\0\0\n[]\n{}\n" + line.replace(b"lock_wait", b"\xff") + b"\n" + line[:-9])
    assert orchestrate.events() == whole


def test_the_text_lines_alternate_for_log_checks(orchestrate, monkeypatch, capfd):
    monkeypatch.setenv("ORCHESTRATE_LOG", "debug")
    run("crowd(4, lambda _: acquire(Cache(), 'a', building=lambda: time.sleep(0.2)))")
    start = r"\[\d\d:\d\d:\d\d\.\d{3}\] \[orchestrate\] \[debug\] "
    hold = (
        rf"{start}cache file locked by process (\d+) \(entry \w{{6}}, waited \d+\.\d{{3}} s\)\n"
        rf"{start}process \1 released the cache lock \(held \d+\.\d{{3}} s\)\n"
    )
    lines = "".join(line for line in capfd.readouterr().err.splitlines(True) if "cache" in line)
    assert re.fullmatch(f"(?:{hold})+", lines)


def test_a_log_that_cannot_be_written_loses_only_its_file(orchestrate, caplog):
    caplog.set_level(logging.DEBUG, "orchestrator")
    add(Cache(), "a")
    Cache().logs.touch()
    assert acquire(Cache(), "a") == "loaded"
    assert [record.event.phase for record in caplog.records] == ["outcome"]


def test_logging_leaves_the_random_state_alone(orchestrate):
    before = random.getstate()
    acquire(Cache(), "a")
    assert random.getstate() == before


@pytest.mark.parametrize("bound", ["_MOST_FILES = 3", "_MOST_BYTES = 2900"])
def test_a_cache_that_only_hits_drops_its_oldest_logs(orchestrate, bound):
    cache = Cache()
    add(cache, "a")
    old = [cache.make_folder(cache.logs) / f"host-{n}-{0:016x}.jsonl" for n in range(6)]
    for n, path in enumerate([*old, cache.logs / "notes.jsonl"]):
        path.write_text(" " * 1000)
        age(path, 100 + n)
    run(f"""
        from orchestrator.timing import log
        log._TRIM_EVERY = 1
        log.{bound}
        crowd(1, lambda _: acquire(Cache(), "a"))
    """)
    assert [path.exists() for path in old] == [True, True, False, False, False, False]
    assert (cache.logs / "notes.jsonl").exists()
    orchestrate.assert_loaded(1)


def test_the_fixture_in_another_project(pytester):
    pytester.makepyfile("""
        from orchestrator.cache.store import Cache
        from orchestrator.timing.log import Timer

        def outcome(status, job=None):
            with Timer(Cache(), job).phase("outcome", status=status):
                pass

        def test_counts(orchestrate):
            outcome("compiled", "a"), outcome("loaded", "a"), outcome("compiled", "b")
            orchestrate.assert_compiled_once(job="a")
            orchestrate.assert_compiled(2)
            orchestrate.assert_loaded(1)

        def test_fresh(orchestrate):
            assert orchestrate.events() == []
            assert Cache().root == orchestrate.cache_dir

        def test_twice(orchestrate):
            outcome("compiled"), outcome("compiled")
            orchestrate.assert_compiled_once()

        def test_overlap(orchestrate):
            timer = Timer(Cache())
            with timer.phase("lock_held", lock="abcdef12"), timer.phase("lock_held", lock="abcdef12"):
                pass
            orchestrate.assert_no_overlapping_holds()
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["*expected 1 compiled, found 2", '*outcome took*"compiled"', "*both held lock abcdef"])
