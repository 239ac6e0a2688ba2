"""The template: a process that imports torch once, and forks a worker for each piece of work that it is sent.

A fork takes milliseconds where a new interpreter takes seconds. The template runs none of the user's own code, so
every worker starts clean. It imports the compiler only once a worker needs it.
"""

import contextlib
import gc
import io
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections import deque
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait

from orchestrator.cache.store import Cache
from orchestrator.errors import Error
from orchestrator.job import Reply, Work

from . import libraries, lifeline, pages
from .worker import COMPILER, DUMP_SIGNAL, Context, NeedsCompiler, work_on

_TICK = 0.25
"""Seconds between checks for workers that are out of time, or dead with their channel held open by a child."""
_HEAD_START = 0.1
"""Seconds in which the first worker of a source may name a library, before others are forked that would import it."""
_LONG_RUN = 20
"""After this many workers, the rest are likely to repay the tenths of a second that `pages.gather` takes."""
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


@dataclass
class _Worker:
    index: int
    work: Work
    pid: int
    channel: Connection
    anchor: Connection
    """The other end of its lifeline."""
    dump: io.FileIO
    """A pipe for its traceback, should it crash or hang."""
    deadline: float
    ending: Reply | NeedsCompiler | None = None

    def close(self) -> None:
        self.channel.close()
        self.anchor.close()
        self.dump.close()


class _Template:
    def __init__(self, coordinator: Connection, share: bool, preload: bool) -> None:
        self._coordinator = coordinator
        self._share = share
        self._with_compiler = preload
        self._waiting: deque[tuple[int, Work]] = deque()
        self._workers: list[_Worker] = []
        self._exiting: list[int] = []
        """The ids of workers that have finished and are not reaped yet."""
        self._sources: set[str] = set()
        self._targets: set[str] = set()
        self._scout: _Worker | None = None
        self._started = 0

    def serve(self) -> None:
        """Serve until killed. Messages come before forks, so that a worker inherits all that was asked for so far."""
        while True:
            patience = _TICK if not self._waiting else _HEAD_START if self._scout else 0
            ready = wait([self._coordinator, *(worker.channel for worker in self._workers)], patience)
            if self._coordinator in ready:
                self._waiting.append(self._coordinator.recv())
            for worker in self._workers.copy():
                if worker.channel in ready:
                    self._hear(worker)
                elif _has_exited(worker) and not worker.channel.poll():
                    self._finish(worker)
                elif time.monotonic() > worker.deadline and not worker.channel.poll():
                    self._time_out(worker)
            self._exiting = [pid for pid in self._exiting if not os.waitpid(pid, os.WNOHANG)[0]]
            if self._waiting and not ready:
                self._start(*self._waiting.popleft())

    def _start(self, index: int, work: Work) -> None:
        self._prepare_for(work)
        ours, theirs = Pipe(duplex=False)
        line, anchor = Pipe(duplex=False)
        dump, its_dump = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # A full pipe must not hold up a crash.
        pid = os.fork()
        if pid == 0:
            try:
                for inherited in (self._coordinator, ours, anchor):
                    inherited.close()
                for sibling in self._workers:
                    sibling.close()
                lifeline.tie(line.fileno())
                work_on(work, Context(theirs), its_dump)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()
        line.close()
        os.close(its_dump)
        worker = _Worker(index, work, pid, ours, anchor, io.FileIO(dump), time.monotonic() + work.job.timeout)
        self._workers.append(worker)
        self._scout = worker if self._share and work.job.source not in self._sources else None
        self._sources.add(work.job.source)
        self._coordinator.send((index, "building the model"))

    def _prepare_for(self, work: Work) -> None:
        """Import what the worker will need. The C++ headers start first, so that they build meanwhile."""
        if self._with_compiler and work.job.target not in self._targets:
            self._targets.add(work.job.target)
            compiler = import_module(COMPILER)
            with contextlib.suppress(Error, OSError):  # The worker meets the same fault, and reports it for its job.
                compiler.warm_up(Cache(), work.job.target)
            compiler.preload()
        pkgutil.resolve_name(work.task)
        gc.freeze()  # A collection in a worker would otherwise copy every page that holds an object.
        self._started += 1
        if self._started == _LONG_RUN:
            pages.gather()

    def _hear(self, worker: _Worker) -> None:
        try:
            message = worker.channel.recv()
        except EOFError, OSError:
            self._finish(worker)
            return
        if isinstance(message, libraries.Import):
            if self._share:
                libraries.share(message)
        elif isinstance(message, str):
            self._coordinator.send((worker.index, message))
        else:
            worker.ending = message
            self._finish(worker)

    def _time_out(self, worker: _Worker) -> None:
        os.kill(worker.pid, DUMP_SIGNAL)
        time.sleep(_TICK)
        problem = f"timed out after {worker.work.job.timeout:g} s; see the job's timeout"
        worker.ending = Reply(error=_with_dump(problem, worker))
        self._finish(worker)

    def _finish(self, worker: _Worker) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)  # Before it is reaped, while the number is still its own.
        if ending := worker.ending:
            # Freeing a worker's memory takes a third as long as a cached job, and no other job should wait for that.
            self._exiting.append(worker.pid)
        else:
            ending = _death(worker, os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1]))
        self._workers.remove(worker)
        worker.close()
        if worker is self._scout:
            self._scout = None
        if isinstance(ending, NeedsCompiler):
            self._with_compiler = True
            self._waiting.append((worker.index, worker.work))
        else:
            self._coordinator.send((worker.index, ending))


def _has_exited(worker: _Worker) -> bool:
    return os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _death(worker: _Worker, status: int) -> Reply:
    if status >= 0:
        return Reply(error=f"the worker exited with status {status} before it had finished")
    problem = f"the worker was ended by signal {-status} ({signal.strsignal(-status)})"
    if -status == signal.SIGKILL:
        problem += "; if memory ran out, lower --procs"
    return Reply(error=_with_dump(problem, worker), killed=-status in _FROM_OUTSIDE)


def _with_dump(problem: str, worker: _Worker) -> str:
    dump = (worker.dump.read() or b"").decode(errors="replace")
    return f"{problem}\n{dump.partition('Extension modules:')[0]}".rstrip()


def main(channel: str, line: str, *flags: str) -> None:
    gc.disable()  # This process does little but import, and collections would take a fifth of that time.
    lifeline.tie(int(line))
    for descriptor in (channel, line):
        os.set_inheritable(int(descriptor), False)
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(line_buffering=True)  # So that a crash loses no line, and a fork repeats none.
    _Template(Connection(int(channel)), share="--share" in flags, preload="--preload" in flags).serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
