"""Entries of known bytes, so that the cache and its locks can be tested without torch or a compiler."""

import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from orchestrator.cache import once
from orchestrator.cache.remote import Remote
from orchestrator.cache.store import Cache, Entry, digest, seal_entry
from orchestrator.errors import Damaged
from orchestrator.timing.log import Timer

NOBODY = 65534
TARGET = "x86-64-v3"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def key_of(model: str) -> str:
    return digest(["key", model])


def bucket_of(model: str) -> str:
    return "/".join(digest([level, model]) for level in ("family", "recipe", "shapes"))


def library_of(model: str, size: int = 10_000) -> bytes:
    return random.Random(model).randbytes(size)


def write_files(folder: Path, model: str, size: int = 10_000) -> None:
    (folder / "model.so").write_bytes(library_of(model, size))
    (folder / "model.json").write_text("{}")


def read_library(entry: Entry) -> bytes:
    return (entry.folder / "model.so").read_bytes()


def build(folder: Path, model: str, size: int = 10_000, **details: object) -> None:
    write_files(folder, model, size)
    seal_entry(folder, key_of(model), TARGET, 12.5, details)


def add(cache: Cache, model: str, size: int = 10_000, **details: object) -> Entry:
    with cache.scratch() as scratch:
        build(scratch, model, size, **details)
        entry = cache.publish(scratch)
    cache.point(bucket_of(model), entry, {"recording": model})
    return entry


def find(cache: Cache, model: str, remote: Remote | None = None) -> bytes | None:
    """The library that a lookup leads to."""
    if remote:
        remote.pull_pointers(bucket_of(model))
    for pointer in cache.pointers(bucket_of(model)):
        with contextlib.suppress(Damaged), cache.using(pointer.key):
            assert pointer.read() == {"recording": model}
            if entry := cache.entry(pointer.key) or (remote and remote.pull_entry(pointer.key)):
                with contextlib.suppress(OSError):
                    return read_library(entry)
    return None


def acquire(cache: Cache, model: str, building: Callable[[], object] = object, remote: Remote | None = None) -> str:
    """Find the model's library, or have `cache.once` build it. `building` is called in the middle of a build."""
    timer, libraries = Timer(cache, model), []

    def write(folder):
        building()
        write_files(folder, model)
        return {}

    def build():
        timer.key = key_of(model)
        entry = once.publish(cache, timer.key, TARGET, timer, write, lambda made: libraries.append(read_library(made)))
        once.point(cache, remote, bucket_of(model), entry, {"recording": model})
        return libraries[-1]

    def has_news():
        return bool(find(cache, model, remote))

    with timer.outcome() as facts:
        while not (library := find(cache, model, remote)):
            facts["cause"] = "empty"
            if library := once.in_turn(cache, remote, digest(model), timer, has_news, build):
                break
        timer.settle(facts, 12.5)
    assert library == library_of(model)
    return facts["status"]


@contextlib.contextmanager
def running(code: str) -> Iterator[subprocess.Popen[str]]:
    """A process that runs `code` with this module's names. It does not outlive the block."""
    source = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\nfrom support.caching import *\n"
    source += "from orchestrator.cache import lock, upkeep\nfrom orchestrator.cache.store import digest\n"
    command = [sys.executable, "-c", source + textwrap.dedent(code)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def run(code: str) -> str:
    with running(code) as process:
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0
        return output.strip()


def pause() -> None:
    """In a `running` process: say so, and wait for `resume`."""
    print("paused", flush=True)
    input()


def paused(process: subprocess.Popen[str]) -> None:
    assert process.stdout.readline() == "paused\n"


def resume(process: subprocess.Popen[str]) -> str:
    output, _ = process.communicate("\n", timeout=60)
    assert process.returncode == 0
    return output.strip()


def crowd(count: int, work: Callable[[int], object]) -> None:
    """In a `running` process: fork `count` others, which start `work` together."""
    context = multiprocessing.get_context("fork")
    gate = context.Barrier(count)
    members = [context.Process(target=lambda n=n: (gate.wait(), work(n))) for n in range(count)]
    for member in members:
        member.start()
    for member in members:
        member.join()
    assert [member.exitcode for member in members] == [0] * count


def become(user: int, group: int) -> None:
    os.setgroups([])
    os.setgid(group)
    os.setuid(user)


@contextlib.contextmanager
def public_folder() -> Iterator[Path]:
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def age(path: Path, seconds: float) -> None:
    then = time.time() - seconds
    for each in (path, *path.rglob("*")):
        os.utime(each, (then, then))


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def command(*arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", "orchestrator", *map(str, arguments)], capture_output=True, text=True)
