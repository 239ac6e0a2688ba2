"""One compile, however many processes ask and whichever of them dies; and faults cost time at most."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.models import check, checked, mlp, statuses
from support.processes import finish, run, start, wait_until

import orchestrator
from orchestrator.cache import once
from orchestrator.cache.store import Cache, digest
from orchestrator.timing.log import Timer

ASK = """
    import sys, torch, orchestrator
    from support import models
    torch.set_grad_enabled(False)
    model = models.mlp()
    print("ready", flush=True)
    sys.stdin.read(1)
    print(*models.statuses(models.checked(model, torch.randn(2, 4))))
"""


def release(*processes):
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()


def processes_naming(text):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [line] if str(text).encode() in (line := path.read_bytes()) else []
        except OSError:
            continue
    return found


def test_six_processes_compile_once(orchestrate, tmp_path):
    with (tmp_path / "log").open("a") as log:
        processes = [start(ASK, ORCHESTRATE_LOG="debug", stderr=log) for _ in range(6)]
    release(*processes)
    assert sorted(map(finish, processes)) == ["compiled"] + ["loaded"] * 5
    orchestrate.assert_compiled_once()
    orchestrate.assert_loaded(5)
    orchestrate.assert_no_overlapping_holds()
    pattern = r"^\[[\d:.]{12}\] .*?(?:locked by process (\d+)|process (\d+) released the cache lock)"
    lines = re.findall(pattern, (tmp_path / "log").read_text(), re.MULTILINE)
    assert [locked for locked, _ in lines[::2]] == [released for _, released in lines[1::2]]
    assert sorted(int(locked) for locked, _ in lines[::2]) == sorted(process.pid for process in processes)
    first, *others = (hold.duration for hold in orchestrate.events("lock_held"))
    assert first > 1 > 0.25 > max(others)
    assert len(orchestrate.events("trace")) == 1


def test_64_processes_compile_once_and_leave_nothing(orchestrate):
    script = """
        import os, torch, orchestrator
        from support import models
        torch.set_grad_enabled(False)
        for _ in range(64):
            if os.fork() == 0:
                model, x = models.mlp(), torch.randn(2, 4)
                os._exit(not torch.allclose(orchestrator.compile(model)(x), model(x), atol=1e-5))
        print(sum(os.wait()[1] for _ in range(64)))
    """
    assert run(script, OMP_NUM_THREADS="1") == "0"
    orchestrate.assert_compiled_once()
    orchestrate.assert_loaded(63)
    assert [*Cache().scratches.iterdir()] == []


@pytest.mark.parametrize("phase", ["trace", "lowering", "C++"])
def test_a_waiter_takes_over_from_a_killed_holder_and_no_compiler_survives(orchestrate, phase):
    holder, waiter = start(ASK), start(ASK)
    release(holder)
    wait_until(lambda: orchestrate.events("lock_wait"))
    release(waiter)
    moments = {
        "trace": lambda: True,
        "lowering": lambda: orchestrate.events("trace"),
        "C++": lambda: [line for line in processes_naming(Cache().scratches) if b"cc1plus" in line and b".cpp" in line],
    }
    wait_until(moments[phase])
    holder.kill()
    holder.communicate()
    assert finish(waiter) == "compiled"
    assert processes_naming(orchestrate.cache_dir) == []


def test_removing_the_cache_during_a_build_costs_only_time(orchestrate, orchestrate_cache):
    cache, builder = Cache(), start(ASK)
    release(builder)
    wait_until(lambda: [line for line in processes_naming(cache.scratches) if b"cc1plus" in line and b".cpp" in line])
    builder.send_signal(signal.SIGSTOP)
    while cache.root.exists():  # The compiler may be writing there.
        shutil.rmtree(cache.root, ignore_errors=True)
    orchestrate_cache(cache.root)  # Only to spare this test the time of building the headers again.
    builder.send_signal(signal.SIGCONT)
    assert finish(builder) == "compiled"
    with torch.no_grad():
        assert statuses(checked(mlp(), torch.randn(2, 4))) == ["loaded"]


@pytest.mark.parametrize("ending", ["fails", "goes on"])
def test_a_build_that_lost_its_folder_is_never_published(orchestrate, ending):
    cache, tries = Cache(), []

    def build(folder):
        (folder / "forward.so").touch()
        tries.append(folder)
        if len(tries) == 1:
            shutil.rmtree(cache.root)
            folder.mkdir(parents=True)
            if ending == "fails":
                raise orchestrator.CompileError("g++: no such file")
        (folder / "backward.so").touch()
        return {}

    entry = once.publish(cache, digest("a"), "x86-64", Timer(cache), build)
    assert (len(tries), sorted(cache.entry(entry.key).files)) == (2, ["backward.so", "forward.so"])


def test_a_stopped_holder_is_named_and_passed_and_harms_nothing_when_resumed(orchestrate):
    holder, waiter = start(ASK), start(ASK, ORCHESTRATE_LOCK_TIMEOUT="1.5")
    release(holder)
    wait_until(lambda: orchestrate.events("trace"))
    holder.send_signal(signal.SIGSTOP)
    release(waiter)
    output, errors = waiter.communicate()
    holder.send_signal(signal.SIGCONT)
    assert output == "compiled\n"
    assert finish(holder) in ("compiled", "loaded")  # It may have been stopped before it looked for the graph key.
    assert re.search(f"process {holder.pid}.*ORCHESTRATE_LOCK_TIMEOUT", errors)
    with torch.no_grad():
        assert statuses(checked(mlp(), torch.randn(2, 4))) == ["loaded"]


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("entries/*/*.so", lambda content: content[: len(content) // 2]),
        ("entries/*/*.so", lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]),
        ("entries/*/*.so", None),
        ("entries/*/entry.json", lambda content: b""),
        ("buckets/*/*/*/*", lambda content: content.replace(b"linear", b"LINEAR")),
    ],
    ids=["truncated", "flipped", "removed", "emptied", "recording"],
)
def test_damage_is_a_miss_with_a_reason_and_is_mended_once(inference, pattern, damage):
    model, x = mlp(), torch.randn(2, 4)
    checked(model, x).close()
    (path,) = Cache().home.glob(pattern)
    content = path.read_bytes()
    path.unlink()
    if damage:
        path.write_bytes(damage(content))
    first, second = (checked(model, x).outcomes[0] for _ in range(2))
    if pattern.startswith("entries"):
        assert (first.status, path.name in first.reason) == ("compiled", True)
    assert second.status == "loaded"
    assert len(inference.events("trace")) == 2


@pytest.mark.parametrize("method", ["scratch", "publish", "point"])
def test_a_full_disk_costs_only_the_entry(inference, monkeypatch, method):
    real = getattr(Cache, method)

    def full(cache, *args):
        if cache.root == inference.cache_dir:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(cache, *args)

    monkeypatch.setattr(Cache, method, full)
    assert statuses(checked(mlp(), torch.randn(2, 4))) == ["compiled"]
    assert [*Cache().buckets.glob("*/*/*/*")] == []


def test_a_loaded_executable_outlives_its_cache(inference):
    model, x = mlp(), torch.randn(2, 4)
    fast = orchestrator.compile(model)
    check(fast, model, x)
    subprocess.run([sys.executable, "-m", "orchestrator", "cache", "clear"], check=True, capture_output=True)
    model.load_state_dict(mlp().state_dict(), assign=True)
    check(fast, model, x)
    assert statuses(fast) == ["compiled"]
