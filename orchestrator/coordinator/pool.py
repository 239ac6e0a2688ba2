"""Scheduling work on local processes.

The coordinator starts one template process, which imports torch and forks a fresh worker for each piece of work.
It sends `(index, Work)`, and hears `(index, stage)` any number of times and then `(index, Reply)`.
"""

import codecs
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NamedTuple

from .. import settings
from ..cache.store import Cache
from ..errors import UsageError
from ..job import STEPPED_ASIDE, Reply, Work
from .backlog import Backlog
from .capacity import default_procs


class Observer:
    """Hears how a run goes. This one passes on what the workers print, to stderr, and ignores the rest."""

    def stage(self, index: int, stage: str) -> None:
        """The work at `index` has begun `stage`, a few words for people."""

    def postponed(self, index: int) -> None:
        """The work at `index` has given up its slot, and will start again."""

    def finished(self, index: int, reply: Reply) -> None:
        """The work at `index` has ended, and will not be tried again."""

    def printed(self, text: str) -> None:
        """The workers wrote `text` to stdout or stderr."""
        print(text, end="", file=sys.stderr, flush=True)


class _Template(NamedTuple):
    channel: Connection
    output: int
    """The pipe that it and its workers have for stdout and stderr."""


def run(
    work: Sequence[Work],
    *,
    procs: int | None = None,
    cache_dir: settings.PathLike | None = None,
    preload: bool = False,
    observer: Observer | None = None,
) -> list[Reply]:
    """Do each piece of work in a process of its own, `procs` at a time. A failure is a reply like any other.

    `preload` imports the compiler before the first worker starts, rather than when one asks for it. No process
    outlives this call, however it ends.
    """
    procs = default_procs() if procs is None else checked_procs(procs)
    with contextlib.closing(Pool(environment(cache_dir), preload, observer or Observer())) as pool:
        return pool.run(work, procs)


def checked_procs(procs: int) -> int:
    if not isinstance(procs, int) or procs < 1:
        raise UsageError(f"procs is {procs!r}; expected a whole number, 1 or more")
    return procs


class Pool:
    """Keeps its template from one `run` to the next, until `close`. A later `run` starts another."""

    def __init__(self, environment: dict[str, str], preload: bool, observer: Observer) -> None:
        self._environment = environment
        self._preload = preload
        self._observer = observer
        self._template: _Template | None = None
        self._cleanup = contextlib.ExitStack()

    def run(self, work: Sequence[Work], procs: int) -> list[Reply]:
        replies: dict[int, Reply] = {}
        # A library that a template imports for its workers can end it, so the second template imports none.
        for share in (True, False):
            if left := {index: piece for index, piece in enumerate(work) if index not in replies}:
                with contextlib.suppress(_TemplateEnded), self._running(share) as template:
                    for index, reply in _schedule(template, left, procs, self._observer):
                        replies[index] = reply
                        self._observer.finished(index, reply)
        lost = Reply(error="the process that starts the workers ended twice; see what it printed", killed=True)
        return [replies.get(index, lost) for index in range(len(work))]

    def close(self) -> None:
        self._template = None
        self._cleanup.close()

    @contextlib.contextmanager
    def _running(self, share: bool) -> Iterator[_Template]:
        try:
            if not self._template:
                flags = ["--share"] * share + ["--preload"] * self._preload
                self._template = self._cleanup.enter_context(_template(flags, self._environment, self._observer))
            yield self._template
        except BaseException:
            self.close()
            raise


class _TemplateEnded(Exception):
    pass


def _schedule(
    template: _Template, work: dict[int, Work], procs: int, observer: Observer
) -> Iterator[tuple[int, Reply]]:
    backlog = Backlog(work)
    retried: set[int] = set()
    running = 0
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    while backlog or running:
        try:
            while backlog and running < procs:
                template.channel.send(backlog.take(free_slots=procs - running))
                running += 1
            ready = wait([template.output, template.channel])
            heard = template.channel.recv() if template.channel in ready else None
        except EOFError, OSError:
            raise _TemplateEnded from None
        if template.output in ready:
            observer.printed(decode(os.read(template.output, 1 << 16)))
        match heard:
            case (index, str(stage)):
                observer.stage(index, stage)
            case (index, Reply(killed=True)) if index not in retried:
                running -= 1
                retried.add(index)
                backlog.postpone(index)  # Last, when the others are less likely to want the memory.
                observer.stage(index, "killed; will try again")
            # Work that came with leave to step aside is part of a run on Ray, whose driver will start it again.
            case (index, reply) if reply == STEPPED_ASIDE and not work[index].may_step_aside:
                running -= 1
                backlog.postpone(index)
                observer.postponed(index)
            case (index, reply):
                running -= 1
                yield index, reply


@contextlib.contextmanager
def _template(flags: list[str], environment: dict[str, str], observer: Observer) -> Iterator[_Template]:
    ours, theirs = Pipe()
    lifeline, anchor = Pipe(duplex=False)
    with ours, anchor:
        with theirs, lifeline:
            descriptors = (theirs.fileno(), lifeline.fileno())
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "orchestrator.workers.process.template", *map(str, descriptors), *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                env=environment,
                process_group=0,  # Ctrl-C reaches the coordinator alone, which then ends the rest.
            )
        with process:
            assert process.stdout
            try:
                yield _Template(ours, process.stdout.fileno())
            finally:
                os.killpg(process.pid, signal.SIGKILL)  # Its workers' lifelines take them with it.
                process.wait()
            os.set_blocking(process.stdout.fileno(), False)
            observer.printed((process.stdout.read() or b"").decode(errors="replace"))


def environment(cache_dir: settings.PathLike | None) -> dict[str, str]:
    """The workers' environment, for a new run."""
    # A wrong setting is refused once, here, and not by every worker.
    cache = Cache(cache_dir)
    settings.log_level()
    settings.lock_timeout()
    variables = os.environ | {
        "ORCHESTRATE_RUN": os.urandom(8).hex(),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        # Neither a pool of OpenMP or BLAS threads nor CUDA, once started, works in a forked child.
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    # A worker pays a fault for each page of its weights. With this torch asks for huge ones, where Linux has them.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        variables.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if cache_dir or settings.environment("CACHE_DIR"):  # The default cache stays unnamed, and so private.
        variables["ORCHESTRATE_CACHE_DIR"] = str(cache.root)
    return variables
