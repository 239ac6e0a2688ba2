"""The pool on real processes: what a worker inherits, how it fails, and that none is left."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

from orchestrator import Job, UsageError
from orchestrator.coordinator import capacity, pool
from orchestrator.coordinator.backlog import Backlog
from orchestrator.coordinator.jobs import expand, given
from orchestrator.timing.summary import result

pytestmark = pytest.mark.usefixtures("orchestrate")

FUNCTIONS = """
import ctypes, os, pathlib, re, signal, subprocess, sys, time

def fine(): return "fine"
def raises(): raise ValueError("no such size")
def exits(): sys.exit(3)
def vanishes(): os._exit(0)
def segfaults(): ctypes.string_at(0)
def hangs(): re.match("(a+)+b", "a" * 99)
def stops(): os.kill(os.getpid(), signal.SIGSTOP)
def exhausts(): bytearray(1 << 60)

def killed(times):
    with open(f"tries-{times}", "a") as tries:
        tries.write("x")
    if os.path.getsize(f"tries-{times}") <= times:
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"

def kills_template():
    if not os.path.exists("killed"):
        pathlib.Path("killed").touch()
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)
    return "survived"

def forks_and_crashes():
    if (child := os.fork()) == 0:
        time.sleep(60)
    pathlib.Path("child").write_text(str(child))
    os._exit(7)

def starts_a_child():
    child = subprocess.Popen(["sleep", "60"])
    pathlib.Path(f"pids-{os.environ['RANK']}").write_text(f"{os.getppid()} {os.getpid()} {child.pid}\\n")
    hangs()

def meets(others):
    pathlib.Path(f"here-{os.environ['RANK']}").touch()
    while len(list(pathlib.Path().glob("here-*"))) <= others:
        time.sleep(0.01)
    return [os.environ[name] for name in ("RANK", "WORLD_SIZE", "ORCHESTRATE_JOB", "ORCHESTRATE_RUN")]

def span():
    start = time.monotonic()
    time.sleep(0.05)
    return start, time.monotonic()

def uses(library):
    os.environ["FLAVOUR"] = "mint"
    module = __import__(library)
    module.callers.append(os.getpid())
    return module.facts | {"inherited": module.importer != os.getpid(), "callers": len(module.callers)}

def compiles(model, meet):
    from orchestrator.cache.store import Cache
    from support import caching

    def building():
        pathlib.Path(f"building-{model}").touch()
        while len(list(pathlib.Path().glob("building-*"))) < meet:
            time.sleep(0.01)

    with open("starts", "a") as starts:
        print(os.environ["ORCHESTRATE_JOB"], file=starts)
    return caching.acquire(Cache(), model, building)

def flavour(): return os.environ.get("FLAVOUR")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "f.py").write_text(FUNCTIONS)
    monkeypatch.chdir(tmp_path)


def run(*jobs, procs=2):
    return pool.run(expand(given(jobs), "support.pool_tasks:call"), procs=procs)


def install(folder, monkeypatch, facts):
    """A module `lib` in `folder`, which evaluates `facts` as it is imported."""
    Path(folder).mkdir()
    Path(folder, "lib.py").write_text(f"import os\nimporter = os.getpid()\ncallers = []\nfacts = {facts}\n")
    monkeypatch.syspath_prepend(Path(folder).absolute())


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except FileNotFoundError, ProcessLookupError:
        return True


def test_a_fault_fails_only_its_own_job():
    expected = [
        (Job("f.py:raises"), ["ValueError: no such size\nTraceback", "in raises"]),
        (Job("f.py:exits"), ["SystemExit: 3\nTraceback", "in exits"]),
        (Job("f.py:vanishes"), ["exited with status 0"]),
        (Job("f.py:segfaults"), ["Segmentation fault", "in segfaults"]),
        (Job("f.py:hangs", timeout=1), ["timed out after 1 s", "in hangs"]),
        (Job("f.py:stops", timeout=1), ["timed out after 1 s"]),
        (Job("f.py:exhausts"), ["MemoryError\nTraceback", "in exhausts"]),
    ]
    *failed, last = run(*(job for job, _ in expected), "f.py:fine")
    for reply, (_, phrases) in zip(failed, expected, strict=True):
        assert all(phrase in reply.error for phrase in phrases), reply.error
    assert last.value == "fine"


def test_a_worker_killed_from_outside_is_tried_once_more():
    once, always = run(Job("f.py:killed", matrix={"times": [1, 9]}))
    assert once.value == "survived"
    assert "signal 9" in always.error and "memory" in always.error
    assert Path("tries-9").read_text() == "xx"


def test_a_killed_template_is_replaced():
    assert [reply.value for reply in run("f.py:kills_template", "f.py:fine")] == ["survived", "fine"]


def test_a_crash_is_noticed_while_a_forked_child_lives_on():
    (reply,) = run("f.py:forks_and_crashes")
    assert "status 7" in reply.error
    eventually(lambda: has_ended(Path("child").read_text()))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_coordinator(ending):
    program = """
        import signal
        from orchestrator import Job
        from orchestrator.coordinator import jobs, pool
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool.run(jobs.expand(jobs.given([Job("f.py:starts_a_child", ranks=2)]), "support.pool_tasks:call"), procs=2)
    """
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    files = [Path("pids-0"), Path("pids-1")]
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)], env=environment) as coordinator:
        try:
            eventually(lambda: all(file.exists() and file.read_text() for file in files))
        finally:
            coordinator.send_signal(ending)
    pids = {pid for file in files for pid in file.read_text().split()}
    assert len(pids) == 5
    eventually(lambda: all(map(has_ended, pids)))


