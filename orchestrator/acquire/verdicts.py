"""Remembering that a forward cannot be compiled, so that a restart goes to its children without a trace.

A verdict is a pointer like any other, to an entry with no files. Its recording ends where the obstacle was met, and
it stands only while replay gets that far. A stale verdict would cost speed, and never a result.
"""

from typing import Any

import torch

from ..cache.store import digest, seal_entry
from ..capture.replay import Failed, Mismatch, OtherCode, Recording, Verdict, replay
from ..compat import private
from ..details import Details
from ..errors import CompileError, Obstacle
from ..timing.log import logger
from .lookup import Lookup
from .request import Request

# A build that fails with one of these says nothing about the model, and nor does one whose C++ compiler fails.
_PASSING_FAULTS = (OSError, MemoryError, torch.OutOfMemoryError)
# torch's allocator for the CPU raises a plain RuntimeError, which only its text tells from others.
_NO_MEMORY = "DefaultCPUAllocator"


def note(error: CompileError, lookup: Lookup, facts: dict[str, Any]) -> None:
    """Say in the log's `facts`, and in the cache, that the forward cannot be compiled."""
    obstacle = error if isinstance(error, Obstacle) else _after_a_failed_build(lookup, error)
    if not lookup.request.config.fullgraph:
        facts.update(status="plain", reason=obstacle.cause)
    if obstacle.evidence:
        _store(lookup, obstacle)


def _after_a_failed_build(lookup: Lookup, error: CompileError) -> Obstacle:
    request = lookup.request
    obstacle = Obstacle(request.line, str(error).partition("\n")[0], is_about_shapes=True)
    if not _is_passing(error):
        obstacle.evidence = lookup.trace(request, request.call.shapes, []).evidence
    return obstacle


def _is_passing(error: BaseException) -> bool:
    """Inductor wraps what it meets in errors of its own, and hides the first from tracebacks, though not from here."""
    if isinstance(error, _PASSING_FAULTS) or private.is_about_the_compiler(error) or _NO_MEMORY in str(error):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and _is_passing(cause)


def _as_replay_finds_it(request: Request, obstacle: Obstacle) -> Recording | None:
    """The obstacle's steps, as far as replay makes them too. None if the model fails there, as it will in eager."""
    passes, are_enough = obstacle.evidence
    verdict = Verdict(obstacle.place.rpartition("/")[2], obstacle.cause, are_enough, obstacle.is_about_shapes)
    for _ in range(3):  # The steps may be cut once, and then the checksum is learnt.
        recording = Recording(request.call.shapes, [], [], passes, verdict, request.call.shapes, request.parts)
        try:
            replay(request, recording, [])
        except Obstacle:
            return recording
        except OtherCode as found:
            verdict = verdict._replace(code=found.code)
        except Failed:
            return None
        except Mismatch as mismatch:  # Fake tensors have taken another way than placeholders do.
            passes, verdict = [passes[0][: mismatch.progress]], verdict._replace(steps_are_enough=True)
    return None


def _store(lookup: Lookup, obstacle: Obstacle) -> None:
    from ..cache import once

    request = lookup.request
    cache, shapes = request.config.cache, request.call.shapes
    if not (recording := _as_replay_finds_it(request, obstacle)):
        return
    verdict = recording.verdict
    assert verdict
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
