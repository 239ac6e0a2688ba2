"""The remote tier against a real S3 server. A "machine" is a cache folder of its own."""

import contextlib
import io
import logging
import os
import signal
import time

import pytest
from support.caching import acquire, add, bucket_of, files, find, key_of, library_of, paused, resume, run, running

from orchestrator import UsageError
from orchestrator.cache import bundle, remote
from orchestrator.cache.store import Cache, digest
from orchestrator.timing.log import Timer
from orchestrator.timing.read import read_events
from scripts.seaweed import ACCESS_KEY, READER_KEY, SECRET_KEY, free_ports

ENTRY = f"v1/entries/{key_of('a')}.zip"
# Starts a process on a machine of its own, with leases that expire after a second.
MACHINE = """
from orchestrator.cache import remote
from orchestrator.cache.remote import cloud
def on_machine(name, **keywords):
    cache, url = Cache(Cache().root / str(name)), os.environ["ORCHESTRATE_REMOTE"]
    return acquire(cache, "a", remote=remote.Remote(cache, remote.Link(cloud.open_bucket(url), url), 1.0), **keywords)
"""


@pytest.fixture
def blobs(s3):
    """The bucket as its administrator sees it."""
    from orchestrator.cache.remote.cloud import Bucket

    bucket = Bucket(os.environ["ORCHESTRATE_REMOTE"])
    assert bucket.list("v1") == []
    return bucket


def machine(name):
    cache = Cache(Cache().root / name)
    return cache, remote.connect(cache)


def ask(name, model="a"):
    cache, tier = machine(name)
    return acquire(cache, model, remote=tier)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_no_setting_is_no_remote(orchestrate):
    assert remote.connect(Cache()) is None


@pytest.mark.parametrize("url", ["bucket", "s3://", "s3://key:hunter2@bucket", "s3://bucket/../x", "s3://b?hunter2"])
def test_a_bad_address_is_refused_and_not_repeated(orchestrate, monkeypatch, url):
    monkeypatch.setenv("ORCHESTRATE_REMOTE", url)
    with pytest.raises(UsageError, match="s3://bucket/prefix") as refusal:
        remote.connect(Cache())
    assert "hunter2" not in str(refusal.value)


def test_without_obstore_the_error_names_the_extra(orchestrate):
    message = run("""
        from orchestrator import UsageError
        from orchestrator.cache import remote
        sys.modules["obstore"] = None
        os.environ["ORCHESTRATE_REMOTE"] = "s3://bucket"
        with pytest.raises(UsageError) as refusal:
            remote.connect(Cache())
        print(refusal.value)
    """)
    assert "orchestrate[s3]" in message


def test_one_machine_compiles_and_the_next_reads_through(blobs, caplog):
    assert [ask("first"), ask("second")] == ["compiled", "loaded"]
    assert find(machine("second")[0], "a") == library_of("a")
    assert len(blobs.list("v1")) == 2
    assert warnings(caplog) == []


def test_the_entry_goes_before_its_pointer_and_a_private_one_stays(blobs, monkeypatch):
    cache, puts = Cache(), []
    monkeypatch.setattr(blobs, "put", lambda name, content: puts.append(name))
    for model, private in (("a", False), ("ipu", True)):
        add(cache, model, private=private)
        remote.Remote(cache, remote.Link(blobs, "test")).push(bucket_of(model), *cache.pointers(bucket_of(model)))
    assert puts == [ENTRY, str(cache.pointers(bucket_of("a"))[0].path.relative_to(cache.root))]


def test_pulling_a_bucket_brings_those_inside_and_mends_local_damage(blobs):
    (first, pushing), (second, pulling) = machine("first"), machine("second")
    entry, family = add(first, "a"), digest("family")
    for n in range(20):
        pushing.push(f"{family}/{digest(n)}", first.point(f"{family}/{digest(n)}", entry, n))
    pulling.pull_pointers(family)
    second.pointers(f"{family}/{digest(0)}")[0].path.write_bytes(b"")
    (pulling.pull_entry(entry.key).folder / "model.so").write_bytes(b"")
    pulling.pull_pointers(family)
    assert sorted(p.read() for bucket in second.sub_buckets(family) for p in second.pointers(bucket)) == [*range(20)]
    assert pulling.pull_entry(entry.key) == second.entry(entry.key)


def test_a_machine_that_only_pulls_keeps_to_its_cap(blobs, monkeypatch):
    ask("first", "a"), ask("first", "b")
    monkeypatch.setenv("ORCHESTRATE_MAX_SIZE", "15kB")
    assert [ask("second", "a"), ask("second", "b")] == ["loaded", "loaded"]
    assert [path.name for path in machine("second")[0].entries.iterdir()] == [key_of("b")]


@pytest.mark.parametrize("part", ["entries", "buckets"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:90] + bytes(99) + b[189:]])
def test_damaged_bytes_are_a_warning_and_one_compile_mends_them(blobs, caplog, part, damage):
    ask("first")
    [name] = blobs.list(f"v1/{part}")
    blobs.put(name, damage(blobs.get(name)))
    assert [ask("second"), ask("third")] == ["compiled", "loaded"]
    assert "was not pulled" in warnings(caplog)[0]


def test_another_entry_under_the_key_is_refused(blobs):
    cache, other = Cache(), io.BytesIO()
    bundle.pack_entry(cache, add(cache, "b"), other)
    blobs.put(ENTRY, other.getvalue())
    cache, tier = machine("second")
    assert tier.pull_entry(key_of("a")) is None
    assert not files(cache.root)


