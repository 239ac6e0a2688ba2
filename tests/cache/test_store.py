"""The store: damage is noticed, faults leave no part of an entry, and permissions follow the root."""

import shutil
import stat
import subprocess
import sys
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caching import (
    NOBODY,
    acquire,
    add,
    bucket_of,
    build,
    files,
    find,
    key_of,
    library_of,
    needs_root,
    public_folder,
    run,
)

from orchestrator.cache import upkeep
from orchestrator.cache.store import Cache, read_sealed, seal
from orchestrator.errors import CacheError, Damaged

DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path: path.write_bytes(b""),
    "flipped": lambda path: path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1])),
    "removed": lambda path: path.unlink(),
}


@pytest.fixture
def cache(orchestrate):
    return Cache()


def test_opening_and_missing_write_nothing(tmp_path):
    cache = Cache(tmp_path / "cache")
    assert find(cache, "a") is None
    assert cache.entry(key_of("a")) is None
    assert not cache.root.exists()


def test_the_hit_path_imports_nothing_slow():
    code = (
        "import sys, orchestrator.cache.store, orchestrator.cache.targets, orchestrator.timing.log; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"filelock", "msgspec", "obstore", "click", "torch"} & set(modules)


def test_pointers_come_newest_first_and_once(cache):
    entry = add(cache, "a")
    for value in ("first", "second", "first"):
        cache.point(bucket_of("b"), entry, value)
        for pointer in cache.pointers(bucket_of("b")):
            if pointer.read() != value:
                subprocess.run(["touch", "-d", "1 minute ago", pointer.path], check=True)
    assert [pointer.read() for pointer in cache.pointers(bucket_of("b"))] == ["first", "second"]
    assert cache.sub_buckets(bucket_of("b").rpartition("/")[0]) == [bucket_of("b")]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["model.so", "model.json", "entry.json"])
