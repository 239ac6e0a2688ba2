"""Kill and stop workers at random while they compile, load, call, damage, prune and clear one temporary cache.

    python -m scripts.soak --faults 200 --seed 0

The workers call whole models, split models and models that are built in the background, and run pools of jobs.
It fails on a wrong result, an error, a crash, a cache that stops making progress, or a process that outlives its
worker. The seed fixes the faults and each worker's choices, though not how they interleave.
"""

import argparse
import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from torch import Tensor, nn

import orchestrator
from orchestrator.cache import upkeep
from orchestrator.cache.store import Cache

from .processes import command_line, descendants, send

_MODELS = 6
_LOCK_TIMEOUT = 3
_LONGEST_STOP = 5
"""More than the lock's time-out, so that some waiters build beside a holder that then resumes."""
_BURST = 10
"""After this many faults, the workers get to finish a compile. They might otherwise never live long enough."""
_LONG_BURST = 50
"""After this many, a background build gets to finish too."""
_PATIENCE = 180
_BACKGROUND_PATIENCE = 900
"""A background build starts a new interpreter, so it needs five times the CPU of the other workers' compiles."""
_GRACE = 3
"""Seconds in which the children of a killed worker must have been killed too."""
_PR_SET_CHILD_SUBREAPER = 36

Role = Callable[[random.Random, Path], str]
"""Does one thing, and names what it did. The folder is for the soak's own files."""


class Failure(Exception):
    pass


class Scaled(nn.Module):
    """All factors share a recipe, so one's executable fits another's call, and gives the wrong numbers."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.linear, self.factor = nn.Linear(8, 8), factor

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x).tanh() * (self.factor + 2)


def example(factor: int) -> tuple[nn.Module, tuple[Tensor]]:
    return Scaled(factor).eval(), (torch.randn(2 + factor % 2, 8),)


class Branching(nn.Module):
    """It branches on a value, so it runs plainly. Its children share their executables with the whole models."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.high, self.low = Scaled(factor), Scaled(_partner(factor))

    def forward(self, x: Tensor) -> Tensor:
        return self.high(x) if x.sum() > 0 else self.low(x)


def split_example(factor: int) -> tuple[nn.Module, tuple[Tensor]]:
    return Branching(factor).eval(), example(factor)[1]


def _partner(factor: int) -> int:
    """Another factor whose example has the same shape."""
    return (factor + 2) % _MODELS


def _call(rng: random.Random, folder: Path) -> str:
    factor = rng.randrange(_MODELS)
    model, args = example(factor)
    with _reading(folder, factor), torch.no_grad(), orchestrator.compile(model) as fast:
        for _ in range(3):
            torch.testing.assert_close(fast(*args), model(*args))
            time.sleep(rng.uniform(0, 0.03))  # Long enough for the entry to go while it is in use.
    [outcome] = fast.outcomes
    if rng.random() < 0.03:
        with contextlib.suppress(OSError), _guarding(folder, factor, fcntl.LOCK_EX | fcntl.LOCK_NB):
            _damage(Path(outcome.path), rng)
            return "damaged"
    return outcome.status


def _call_split(rng: random.Random, folder: Path) -> str:
    factor = rng.randrange(_MODELS)
    model, (x,) = split_example(factor)
    with _reading(folder, factor, _partner(factor)), torch.no_grad(), orchestrator.compile(model) as fast:
        for sign in (1, -1, 1, -1):
            torch.testing.assert_close(fast(sign * x), model(sign * x))
            time.sleep(rng.uniform(0, 0.03))
    if len({outcome.key for outcome in fast.outcomes}) != 2:
        raise Failure(f"a split model's two children should have an executable each, and it has {fast.outcomes}")
    return "split compiled" if any(outcome.status == "compiled" for outcome in fast.outcomes) else "split loaded"


