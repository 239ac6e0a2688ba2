"""Doing a check in a forked child, which can change nothing in this process and survives a library that aborts it."""

import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import pickle
import resource
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

Watch = Callable[[], contextlib.AbstractContextManager[object]]
"""The work calls the library inside `watch()`, so that a crash or an endless loop can be blamed on it."""

_STALLED_SECONDS = 5
# A library may use this many seconds of CPU, plus this many times what the child has used for its references.
_LEAST_SECONDS, _SLOWDOWN = 60, 100
_PR_SET_PDEATHSIG = 1
_LIBRARY_CALLED = b"!"


class Unusable(Exception):
    """The child could not do the work, through no fault of the library's."""


class Crashed(Exception):
    """The child died after it had called the library. The message goes on from "the library"."""


def run[T](work: Callable[[Watch], T]) -> T:
    reader, writer = os.pipe()
    parent = os.getpid()
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        try:
            # Python warns that a fork of a threaded process can hang, and `_read_all` looks out for that.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child = os.fork()
            if not child:
                _serve(work, writer, parent)
        except OSError as error:
            raise Unusable from error
        finally:
            os.close(writer)
        try:
            message = _read_all(pipe.fileno(), child)
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            status = _wait(child)
    if answer := message.lstrip(_LIBRARY_CALLED):
        result: T | Exception = pickle.loads(answer)
        if isinstance(result, Exception):
            raise result
        return result
    if status == -signal.SIGKILL:
        raise MemoryError
    if not message:
        raise Unusable
    if status == -signal.SIGPROF:
        raise Crashed("does not finish")
    raise Crashed(f"ends its process{f' with {signal.Signals(-status).name}' if status < 0 else ''}")


def _serve(work: Callable[[Watch], object], writer: int, parent: int) -> NoReturn:
    @contextlib.contextmanager
    def watch() -> Iterator[None]:
        os.write(writer, _LIBRARY_CALLED)
        signal.setitimer(signal.ITIMER_PROF, _LEAST_SECONDS + _SLOWDOWN * time.process_time())
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    try:
        _detach(parent)
        try:
            result = work(watch)
        except Exception as error:
            result = MemoryError() if isinstance(error, MemoryError) else Unusable(repr(error))
        with os.fdopen(writer, "wb") as pipe:
            pickle.dump(result, pipe)
    finally:
        os._exit(0)


def _detach(parent: int) -> None:
    """Keep the child from being seen or heard, and from outliving the parent, whose cache lock it shares."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    gc.disable()  # A finalizer of the parent's garbage could delete or flush the parent's files.
    logging.disable()
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGPROF, signal.SIGTERM, signal.SIGINT, signal.SIGABRT, signal.SIGSEGV):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.stdout = sys.stderr = nowhere = Path(os.devnull).open("w")  # noqa: SIM115
    for descriptor in (1, 2):
        os.dup2(nowhere.fileno(), descriptor)
    with contextlib.suppress(OSError):  # If memory runs out, the kernel is to end the check and not the user's process.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _read_all(pipe: int, child: int) -> bytes:
    """All that the child writes. A lock that another thread held at the fork makes it sleep for ever instead."""
    message, idle_seconds, used = b"", 0, None
    poll = select.poll()
    poll.register(pipe)
    while idle_seconds < _STALLED_SECONDS:
        if poll.poll(1000):
            if not (piece := os.read(pipe, 65536)):
                return message
            message += piece
            continue
        state, now_used = _state_and_ticks(child)
        if state == "Z":  # It has ended, and a process that another thread has forked keeps the pipe open.
            return message + (os.read(pipe, 65536) if poll.poll(0) else b"")
        idle_seconds = idle_seconds + 1 if state == "S" and now_used == used else 0
        used = now_used
    raise Unusable


def _state_and_ticks(process: int) -> tuple[str, list[str]]:
    try:
        fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return "Z", []
    return fields[0], fields[11:13]


def _wait(child: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except ChildProcessError:  # The program reaps every child by itself.
        return 0