def test_a_damaged_file_is_named_and_rebuilt_once(cache, name, damage):
    DAMAGE[damage](add(cache, "a").folder / name)
    with pytest.raises(Damaged, match=name):
        cache.entry(key_of("a"))
    assert [acquire(cache, "a"), acquire(cache, "a")] == ["compiled", "loaded"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_pointer_is_written_again(cache, damage):
    add(cache, "a")
    DAMAGE[damage](cache.pointers(bucket_of("a"))[0].path)
    assert [acquire(cache, "a"), acquire(cache, "a")] == ["compiled", "loaded"]


def test_an_entry_under_another_key_is_damage(cache):
    add(cache, "a").folder.rename(cache.entries / key_of("b"))
    with pytest.raises(Damaged, match="holds entry"):
        cache.entry(key_of("b"))


@pytest.mark.parametrize("change", [{"files": {"../x": "0"}}, {"files": ["x"]}, {"target": "../x"}, {"extra": 1}])
def test_a_sealed_description_must_still_make_sense(cache, change):
    path = add(cache, "a").folder / "entry.json"
    path.write_bytes(seal(read_sealed(path) | change))
    with pytest.raises(Damaged, match="does not describe an entry"):
        cache.entry(key_of("a"))


def test_the_first_publisher_wins(cache):
    first = add(cache, "a", builder=1)
    assert add(cache, "a", builder=2) == first
    assert not list(cache.scratches.iterdir())


def test_a_failed_build_leaves_nothing(cache):
    with pytest.raises(KeyboardInterrupt), cache.scratch() as scratch:
        build(scratch, "a")
        raise KeyboardInterrupt
    assert not files(cache.root)


# Makes the operations on the cache whose numbers `failing` accepts raise `code`, through Python's audit events.
FAULTS = """
import errno, itertools
from orchestrator.cache.store import read_entry
fault = None

def hook(event, arguments):
    ours = event == "fcntl.flock" or arguments and str(arguments[0]).startswith(os.environ["ORCHESTRATE_CACHE_DIR"])
    if fault and ours and event.partition(".")[0] in ("open", "os", "fcntl"):
        fault["seen"] += 1
        if fault["failing"](fault["seen"]):
            raise OSError(fault["code"], os.strerror(fault["code"]))
sys.addaudithook(hook)

def publish_under(code, failing, cache):
    global fault
    staged = cache.make_folder(cache.root / "staged")
    build(staged, "a")
    fault = state = {"code": code, "failing": failing, "seen": 0}
    try:
        cache.point(bucket_of("a"), cache.publish(staged), {"recording": "a"})
    finally:
        fault = None
    return state["seen"]
"""


@pytest.mark.parametrize("code", ["ESTALE", "EBUSY", "ENOENT"])
def test_one_passing_fault_at_any_step_costs_nothing(cache, code):
    steps = run(f"""{FAULTS}
for step in itertools.count(1):
    fresh, taken = Cache(Cache().root / f"fresh-{{step}}"), Cache(Cache().root / f"taken-{{step}}")
    add(taken, "a", builder="first")
    seen = max(publish_under(errno.{code}, step.__eq__, cache) for cache in (fresh, taken))
    assert find(fresh, "a") == find(taken, "a") == library_of("a")
    assert taken.entry(key_of("a")).details == {{"builder": "first"}}
    if seen < step:
        print(step)
        break
""")
    assert int(steps) > 15


def test_a_disk_that_fails_from_any_step_on_leaves_whole_entries_only(cache):
    failures = run(f"""{FAULTS}
for step in itertools.count(1):
    cache = Cache(Cache().root / str(step))
    add(cache, "old")
    try:
        publish_under(errno.ENOSPC, step.__le__, cache)
    except (OSError, Damaged):
        assert upkeep.check(cache)[1] == []
        assert find(cache, "old") == library_of("old")
    else:
        print(step)
        break
""")
    assert int(failures) > 15


def test_a_short_write_leaves_no_pointer(cache):
    run("""
        import resource
        entry = add(Cache(), "a")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(OSError):
            Cache().point(bucket_of("b"), entry, "x" * 5000)
    """)
    assert cache.pointers(bucket_of("b")) == []
    assert not files(cache.scratches)


def test_the_default_cache_is_private_however_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    add(Cache(tmp_path / "orchestrate"), "a")
    assert stat.S_IMODE((tmp_path / "orchestrate").stat().st_mode) == 0o700


def test_a_root_that_everybody_can_write_is_refused(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(CacheError, match="everybody can write"):
        Cache(tmp_path)


def test_a_file_is_no_cache(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CacheError, match="not a directory"):
        Cache(tmp_path / "file")


@needs_root
def test_a_group_shares_entries_locks_and_upkeep():
    with public_folder() as root:
        shutil.chown(root, group=NOBODY)
        root.chmod(0o770)
        start = f"os.umask(0o077); cache = Cache({str(root)!r}); become({{}}, NOBODY); "
        assert run(start.format(60001) + "print(acquire(cache, 'a'), lock.Lock(cache, key_of('a')).acquire())") == (
            "compiled True"
        )
        second = "print(acquire(cache, 'a'), lock.Lock(cache, key_of('a')).acquire(), acquire(cache, 'b'))"
        assert run(start.format(60002) + second) == "loaded True compiled"
        assert run(start.format(60003) + "print(upkeep.clear(cache).entries)") == "2"
        assert not files(root)


@needs_root
def test_a_copy_serves_a_user_who_cannot_write_it(cache):
    add(cache, "a")
    with public_folder() as folder:
        copy = folder / "with spaces"
        shutil.copytree(cache.home, copy / "v1", symlinks=True)
        before = files(copy)
        assert run(f"become(NOBODY, NOBODY); print(acquire(Cache({str(copy)!r}), 'a'))") == "loaded"
        assert files(copy) == before


@given(st.lists(st.tuples(st.sampled_from(["add", "discard", "clear", "prune", *DAMAGE]), st.sampled_from("abc"))))
def test_any_history_serves_exactly_what_is_whole(steps):
    with tempfile.TemporaryDirectory() as root:
        cache, whole = Cache(root), set()
        for action, model in steps:
            if action == "add":
                add(cache, model)
                whole.add(model)
            elif action == "prune":
                upkeep.prune(cache, 10**9)
            elif action == "clear":
                upkeep.clear(cache)
                whole.clear()
            elif model in whole:
                folder = cache.entries / key_of(model)
                cache.discard(folder) if action == "discard" else DAMAGE[action](folder / "model.so")
                whole.remove(model)
            assert [find(cache, each) for each in "abc"] == [library_of(m) if m in whole else None for m in "abc"]
