"""The cap, pruning, checking, and the `cache` command."""

import json
import os

import pytest
from support.caching import (
    acquire,
    add,
    age,
    bucket_of,
    command,
    files,
    find,
    key_of,
    library_of,
    paused,
    resume,
    run,
    running,
)

from orchestrator import UsageError, settings
from orchestrator.cache import survey, upkeep
from orchestrator.cache.lock import Lock
from orchestrator.cache.store import Cache, digest
from orchestrator.timing.log import Timer

DAY = 24 * 3600
BUILDER = "print(acquire(Cache(), 'a', building=pause))"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE_DIR", str(tmp_path / "cache"))
    return Cache()


def on_disk(cache):
    return sum(path.stat().st_size for path in files(cache.root))


def present(cache, models):
    return "".join(model for model in models if cache.peek(key_of(model)))


def add_headers(cache, size):
    folder = cache.make_folder(cache.toolchains / digest("g++"))
    (folder / "header.gch").write_bytes(bytes(size))
    return folder


@pytest.mark.parametrize(("text", "size"), [(None, 10**10), ("0", 0), ("1.5 kB", 1500), ("2M", 2e6), ("1GiB", 2**30)])
def test_sizes(text, size):
    assert settings.max_size(text) == size


@pytest.mark.parametrize("text", ["-1", "big", "1e9", "5 iB"])
def test_a_bad_size_names_its_setting(text, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_MAX_SIZE", text)
    with pytest.raises(UsageError, match="ORCHESTRATE_MAX_SIZE"):
        settings.max_size()


def test_the_least_recently_used_goes_first_with_its_buckets(cache, monkeypatch):
    for days, model in enumerate("cba", 1):
        age(add(cache, model).folder, days * DAY)
    find(cache, "a")
    upkeep.check(cache)  # Which is no use.
    monkeypatch.setenv("ORCHESTRATE_MAX_SIZE", "40kB")
    acquire(cache, "d")
    assert present(cache, "abcd") == "acd"
    assert not (cache.buckets / bucket_of("b").partition("/")[0]).exists()


def test_the_cap_counts_logs_headers_and_scratch(cache, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_MAX_SIZE", "50kB")
    age(add_headers(cache, 30_000), 2 * DAY)
    (cache.make_folder(cache.logs) / f"host-1-{0:016x}.jsonl").write_bytes(bytes(30_000))
    with cache.scratch() as scratch:
        (scratch / "model.o").write_bytes(bytes(20_000))
        for model in "abcdef":
            upkeep.enforce_cap(cache, keep=add(cache, model).key)
            assert on_disk(cache) <= 50_000
            assert present(cache, model)


def test_the_new_entry_and_one_being_opened_survive_any_cap(cache, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_MAX_SIZE", "1")
    add(cache, "a"), add(cache, "b")
    with cache.using(key_of("a")):
        acquire(cache, "c")
    assert [find(cache, model) for model in "abc"] == [library_of("a"), None, library_of("c")]


def test_headers_that_can_never_fit_do_not_cost_the_entries(cache):
    age(add(cache, "a").folder, DAY)
    headers = add_headers(cache, 100_000)
    upkeep.prune(cache, 50_000)
    assert present(cache, "a") and not headers.exists()


def test_a_large_cache_is_surveyed_only_when_it_may_be_full(cache, monkeypatch):
    monkeypatch.setattr(upkeep, "_FEW", 10)
    monkeypatch.setenv("ORCHESTRATE_MAX_SIZE", "1MB")
    for n in range(80):
        add(cache, str(n))
    surveys = []
    monkeypatch.setattr(survey, "survey", lambda cache, real=survey.survey: surveys.append(1) or real(cache))
    for n in range(80, 120):
        upkeep.enforce_cap(cache, keep=add(cache, str(n)).key)
        assert on_disk(cache) <= 1_002_000  # The pointers since the last survey are not counted.
    assert 2 <= len(surveys) <= 5
    upkeep.clear(cache)
    assert not files(cache.root)


def test_a_live_build_keeps_its_lock_scratch_and_headers_and_a_dead_one_nothing(cache):
    headers = add_headers(cache, 10)
    with running(BUILDER) as builder:
        paused(builder)
        age(cache.scratches, 2 * DAY)
        upkeep.clear(cache)
        assert not Lock(cache, digest("a")).try_acquire()
        assert headers.exists() and len(list(cache.scratches.iterdir())) == 1
        builder.kill()
        builder.wait()
    upkeep.clear(cache)
    assert not files(cache.root) and not list(cache.scratches.iterdir())


def test_another_machines_scratch_is_given_a_day(cache):
    recent, old = (cache.make_folder(cache.scratches / f"{digest(n)}.00000000") for n in range(2))
    age(old, 2 * DAY)
    upkeep.clear(cache)
    assert list(cache.scratches.iterdir()) == [recent]


def test_where_flock_excludes_nobody_a_live_build_is_still_spared(cache):
    with running(BUILDER) as builder:
        paused(builder)
        run("import fcntl; fcntl.flock = lambda *_: None; upkeep.clear(Cache())")
        assert resume(builder) == "compiled"


def test_a_pointer_without_an_entry_goes_but_not_right_after_a_pull(cache):
    cache.discard(add(cache, "a").folder)
    acquire(cache, "b")
    assert len(cache.pointers(bucket_of("a"))) == 1
    upkeep.prune(cache, 10**9)
    assert cache.pointers(bucket_of("a")) == []


def test_what_is_not_ours_stays(cache, tmp_path):
    acquire(cache, "a")
    outside = tmp_path / "outside"
    (outside / digest("g++")).mkdir(parents=True)
    cache.toolchains.symlink_to(outside)
    (cache.entries / key_of("link")).symlink_to(outside)
    folders = (cache.root, cache.home, cache.entries, cache.buckets / bucket_of("a"), cache.locks, cache.logs)
    theirs = [folder / name for folder in (*folders, cache.scratches) for name in ("poetry.lock", "a.b.jsonl")]
    for path in (*theirs, outside / digest("g++") / "header.gch"):
        path.write_text("theirs")
        age(path, 9 * DAY)
    upkeep.clear(cache)
    assert files(cache.root) == sorted(theirs)
    assert len(files(outside)) == 1


def test_clearing_in_a_loop_breaks_no_call_and_no_exclusion(cache):
    run("""
        cache, end = Cache(), time.monotonic() + 2
        inside = cache.make_folder(cache.root) / "inside"
        def alone():
            inside.mkdir()
            time.sleep(0.002)
            inside.rmdir()
        def work(n):
            while time.monotonic() < end:
                if n == 0:
                    upkeep.clear(cache)
                elif n == 1:
                    upkeep.prune(cache, 5000)
                else:
                    acquire(cache, "a", building=alone)
        crowd(6, work)
    """)
    assert upkeep.check(cache)[1] == []
    assert acquire(cache, "b") == "compiled"


def test_commands_on_a_cache_that_is_not_there(cache):
    for name in ("dir", "ls", "stats", "check", "prune", "clear"):
        done = command("cache", name)
        assert (done.returncode, done.stderr) == (0, "") and done.stdout.strip()
    assert not cache.root.exists()


def test_dir_ls_and_stats(cache, monkeypatch):
    for model in "aaab":
        acquire(cache, model)
    for details in ({"status": "missed", "cause": "code"}, {"error": "CompileError"}):
        with Timer(cache).phase("outcome", **details):
            pass
    age(cache.entries / key_of("a"), DAY)
    monkeypatch.delenv("ORCHESTRATE_CACHE_DIR")

    def ask(name):
        return json.loads(command("cache", name, "--cache-dir", cache.root, "--json").stdout)

    assert ask("dir") == {"dir": str(cache.root)}
    assert [entry["key"] for entry in ask("ls")["entries"]] == [key_of("b"), key_of("a")]
    expected = {"entries": 2, "size": on_disk(cache), "hits": 2, "misses": 3, "failed": 1, "saved": 25.0}
    assert ask("stats").items() >= {**expected, "causes": {"empty": 2, "code": 1}}.items()


def test_check_reports_then_repairs(cache):
    add(cache, "a"), add(cache, "b")
    (add(cache, "c").folder / "entry.json").unlink()
    os.truncate(cache.pointers(bucket_of("b"))[0].path, 10)
    failed = command("cache", "check", "--json")
    assert (failed.returncode, len(json.loads(failed.stdout)["damaged"])) == (1, 2)
    assert "damaged" in command("cache", "ls").stdout
    assert command("cache", "check", "--repair").returncode == 0
    assert upkeep.check(cache) == (2, [])


def test_prune_by_age_and_by_size(cache):
    for days, model in enumerate("abc"):
        age(add(cache, model).folder, days * 10 * DAY)
    assert json.loads(command("cache", "prune", "--unused-for", 15, "--json").stdout)["entries"] == 1
    assert command("cache", "prune", "--max-size", "15kB").stdout.startswith("removed 1 entry")
    assert present(cache, "abc") == "a"
    assert command("cache", "prune", "--max-size", "small").returncode == 2
