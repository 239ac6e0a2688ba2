"""Writing the timing log: each event goes to a JSON Lines file in the cache and to the `orchestrator` logger."""

import contextlib
import json
import logging
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import settings

if TYPE_CHECKING:
    from ..cache.store import Cache

logger = logging.getLogger("orchestrator")
HOST = os.uname().nodename
FILE_NAME = r".+-\d+-[0-9a-f]{16}\.jsonl"
_STARTED = time.time_ns()

# A cache that only ever hits gets no upkeep, so one line in `_TRIM_EVERY` has the oldest files beyond these removed.
_MOST_FILES = 10_000
_MOST_BYTES = 256_000_000
_TRIM_EVERY = 1000


class Event(NamedTuple):
    """One phase of acquiring an executable, written when the phase ends."""

    phase: str
    """`lookup`, `lock_wait`, `lock_held`, `trace`, `compile`, `publish` or `load`; then `outcome`, which spans them."""
    key: str | None
    """The graph key, once it is known."""
    job: str | None
    run: str | None
    """Shared by the processes of one `orchestrate compile`."""
    host: str
    process: int
    start: float
    """Seconds since the epoch."""
    duration: float
    details: dict[str, Any]

    @property
    def end(self) -> float:
        return self.start + self.duration

    def text(self) -> str:
        """The event as a line for people. Log checks parse the two phrases about the lock, so they must not change."""
        local = not self.details.get("remote")  # A lease is held inside a lock, and the checks expect no nesting.
        if local and self.phase == "lock_wait" and self.details.get("acquired"):
            entry = self.details["lock"][:6]
            return f"cache file locked by process {self.process} (entry {entry}, waited {self.duration:.3f} s)"
        if local and self.phase == "lock_held":
            return f"process {self.process} released the cache lock (held {self.duration:.3f} s)"
        facts = {"job": self.job, "key": self.key and self.key[:6], **self.details}
        told = " ".join(f"{name}={json.dumps(value)}" for name, value in facts.items() if value is not None)
        return f"process {self.process}: {self.phase} took {self.duration:.3f} s {told}".rstrip()


class Timer:
    """Times the phases of one acquisition, and logs each."""

    def __init__(self, cache: Cache, job: str | None = None) -> None:
        self.key: str | None = None
        self.totals: dict[str, float] = defaultdict(float)
        self._cache = cache
        self._job = settings.job_name() or job
        if level := settings.log_level():
            show_on_stderr(level)

    def outcome(self, reason: str | None = None) -> contextlib.AbstractContextManager[dict[str, Any]]:
        """The phase that spans the others."""
        return self.phase("outcome", status=None, reason=reason, cause=None, saved=None)

    def settle(self, facts: dict[str, Any], compile_time: float) -> None:
        """Fill in the outcome's details, once there is an entry. `compile_time` is the entry's."""
        if "compile" in self.totals:
            facts["status"] = "compiled"
        else:
            facts.update(status="loaded", reason=None, cause=None, saved=compile_time)

    @contextlib.contextmanager
    def phase(self, name: str, **details: Any) -> Iterator[dict[str, Any]]:
        """Time the block. It may add to the details that it is given."""
        start = time.time()
        before = self.totals[name]
        try:
            yield details
        except BaseException as error:
            details["error"] = type(error).__name__
            raise
        finally:
            duration = max(time.time() - start, 0.0)  # The clock can be set back.
            self.totals[name] = before + duration  # A phase inside one of the same name counts once.
            run = settings.environment("RUN")
            write(self._cache, Event(name, self.key, self._job, run, HOST, os.getpid(), start, duration, details))


def this_process() -> str:
    return f"{HOST} process {os.getpid()}"


def write(cache: Cache, event: Event) -> None:
    """Append `event` to this process's file. A cache that cannot be written loses the line and nothing else."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s", event.text(), extra={"event": event})
    with contextlib.suppress(OSError):
        path = cache.make_folder(cache.logs) / f"{HOST}-{os.getpid()}-{_STARTED:016x}.jsonl"
        _append(path, json.dumps(event._asdict()) + "\n", cache.file_mode)
        if int.from_bytes(os.urandom(4)) % _TRIM_EVERY == 0:  # `random` is the user's, and may be seeded.
            with contextlib.suppress(RuntimeError):  # No thread can start once the interpreter is exiting.
                threading.Thread(target=_trim_later, args=(cache.logs,), name="orchestrate-trim", daemon=False).start()


def trim(logs: Path) -> None:
    """Remove the oldest files from the folder `logs`, until it is within its bounds."""
    files = []
    with contextlib.suppress(OSError), os.scandir(logs) as listing:
        for item in listing:
            with contextlib.suppress(OSError):
                if re.fullmatch(FILE_NAME, item.name):
                    files.append((item.stat().st_mtime_ns, item.stat().st_size, item.name))
    total = 0
    for newer, (_, size, name) in enumerate(sorted(files, reverse=True)):
        total += size
        if newer >= _MOST_FILES or total > _MOST_BYTES:
            with contextlib.suppress(OSError):
                (logs / name).unlink()


def show_on_stderr(level: str) -> None:
    logger.setLevel(level.upper())
    if not any(isinstance(handler.formatter, _Line) for handler in logger.handlers):
        handler = logging.StreamHandler()
        handler.setFormatter(_Line())
        logger.addHandler(handler)


class _Line(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        clock = f"{self.formatTime(record, '%H:%M:%S')}.{int(record.msecs):03}"
        return f"[{clock}] [orchestrate] [{record.levelname.lower()}] {record.getMessage()}"


def _trim_later(logs: Path) -> None:
    # After the hit has had its result, or as the process exits. `atexit` would miss the children of multiprocessing.
    threading.main_thread().join(timeout=2)
    trim(logs)


def _append(path: Path, line: str, mode: int) -> None:
    # Opened for each line, so that a fork or a prune in between harms nothing.
    with path.open("ab", buffering=0) as file:
        new = file.tell() == 0
        file.write(line.encode())
        if new:
            os.fchmod(file.fileno(), mode)