def _call_in_background(rng: random.Random, folder: Path) -> str:
    """Go on calling until the executable has taken over from the plain model. No other role builds this one."""
    model, args = example(_MODELS + rng.randrange(_MODELS))
    deadline, calls = time.monotonic() + _BACKGROUND_PATIENCE, 0
    with torch.no_grad(), orchestrator.compile(model, on_miss="eager") as fast:
        while not fast.outcomes:
            if (folder / "end").exists():
                return "background unfinished"
            if time.monotonic() > deadline:
                raise Failure("a background build never took over")
            torch.testing.assert_close(fast(*args), model(*args))
            calls += 1
            if calls % 10 == 0:
                _hurry_the_builder()
            time.sleep(0.1)
    return "background built" if calls > 1 else "background loaded"


def _hurry_the_builder() -> None:
    """At its own low priority it would hardly ever finish beside the other workers. Only root may raise that."""
    for pid in descendants(os.getpid()):
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, pid, os.nice(0))


def _coordinate(rng: random.Random, folder: Path) -> str:
    factor = rng.randrange(_MODELS)
    factory = rng.choice(["example", "split_example"])
    job = orchestrator.Job(f"scripts.soak:{factory}", params={"factor": factor}, ranks=3)
    with _reading(folder, factor, _partner(factor)):
        if errors := [result.error for result in orchestrator.compile_all([job], procs=2) if result.error]:
            raise Failure(errors[0])
    return "pool runs"


def _tidy(rng: random.Random, folder: Path) -> str:
    time.sleep(rng.uniform(0, 0.3))
    if rng.random() < 0.005:
        upkeep.clear(Cache())
        return "cleared"
    upkeep.prune(Cache(), cap=10**10, unused_for=rng.expovariate(0.01))
    return "pruned"