def test_a_listed_name_that_is_no_pointer_is_not_fetched(blobs, monkeypatch):
    folder, fetched = f"v1/buckets/{bucket_of('a')}", []
    names = [f"{folder}/../../../../../../x86-64.{digest(1)}.{digest(2)}", f"{folder}/README", "/a.b.c"]
    monkeypatch.setattr(blobs, "list", lambda _: names)
    monkeypatch.setattr(blobs, "get", fetched.append)
    remote.Remote(Cache(), remote.Link(blobs, "test")).pull_pointers(bucket_of("a"))
    assert fetched == []


def test_a_server_that_freezes_during_a_compile_costs_one_warning(blobs, s3, caplog, monkeypatch):
    monkeypatch.setattr("orchestrator.cache.remote.cloud._PATIENCE_ONCE_HEARD", 3)
    cache, tier = machine("first")
    with contextlib.ExitStack() as freeze:
        assert acquire(cache, "a", building=lambda: freeze.enter_context(s3.frozen()), remote=tier) == "compiled"
        assert [ask("first", model) for model in "bc"] == ["compiled"] * 2
    [warning] = warnings(caplog)
    assert "timed out" in warning


def test_a_dead_server_costs_one_warning(blobs, caplog, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://key:{SECRET_KEY}@127.0.0.1:{free_ports(1)[0]}")
    assert [ask("first", model) for model in "abc"] == ["compiled"] * 3
    [warning] = warnings(caplog)
    assert "connection refused" in warning and SECRET_KEY not in warning


@pytest.mark.parametrize(
    ("name", "value", "told"),
    [
        ("AWS_SECRET_ACCESS_KEY", SECRET_KEY + "-old", "HTTP 403 SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", ACCESS_KEY + "\n", "AWS_* variables"),
        ("ORCHESTRATE_REMOTE", "s3://misspelt", "HTTP 404 NoSuchBucket"),
    ],
)
def test_a_wrong_setting_is_a_warning_without_credentials(blobs, caplog, capfd, monkeypatch, name, value, told):
    caplog.set_level(logging.DEBUG, "orchestrator")
    monkeypatch.setenv(name, value)
    assert ask("first") == "compiled"
    [warning] = warnings(caplog)
    assert told in warning
    written = caplog.text + capfd.readouterr().err + "".join(str(path.read_bytes()) for path in files(Cache().root))
    assert ACCESS_KEY not in written and SECRET_KEY not in written


def test_a_reader_that_may_not_write_goes_on_reading(blobs, caplog, monkeypatch):
    run(MACHINE + "on_machine('first')")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", READER_KEY)
    assert [ask("second", model) for model in "bca"] == ["compiled", "compiled", "loaded"]
    [warning] = warnings(caplog)
    assert "refuses writes" in warning


def test_a_remote_that_failed_is_tried_again_later(blobs, monkeypatch):
    ask("first")
    cache = machine("second")[0]
    tier = remote.Remote(cache, remote.Link(blobs, "test"))
    with monkeypatch.context() as patch:
        patch.setattr(blobs, "get", lambda name: os.close(-1))
        assert tier.pull_entry(key_of("a")) is None
    assert tier.pull_entry(key_of("a")) is None
    later = time.monotonic() + 301
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert tier.pull_entry(key_of("a"))


def test_a_child_forked_after_use_and_its_parent_both_work(blobs):
    statuses = run("""
        from orchestrator.cache import remote
        def ask(name, model):
            cache = Cache(Cache().root / name)
            print(acquire(cache, model, remote=remote.connect(cache)), flush=True)
        ask("parent", "a")
        crowd(1, lambda _: (ask("child", "a"), ask("child", "b")))
        ask("parent", "b")
    """)
    assert statuses.split() == ["compiled", "loaded", "compiled", "loaded"]


def test_six_machines_share_a_compile_that_outlasts_the_lease(blobs):
    run(MACHINE + "crowd(6, lambda n: on_machine(n, building=lambda: time.sleep(2)))")
    events = [event for n in range(6) for event in read_events(Cache(Cache().root / str(n)).logs)]
    assert sorted(e.details["status"] for e in events if e.phase == "outcome") == ["compiled", *["loaded"] * 5]
    holds = sorted((e.start, e.end) for e in events if e.phase == "lock_held" and e.details.get("remote"))
    assert holds and list(sum(holds, ())) == sorted(sum(holds, ()))
    assert blobs.list("v1/leases") == []


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_one_waiter_takes_over_from_a_dead_or_frozen_holder(blobs, fate):
    with running(MACHINE + "print(on_machine('holder', building=pause))") as holder:
        paused(holder)
        holder.send_signal(fate)
        statuses = run(MACHINE + "crowd(3, lambda n: os.write(1, on_machine(n).encode() + b' '))")
        assert sorted(statuses.split()) == ["compiled", "loaded", "loaded"]
        if fate == signal.SIGSTOP:
            holder.send_signal(signal.SIGCONT)
            assert resume(holder) == "compiled"
    assert ask("late") == "loaded"
    assert blobs.list("v1/leases") == []


def test_a_wait_for_a_live_holder_names_it_and_is_bounded(blobs, orchestrate, caplog, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_LOCK_TIMEOUT", "0.2")
    tier = remote.connect(Cache())
    with tier.held(digest("a"), Timer(Cache())), tier.held(digest("a"), Timer(Cache())):
        assert f"process {os.getpid()}; going on without" in caplog.text
    assert [wait.details["acquired"] for wait in orchestrate.events("lock_wait")] == [True, False]


def test_a_lease_inside_its_lock_is_no_overlap(blobs, orchestrate):
    acquire(Cache(), "a", remote=remote.connect(Cache()))
    orchestrate.assert_no_overlapping_holds()
    assert str(orchestrate).count("cache file locked") == str(orchestrate).count("released the cache lock") == 1
