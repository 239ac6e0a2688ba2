"""One worker: a forked process that does one piece of work and exits."""

import contextlib
import faulthandler
import gc
import json
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from orchestrator import settings
from orchestrator.cache import waiting
from orchestrator.errors import Error, UsageError
from orchestrator.job import STEPPED_ASIDE, Reply, Work

from . import libraries

COMPILER = "orchestrator.compiler"
DUMP_SIGNAL = signal.SIGUSR2
"""Makes a worker write its traceback, whatever it is doing."""
# By default Python collects far more often, which slows a factory's imports and frees little in so short a life.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class NeedsCompiler:
    """Ends a worker that has missed, so that its work starts again in one that inherits the compiler's imports."""


class Context:
    """What a task has besides its work."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._process = os.getpid()
        self._sending = threading.Lock()

    def tell(self, message: str | libraries.Import | NeedsCompiler | Reply) -> None:
        """Send the template a message. A string is the stage that the work has reached, in a few words for people."""
        if os.getpid() == self._process:  # Not from a process that the factory forked.
            with self._sending:
                self._channel.send(message)

    def end(self, ending: Reply | NeedsCompiler) -> NoReturn:
        """Exit at once. An orderly exit takes longer than a cached job, and waits for the factory's threads."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        self.tell(ending)
        os._exit(0)


class _Tripwire:
    """A finder for `sys.meta_path`. The runtime imports the compiler exactly when it misses, before it locks."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def find_spec(self, name: str, *_: object) -> None:
        if name == COMPILER:
            self._context.end(NeedsCompiler())


def work_on(work: Work, context: Context, dump: int) -> NoReturn:
    """Do `work`, and tell how it ended. If the process crashes instead, its traceback goes to the file `dump`."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    faulthandler.enable(dump)
    faulthandler.register(DUMP_SIGNAL, dump)
    with contextlib.suppress(OSError):
        # When memory runs out, the kernel should take a worker and leave the processes that can report it.
        Path("/proc/self/oom_score_adj").write_text("1000")
    sys.meta_path[:0] = [_Tripwire(context), libraries.Announcer(context.tell, work.job.source.partition(".")[0])]
    if work.may_step_aside:
        waiting.step_aside = lambda: context.end(STEPPED_ASIDE)
    try:
        os.environ.update(RANK=str(work.rank), WORLD_SIZE=str(work.job.ranks))
        settings.set_job_name(work.label)
        task: Callable[[Work, Context], object] = pkgutil.resolve_name(work.task)
        # Through JSON, so that no reader has to import what the task did.
        reply = Reply(json.loads(json.dumps(task(work, context))))
    except BaseException as error:
        reply = Reply(error=_describe(error))
    context.end(reply)


def _describe(error: BaseException) -> str:
    if isinstance(error, UsageError):
        return str(error)
    summary = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}".removesuffix(": ")
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parents[1]), "<frozen importlib", str(Path(pkgutil.__file__).with_name("importlib")))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return f"{summary.partition(os.linesep)[0]}\n{''.join(report.format())}".rstrip()