def _damage(library: Path, rng: random.Random) -> None:
    """Truncate it, or put another model's in its place. It gets a new file, since processes have the old one mapped."""
    content = rng.choice([library, *library.parents[1].glob("*/*.so")]).read_bytes()
    Cache().write(library, content[: len(content) // 2] if rng.random() < 0.5 else content)


@contextlib.contextmanager
def _guarding(folder: Path, factor: int, kind: int) -> Iterator[None]:
    """Keeps damage from falling between a reader's checksum and its opening of the file, where none can be noticed."""
    with (folder / f"guard-{factor}").open("w") as file:
        fcntl.flock(file, kind)
        yield


@contextlib.contextmanager
def _reading(folder: Path, *factors: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for factor in factors:
            stack.enter_context(_guarding(folder, factor, fcntl.LOCK_SH))
        yield


def _work(role: Role, seed: int, folder: Path) -> None:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    parent = os.getppid()
    with (folder / "tally").open("a", buffering=1) as tally:
        while not (folder / "end").exists() and os.getppid() == parent:
            tally.write(role(rng, folder) + "\n")


class _Soak:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder = folder
        self._rng = random.Random(seed)
        self._faults = Counter[str]()
        self._stopped: dict[int, float] = {}
        """When to resume each."""
        self._earlier = {*descendants(os.getpid())}
        """On Python 3.14 a compile starts the resource tracker, which lives as long as this process."""
        (folder / "tally").touch()
        self._roles: list[Role] = [_call, _call, _call_split, _call_in_background, _tidy, _coordinate]
        self._workers = [self._start(role) for role in self._roles]

    def run(self, faults: int) -> Counter[str]:
        for fault in range(1, faults + 1):
            if fault % _BURST == 1:
                self._await_a_compile()
            self._pause(self._rng.uniform(0, 1))
            self._strike()
            if fault % _LONG_BURST == 0:
                self._await_one_more(["background built"], _BACKGROUND_PATIENCE, "no background build finishes")
        self._await_a_compile()
        (self._folder / "end").touch()
        self._wait(lambda: not any(w.is_alive() for w in self._workers), _PATIENCE, "a worker does not finish")
        self._wait(lambda: self._earlier.issuperset(_living()), _GRACE, "a process is left")
        self._wait(
            lambda: self._earlier.issuperset(descendants(os.getpid())), _PATIENCE, "a killed process does not end"
        )
        upkeep.clear(cache := Cache())
        if left := [path for path in cache.root.rglob("*") if path.is_file()]:
            raise Failure(f"clearing the cache left {left}")
        if left := [*(self._folder / "temporary").glob("orchestrate-*")]:
            raise Failure(f"killed workers left {left}")
        return self._faults + self._tally()

    def _start(self, role: Role) -> BaseProcess:
        arguments = role, self._rng.getrandbits(32), self._folder
        worker = multiprocessing.get_context("fork").Process(target=_work, args=arguments, name=role.__name__)
        worker.start()
        return worker

    def _strike(self) -> None:
        # A pool and a background build take seconds to start, and need the time to get anywhere.
        chances = [0.3 if role in (_coordinate, _call_in_background) else 1 for role in self._roles]
        [index] = self._rng.choices(range(len(self._roles)), chances)
        victim = self._workers[index]
        assert victim.pid
        if self._rng.random() < 0.5:
            send(signal.SIGSTOP, [victim.pid])
            self._stopped[victim.pid] = time.monotonic() + self._rng.uniform(0, _LONGEST_STOP)
            self._faults["stops"] += 1
            return
        children = set(descendants(victim.pid))
        victim.kill()
        victim.join()
        self._stopped.pop(victim.pid, None)
        self._faults["kills"] += 1
        self._faults["kills with children"] += bool(children)
        self._workers[index] = self._start(self._roles[index])
        self._wait(lambda: children.isdisjoint(_living()), _GRACE, "a killed worker's child lives on")

    def _await_a_compile(self) -> None:
        self._await_one_more(["compiled", "split compiled"], _PATIENCE, "nothing is compiled any more")

    def _await_one_more(self, deeds: list[str], seconds: float, problem: str) -> None:
        def count() -> int:
            return sum(map(self._tally().__getitem__, deeds))

        before = count()
        self._wait(lambda: count() > before, seconds, problem)

    def _wait(self, is_done: Callable[[], bool], seconds: float, problem: str) -> None:
        deadline = time.monotonic() + seconds
        while not is_done():
            if time.monotonic() > deadline:
                raise Failure(f"{problem}; still running:\n{_running()}")
            self._pause(0.05)
        self._pause(0)

    def _pause(self, seconds: float) -> None:
        """Sleep, then resume the workers that are due, and see that none has ended badly."""
        time.sleep(seconds)
        for pid in [pid for pid, due in self._stopped.items() if due <= time.monotonic()]:
            send(signal.SIGCONT, [pid])
            del self._stopped[pid]
        for worker in self._workers:
            if worker.exitcode:
                raise Failure(f"a {worker.name} worker ended with status {worker.exitcode}, after {self._faults}")

    def _tally(self) -> Counter[str]:
        return Counter((self._folder / "tally").read_text().splitlines())


def _living() -> list[int]:
    """This process's descendants, less those that are dying. On a busy machine a background build takes seconds to."""

    def is_dying(pid: int) -> bool:
        with contextlib.suppress(OSError):
            pending = Path(f"/proc/{pid}/status").read_text().partition("SigPnd:")[2].split()[0]
            return bool(int(pending, 16) >> (signal.SIGKILL - 1) & 1) or not command_line(pid)
        return True

    return [pid for pid in descendants(os.getpid()) if not is_dying(pid)]


def _running() -> str:
    return "\n".join(f"{pid}: {os.fsdecode(command_line(pid))[:200]}" for pid in descendants(os.getpid()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay among this process's descendants.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="orchestrate-soak-") as folder:
        for name in [name for name in os.environ if name.startswith("ORCHESTRATE_")]:
            del os.environ[name]
        os.environ.update(ORCHESTRATE_CACHE_DIR=f"{folder}/cache", ORCHESTRATE_LOCK_TIMEOUT=str(_LOCK_TIMEOUT))
        os.environ["TMPDIR"] = tempfile.tempdir = f"{folder}/temporary"
        Path(tempfile.tempdir).mkdir()
        os.environ["ORCHESTRATE_LOG"] = "error"  # Long waits and damage are warnings, and expected.
        try:
            # The workers inherit the compiler's imports, and do not each begin by building the headers.
            _call(random.Random(0), Path(folder))
            counts = _Soak(Path(folder), arguments.seed).run(arguments.faults)
        except Failure as failure:
            sys.exit(f"the soak failed, with seed {arguments.seed}: {failure}")
        finally:
            send(signal.SIGKILL, descendants(os.getpid()))
    print(", ".join(f"{count} {name}" for name, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
