"""Compiling many jobs into the cache."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import settings
from ..cache import outbox
from ..cache.store import Cache
from ..job import Job, Work
from ..outcome import Outcome
from . import manifest, pool
from .jobs import expand, given, task_of


class Result(NamedTuple):
    """How one rank of one job ended. It has an outcome or an error."""

    name: str
    rank: int
    outcome: Outcome | None
    error: str | None
    """A line that says what failed, then the traceback if there is one."""

    @property
    def status(self) -> str:
        """The outcome's, or "failed"."""
        return self.outcome.status if self.outcome else "failed"


def compile_all(
    jobs: Iterable[Job | str] | settings.PathLike,
    *,
    procs: int | None = None,
    ray: str | None = None,
    cache_dir: settings.PathLike | None = None,
) -> list[Result]:
    """Compile `jobs` into the cache, on `procs` worker processes, and return a result for each job and rank, in order.

    `jobs` is a list of `Job`s and factories, or a manifest's path. A job that fails raises nothing and stops no other.
    By default there are as many workers as the cores and the memory allow.

    With `ray`, an address such as "auto", the workers run on that Ray cluster and their results come back to this
    machine's cache. A process that has called `ray.init` stays on its own cluster.
    """
    checked = manifest.read(Path(jobs)) if isinstance(jobs, str | os.PathLike) else given(jobs)
    return carry_out(plan(checked), procs, cache_dir, ray=ray)


def plan(jobs: Sequence[Job]) -> list[Work]:
    return [piece._replace(task=task_of(piece.job)) for piece in expand(jobs, task="")]


def carry_out(
    work: Sequence[Work],
    procs: int | None,
    cache_dir: settings.PathLike | None,
    observer: pool.Observer | None = None,
    ray: str | None = None,
) -> list[Result]:
    # In a new cache every job misses, and no worker need build its model to find that out.
    preload = not Cache(cache_dir).entries.exists() and any(piece.job.backend == "inductor" for piece in work)
    if ray is None:
        replies = pool.run(work, procs=procs, cache_dir=cache_dir, preload=preload, observer=observer)
    else:
        from .cluster import driver  # It needs the extra.

        replies = driver.run(work, ray, procs=procs, cache_dir=cache_dir, preload=preload, observer=observer)
    outbox.send(Cache(cache_dir), wait=True)  # A worker exits at once, and leaves what it could not upload.
    return [
        Result(piece.job.name, piece.rank, None if reply.error else Outcome(**reply.value), reply.error)
        for piece, reply in zip(work, replies, strict=True)
    ]
