"""What runs in a Ray task.

Ray reuses its worker processes, globals included, so none of the user's code runs in one. It keeps a slot instead: a
pool of one worker, with the shipped code and a cache of its own, which last until the run ends. That cache starts
empty, so all that it holds came from the caller's or has been sent there.
"""

import contextlib
import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from ... import settings
from ...cache import upkeep
from ...cache.remote import relay
from ...cache.store import Cache
from ...job import Reply, Work
from .. import pool
from . import shipping
from .mailbox import Stage

_PATIENCE = 300.0
"""Seconds for one answer from the driver, which may be moving an entry to or from S3."""


class Run(NamedTuple):
    """What all the tasks of a run share."""

    mailbox: Any
    shipment: Any
    """A reference to a `Shipment`."""
    environment: dict[str, str]
    preload: bool


class Report(NamedTuple):
    reply: Reply
    logs: dict[str, bytes]
    """The timing log's files, by name."""


_slots: dict[tuple[str, str], _Slot] = {}


def attempt(number: int, work: Work, run: Run) -> Report:
    # A job that asked for no GPU sees none, or it would build for whichever this node happens to have.
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "") if ray.get_gpu_ids() else ""
    key = run.environment["ORCHESTRATE_RUN"], gpus
    if key not in _slots:
        _slots[key] = _Slot(run, gpus)
        threading.Thread(target=_close_at_the_end, args=(key, run.mailbox), daemon=True).start()
    return _slots[key].do(number, work)


class _Slot(pool.Observer):
    def __init__(self, run: Run, gpus: str) -> None:
        self._mailbox = run.mailbox
        self._node = ray.get_runtime_context().get_node_id()
        self._attempt = -1
        self._busy = threading.Lock()
        with contextlib.ExitStack() as stack:
            home = Cache()
            with contextlib.suppress(OSError):
                upkeep.prune(home, settings.max_size())  # Removes what slots that were killed have left.
            folder = stack.enter_context(home.scratch())
            folder.chmod(0o700)
            self._code = folder / "code"
            import_paths = _result(run.shipment).unpack(self._code)
            self._cache = _cache_in(folder / "cache", home)
            environment = pool.environment(self._cache.root) | run.environment
            environment |= {
                "CUDA_VISIBLE_DEVICES": gpus,
                "ORCHESTRATE_REMOTE": stack.enter_context(relay.serving(folder, self._ask)),
                "PYTHONPATH": os.pathsep.join([*import_paths, environment["PYTHONPATH"]]),
            }
            self._pool = stack.enter_context(contextlib.closing(pool.Pool(environment, run.preload, self)))
            self._cleanup = stack.pop_all()

    def do(self, attempt: int, work: Work) -> Report:
        with self._busy:
            self._attempt = attempt
            self.stage(0, "starting on a node")
            [reply] = self._pool.run([work._replace(job=shipping.moved(work.job, self._code))], procs=1)
            logs = {}
            for path in self._cache.logs.glob("*.jsonl"):
                logs[path.name] = path.read_bytes()
                path.unlink()
        return Report(reply._replace(error=reply.error and self._as_at_home(reply.error)), logs)

    def close(self) -> None:
        with self._busy:
            self._cleanup.close()

    def stage(self, index: int, stage: str) -> None:
        self._mailbox.tell.remote(Stage(self._attempt, self._node, stage))

    def printed(self, text: str) -> None:
        if text:
            with contextlib.suppress(RayError, TimeoutError):
                _result(self._mailbox.tell.remote(self._as_at_home(text)))  # Waiting keeps the pieces in order.

    def _ask(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return _result(self._mailbox.ask.remote(method, arguments))[0]
        except (RayError, TimeoutError) as error:
            return OSError(f"the caller does not answer: {type(error).__name__}")

    def _as_at_home(self, text: str) -> str:
        """`text` with the paths that the shipped files have on the caller's machine."""
        return text.replace(str(self._code), "")


def _cache_in(folder: Path, home: Cache) -> Cache:
    """An empty cache that shares the node's precompiled headers, and the locks under which they are built."""
    cache = Cache(folder)
    cache.make_folder(cache.home)
    cache.toolchains.symlink_to(home.make_folder(home.toolchains))
    cache.locks.symlink_to(home.make_folder(home.locks))
    return cache


def _close_at_the_end(key: tuple[str, str], mailbox: Any) -> None:
    mailbox.stay.remote().future().exception()  # A driver that has died ends the run too.
    _slots.pop(key).close()
    mailbox.leave.remote()


def _result(reference: Any) -> Any:
    """Unlike `ray.get`, this keeps the task's CPU, which Ray would give to another task and so to another slot."""
    return reference.future().result(_PATIENCE)
