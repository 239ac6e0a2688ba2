"""Remembering that a forward cannot be compiled, so that a restart goes to its children without a trace.

A verdict is a pointer like any other, to an entry with no files. Its recording ends where the obstacle was met, and
it stands only while replay gets that far. A stale verdict would cost speed, and never a result.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..cache.store import digest, seal_entry
from ..capture.replay import Mismatch, OtherCode, Recording, Verdict, replay
from ..details import Details
from ..errors import CompileError, CompilerMissing, Obstacle
from ..timing.log import logger

if TYPE_CHECKING:
    from .lookup import Lookup

# A build that fails with one of these says nothing about the model.
_PASSING_FAULTS = ("cannot build in", "C++ compile", "No space left", "Killed", "out of memory", "Cannot allocate")


@contextlib.contextmanager
def noting(lookup: "Lookup", facts: dict[str, Any]) -> Iterator[None]:
    """If the block finds that the forward cannot be compiled, say so in the log's `facts` and in the cache."""
    try:
        yield
    except CompilerMissing:
        raise
    except CompileError as error:
        obstacle = error if isinstance(error, Obstacle) else _after_a_failed_build(lookup, error)
        if not lookup.request.config.fullgraph:
            facts.update(status="plain", reason=obstacle.cause)
        if obstacle.evidence:
            _store(lookup, obstacle)
        raise


def _after_a_failed_build(lookup: "Lookup", error: CompileError) -> Obstacle:
    request = lookup.request
    obstacle = Obstacle(request.line, str(error).partition("\n")[0], is_about_shapes=True)
    if not any(fault in str(error) for fault in _PASSING_FAULTS):
        obstacle.evidence = lookup.trace(request.call.shapes, []).evidence
    return obstacle


def _store(lookup: "Lookup", obstacle: Obstacle) -> None:
    from ..cache import once

    request = lookup.request
    cache, shapes = request.config.cache, request.call.shapes
    passes, is_enough = obstacle.evidence
    verdict = Verdict(obstacle.place.rpartition("/")[2], obstacle.cause, is_enough, obstacle.is_about_shapes)
    recording = Recording(shapes, [], [], passes, verdict, shapes, request.parts)
    try:
        replay(request, recording, [])
    except OtherCode as found:  # This is how replay tells the checksum that it will expect from now on.
        recording = recording._replace(doubt=verdict._replace(code=found.code))
    except Mismatch:
        return  # Replay cannot follow these steps, so no process would find the verdict.
    except Obstacle:
        pass
    bucket = request.exact_bucket if obstacle.is_about_shapes or request.call.exact else request.free_bucket
    details = Details(route="plain", verdict=f"{verdict.place}: {verdict.cause}", **request.contents(shapes))
    try:
        with cache.scratch() as folder:
            seal_entry(folder, digest([request.recipe, verdict]), request.target, 0.0, details._asdict())
            entry = cache.publish(folder)
    except OSError as error:
        logger.info("cannot note in the cache %s that a forward runs plainly: %s", cache.root, error)
    else:
        once.point(cache, lookup.remote, bucket, entry, recording)
