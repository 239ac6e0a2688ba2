"""Precompiled headers and routines are made once, whatever the state of the cache, and no build depends on them."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.models import checked, mlp

from orchestrator.cache import targets, upkeep
from orchestrator.cache.store import Cache, digest
from orchestrator.compat import releases
from orchestrator.compiler.build import inductor, lean, shelf, toolchain

pytestmark = pytest.mark.skipif(not releases.is_known(), reason="only the lean route has precompiled headers")


@pytest.fixture
def ccache():
    """These tests watch g++ at work."""


@pytest.fixture
def commands(monkeypatch):
    """The command lines that the toolchain starts."""
    lines, start = [], toolchain.start
    monkeypatch.setattr(toolchain, "start", lambda line: lines.append([*map(str, line)]) or start(line))
    return lines


def headers_in(commands):
    return [line[line.index("-include") + 1] for line in commands if "-include" in line]


def builders_in(commands):
    return [line for line in commands if toolchain.__name__ in line]


def test_a_cache_that_cannot_be_written_lends_its_headers(inference, commands, monkeypatch, caplog):
    monkeypatch.setattr(toolchain, "_BUILDS_BEFORE_PRECOMPILING", 0)
    checked(mlp(), torch.ones(4))
    used = headers_in(commands)
    commands.clear()
    # Permissions would not stop root.
    shutil.rmtree(Cache().scratches)
    Cache().scratches.touch()
    monkeypatch.setattr(toolchain, "_has_room", lambda folder: False)
    checked(mlp(), torch.ones(2, 4))
    assert "building for this process alone" in caplog.text
    assert (headers_in(commands), builders_in(commands)) == (used, [])


def test_only_a_cache_that_goes_on_building_and_has_room_precompiles(inference, commands, monkeypatch):
    Cache().toolchains.unlink()
    monkeypatch.setattr(toolchain, "_BUILDS_BEFORE_PRECOMPILING", 1)
    checked(mlp(), torch.ones(1, 4))
    assert builders_in(commands) == []
    with monkeypatch.context() as full:
        full.setattr(toolchain, "_ROOM_FOR_HEADERS", 1 << 60)
        toolchain.warm_up(Cache(), "native")
        assert builders_in(commands) == []
    for rows in (2, 3):
        checked(mlp(), torch.ones(rows, 4))
    assert len(builders_in(commands)) == 1
    assert [header.startswith(str(Cache().root)) for header in headers_in(commands)] == [False] * 2 + [True] * 4
    # Headers that have been evicted must be earned again.
    upkeep.prune(Cache(), cap=50_000_000)
    toolchain.warm_up(Cache(), "native")
    assert (list(Cache().toolchains.rglob("*.gch")), len(builders_in(commands))) == ([], 1)


def test_headers_that_are_removed_during_a_build_are_done_without(inference, monkeypatch):
    monkeypatch.setattr(toolchain, "_BUILDS_BEFORE_PRECOMPILING", 0)
    start = toolchain.start

    def remove_and_start(line):
        if "-include" in line:
            Cache().toolchains.unlink(missing_ok=True)
        return start(line)

    monkeypatch.setattr(toolchain, "start", remove_and_start)
    checked(mlp(), torch.ones(4))
    assert [event.details["route"] for event in inference.events("compile")] == ["lean"]


def test_a_routine_is_generated_once_for_a_cache_and_again_if_it_is_torn(tmp_path):
    cache, key, made = Cache(tmp_path), digest("a routine"), []
    cache.make_folder(cache.home)

    def generate():
        made.append(lean.Source("wrapper", "kernels", None))
        time.sleep(0.05)  # The others miss it meanwhile.
        return made[-1]

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(lambda _: shelf.kept(cache, key, generate), range(3))] == made * 3
    (path,) = (cache.toolchains / key).iterdir()
    path.write_bytes(path.read_bytes()[:-2])
    assert [shelf.kept(cache, key, generate) for _ in range(2)] == made


@pytest.mark.skipif("x86-64-v3" not in targets.this_host().levels, reason="only a CPU with vectors has routines")
def test_kernels_are_compiled_while_the_last_routine_is_fetched(inference, commands, monkeypatch):
    monkeypatch.setattr(lean, "_WORTH_A_SOURCE", 0)
    monkeypatch.setattr(toolchain, "can_spare_a_source", lambda headers: True)
    source_of, started = inductor._source_of, []
    monkeypatch.setattr(
        inductor,
        "_source_of",
        lambda *args, **more: started.append(len(headers_in(commands))) or source_of(*args, **more),
    )
    checked(torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()), torch.randn(16, 512))
    assert (started, len(headers_in(commands))) == ([1], 3)