def test_ranks_run_side_by_side_and_know_who_they_are():
    replies = run(Job("f.py:meets", name="m", params={"others": 2}, ranks=3, timeout=30), procs=3)
    assert [reply.value[:3] for reply in replies] == [[str(rank), "3", f"m rank {rank}"] for rank in range(3)]
    assert len({reply.value[3] for reply in replies}) == 1


def test_every_jobs_first_rank_starts_before_any_second():
    run(Job("f.py:compiles", name="m", params={"meet": 1}, matrix={"model": ["a", "b"]}, ranks=2), procs=1)
    assert Path("starts").read_text().splitlines() == [f"m[model={m}] rank {rank}" for rank in (0, 1) for m in "ab"]


def test_equal_jobs_leave_their_slots_to_distinct_ones(orchestrate):
    """No build ends until all three have begun, so workers that waited for `a` in their slots would wait for ever."""
    models = "aaaabbbc"
    jobs = [Job("f.py:compiles", str(n), {"model": m, "meet": 3}, timeout=60) for n, m in enumerate(models)]
    statuses = Counter((model, reply.value) for model, reply in zip(models, run(*jobs, procs=3), strict=True))
    assert statuses == {("a", "loaded"): 3, ("b", "loaded"): 2} | {(model, "compiled"): 1 for model in "abc"}
    assert max(Counter(Path("starts").read_text().split()).values()) == 2
    assert len(orchestrate.events("outcome")) == len(models)
    asides = [event for event in orchestrate.events("lock_wait") if result(event) == "stepped aside"]
    assert len(asides) == len(Path("starts").read_text().split()) - len(models)


@for_all(ranks=st.lists(st.integers(1, 4), min_size=1, max_size=5), procs=st.integers(1, 6))
def test_work_steps_aside_at_most_once_and_only_when_slots_are_short(ranks, procs):
    work = expand([Job("m:f", ranks=count) for count in ranks], "task")
    backlog, running, starts = Backlog(dict(enumerate(work))), [], Counter()
    while backlog or running:
        while backlog and len(running) < procs:
            running.append(backlog.take(procs - len(running)))
        index, piece = running.pop(0)
        starts[index] += 1
        if piece.may_step_aside:
            backlog.postpone(index)
    assert sorted(starts) == [*range(len(work))]
    assert max(starts.values()) == (2 if len(work) > procs else 1)


def test_no_more_than_procs_run_at_once():
    spans = [reply.value for reply in run(Job("f.py:span", ranks=8), procs=2)]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= 2


def test_a_thousand_jobs():
    assert [reply.value for reply in run(Job("f.py:fine", ranks=1000), procs=4)] == ["fine"] * 1000


def test_a_library_is_imported_once_with_what_the_job_had_set(monkeypatch):
    install("site-packages", monkeypatch, "{'flavour': os.environ.get('FLAVOUR')}")
    *users, other = run(Job("f.py:uses", params={"library": "lib"}, ranks=3), "f.py:flavour", procs=1)
    assert [reply.value for reply in users] == [
        {"flavour": "mint", "inherited": inherited, "callers": 1} for inherited in (False, True, True)
    ]
    assert other == (None, None, False)


@pytest.mark.parametrize("folder_name", ["src", "site-packages"])
def test_a_module_that_reads_the_rank_as_it_is_imported_sees_its_own(monkeypatch, folder_name):
    install(folder_name, monkeypatch, "{'rank': os.getenv('RANK')}")
    replies = run(Job("f.py:uses", params={"library": "lib"}, ranks=3), procs=1)
    assert [reply.value for reply in replies] == [{"rank": rank, "inherited": False, "callers": 1} for rank in "012"]


@pytest.mark.parametrize(("use", "inherited"), [("cuInit(0)", [False] * 3), ("cuInit", [False, True, True])])
def test_a_library_that_starts_cuda_as_it_is_imported_is_not_shared(monkeypatch, use, inherited):
    driver = (
        "static int up; int cuInit(int f) { up = 1; return 0; } int cuDeviceGetCount(int* n) { return up ? 0 : 3; }"
    )
    build = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", "driver.so"]
    subprocess.run(build, input=driver, text=True, check=True)
    install("site-packages", monkeypatch, f"{{'used': bool(__import__('ctypes').CDLL('./driver.so').{use})}}")
    replies = run(Job("f.py:uses", params={"library": "lib"}, ranks=3), procs=1)
    assert [reply.value["inherited"] for reply in replies] == inherited


def test_a_library_that_crashes_as_it_is_imported_fails_only_its_job(monkeypatch):
    install("site-packages", monkeypatch, "os._exit(5)")
    crashed, other = run(Job("f.py:uses", params={"library": "lib"}), "f.py:fine")
    assert "status 5" in crashed.error
    assert other.value == "fine"


@pytest.mark.parametrize("procs", [0, -1, 1.5, "2"])
def test_procs_must_be_a_count(procs):
    with pytest.raises(UsageError, match="procs"):
        run("f.py:fine", procs=procs)


GIB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "files", "procs"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": 6 * GIB}, 4),
        ("0::/", {"memory.max": GIB // 2}, 1),
        ("3:cpu,cpuacct:/box", {"cpu,cpuacct/cpu.cfs_quota_us": 200000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
        ("4:memory:/box", {"memory/box/memory.limit_in_bytes": 3 * GIB}, 2),
        ("0::/", {"../proc/meminfo": f"MemAvailable: {9 << 20} kB"}, 6),
    ],
)
def test_default_procs_on_16_cores(membership, files, procs):
    machine = {"../proc/meminfo": f"MemAvailable: {64 << 20} kB", "../proc/self/cgroup": membership}
    for name, content in (machine | files).items():
        path = Path(os.path.normpath(f"cgroup/{name}"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    assert capacity.procs_within(16, Path("proc"), Path("cgroup")) == procs
