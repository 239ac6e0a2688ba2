"""Writing the timing log: each event goes to a JSON Lines file in the cache and to the `orchestrator` logger."""

import contextlib
import json
import logging
import os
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
_STARTED = time.time_ns()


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
        if self.phase == "lock_wait" and self.details.get("acquired"):
            entry = self.details["lock"][:6]
            return f"cache file locked by process {self.process} (entry {entry}, waited {self.duration:.3f} s)"
        if self.phase == "lock_held":
            return f"process {self.process} released the cache lock (held {self.duration:.3f} s)"
        facts = {"job": self.job, "key": self.key and self.key[:6], **self.details}
        told = " ".join(f"{name}={json.dumps(value)}" for name, value in facts.items() if value is not None)
        return f"process {self.process}: {self.phase} took {self.duration:.3f} s {told}".rstrip()


class Timer:
    """Times the phases of one acquisition, and logs each."""

    def __init__(self, cache: "Cache", job: str | None = None) -> None:
        self.key: str | None = None
        self.totals: dict[str, float] = defaultdict(float)
        self._cache = cache
        self._job = settings.environment("JOB") or job
        if level := settings.log_level():
            show_on_stderr(level)

    @contextlib.contextmanager
    def phase(self, name: str, **details: Any) -> Iterator[dict[str, Any]]:
        """Time the block. It may add to the details that it is given."""
        start = time.time()
        try:
            yield details
        except BaseException as error:
            details["error"] = type(error).__name__
            raise
        finally:
            duration = time.time() - start
            self.totals[name] += duration
            run = settings.environment("RUN")
            write(self._cache, Event(name, self.key, self._job, run, HOST, os.getpid(), start, duration, details))


def write(cache: "Cache", event: Event) -> None:
    """Append `event` to this process's file. A cache that cannot be written loses the line and nothing else."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s", event.text(), extra={"event": event})
    with contextlib.suppress(OSError):
        path = cache.make_folder(cache.logs) / f"{HOST}-{os.getpid()}-{_STARTED:x}.jsonl"
        _append(path, json.dumps(event._asdict()) + "\n", cache.file_mode)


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


def _append(path: Path, line: str, mode: int) -> None:
    # Opened for each line, so that a fork or a prune in between harms nothing.
    with open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(line.encode())
