"""Bundles carry entries to another cache, whole or not at all."""

import io
import json
import os
import random
import zipfile

import pytest
from support.caching import add, bucket_of, command, files, find, key_of, library_of, needs_root, public_folder, run

from orchestrator import CacheError, UsageError
from orchestrator.cache import bundle, upkeep
from orchestrator.cache.store import Cache

LIBRARY = f"v1/entries/{key_of('b')}/model.so"


@pytest.fixture
def source(tmp_path):
    cache = Cache(tmp_path / "source")
    add(cache, "a", 100), add(cache, "b", 100)
    return cache


@pytest.fixture
def packed(source, tmp_path):
    bundle.pack(source, tmp_path / "bundle.zip")
    return tmp_path / "bundle.zip"


@pytest.fixture
def target(tmp_path):
    return Cache(tmp_path / "target")


def altered(packed, changes):
    with zipfile.ZipFile(packed) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | changes
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    return file


def test_the_commands_carry_entries_and_pointers(source, target, tmp_path):
    for path in files(source.root):
        os.utime(path, (0, 0))
    assert "packed 2 entries" in command("cache", "pack", tmp_path / "b.zip", "--cache-dir", source.root).stdout
    for _ in range(2):
        done = command("cache", "unpack", tmp_path / "b.zip", "--cache-dir", target.root, "--json")
        assert set(json.loads(done.stdout)["keys"]) == {key_of("a"), key_of("b")}
    assert [find(target, model) for model in "ab"] == [library_of(model, 100) for model in "ab"]


def test_a_private_entry_is_packed_only_by_name(source, tmp_path, caplog):
    add(source, "ipu", private=True)
    assert key_of("ipu") not in [entry.key for entry in bundle.pack(source, tmp_path / "all.zip")]
    assert key_of("ipu").encode() not in (tmp_path / "all.zip").read_bytes()
    assert "holds weights" in caplog.text
    assert [entry.key for entry in bundle.pack(source, tmp_path / "one.zip", [key_of("ipu")[:6]])] == [key_of("ipu")]


def test_damage_is_left_out_or_refused_by_name(source, packed):
    (source.root / LIBRARY).write_bytes(b"")
    before = packed.read_bytes()
    with pytest.raises(CacheError, match=r"model\.so"):
        bundle.pack(source, packed, [key_of("b")])
    with pytest.raises(UsageError, match="0 entries"):
        bundle.pack(source, packed, ["xyz"])
    assert packed.read_bytes() == before
    assert [entry.key for entry in bundle.pack(source, packed)] == [key_of("a")]


def test_unpacking_mends_a_damaged_entry(source, packed):
    (source.root / LIBRARY).write_bytes(b"")
    bundle.unpack(source, packed)
    assert upkeep.check(source) == (2, [])


@needs_root
def test_an_image_built_with_a_strict_umask_serves_another_user(packed):
    with public_folder() as image:
        output = run(f"""
            from orchestrator.cache import bundle
            os.umask(0o077)
            root = {str(image / "opt" / "cache")!r}
            bundle.unpack(Cache(root), Path({str(packed)!r}))
            become(NOBODY, NOBODY)
            print(find(Cache(root), "a") == library_of("a", 100))
        """)
    assert output == "True"


@pytest.mark.parametrize(
    "name", ["../escaped", "v1/entries/../../../escaped", f"v1/entries/{key_of('a')}/..", "v1/logs/x", "v2/entries/x"]
)
def test_a_name_that_no_cache_has_is_refused(packed, target, name):
    with pytest.raises(CacheError, match="no part of a v1 cache"):
        bundle.unpack(target, altered(packed, {name: b"x"}))
    assert not target.root.exists()


@pytest.mark.parametrize("changes", [{LIBRARY: b"other"}, {LIBRARY: None}, {LIBRARY + ".1": b"stowaway"}])
def test_one_bad_entry_keeps_all_out(packed, target, changes):
    with pytest.raises(CacheError):
        bundle.unpack(target, altered(packed, changes))
    assert not files(target.root)


def test_a_pointer_under_anothers_name_is_refused(source, packed, target):
    [a], [b] = (source.pointers(bucket_of(model)) for model in "ab")
    with pytest.raises(CacheError, match="pointer"):
        bundle.unpack(target, altered(packed, {str(a.path.relative_to(source.root)): b.content()}))
    assert not files(target.root)


def test_a_bundle_over_the_cap_is_refused(packed, target, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_MAX_SIZE", "500")
    with pytest.raises(CacheError, match="ORCHESTRATE_MAX_SIZE"):
        bundle.unpack(target, packed)
    assert not target.root.exists()


def test_a_truncated_bundle_is_refused(packed, target):
    whole = packed.read_bytes()
    for length in range(0, len(whole), 7):
        with pytest.raises(CacheError, match="truncated"):
            bundle.unpack(target, io.BytesIO(whole[:length]))
    packed.write_bytes(whole[:-1])
    done = command("cache", "unpack", packed, "--cache-dir", target.root)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert not target.root.exists()


def test_a_flipped_bit_is_refused_or_harmless(packed, target):
    chance, refused = random.Random(0), 0
    for _ in range(300):
        content = bytearray(packed.read_bytes())
        content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        try:
            bundle.unpack(target, io.BytesIO(content))
        except CacheError:
            refused += 1
            assert not files(target.root)
        assert upkeep.check(target)[1] == []
        upkeep.clear(target)
    assert refused > 200
