"""Tracing the drafts of an entry that could serve a call. Imported only on a miss."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import compiler
from ..arguments.call import Shape, sizes_in
from ..cache.store import digest
from ..capture.dry_run import DryRun
from ..capture.replay import Evidence, Mismatch, Recording, TellsFreeSizes, replay
from ..details import Details
from ..errors import CompileError, Obstacle
from ..notation import first_broken
from ..timing.log import logger
from .lookup import Lookup
from .request import Request

_HINT_FOR_ONE = 8


class Draft(NamedTuple):
    """All that a build needs, as plain data."""

    key: str
    graph: Any
    """A `compiler.graph.Graph`."""
    bucket: str
    recording: Recording
    target: str
    device: str
    options: dict[str, Any]
    lock: str
    contents: dict[str, Any]

    def covering(self, details: Details) -> Recording:
        """The recording, with any conditions that the build added."""
        return self.recording._replace(conditions=[*details.conditions])


def drafts(lookup: Lookup) -> Iterator[tuple[Draft, DryRun, list[str]]]:
    """Drafts that cover the call, each with a dry run and its conditions. The last is for these very shapes."""
    plain = lookup.request
    for carried in (plain.carried, []) if plain.carried else ([],):
        for request in plain.forms(carried, watches=False):
            try:
                yield from _drafts_of(request, lookup)
                break
            except Obstacle:  # A loose argument may be to blame.
                if request is plain:
                    raise
        else:
            if not carried:
                yield from _drafts_of(plain, lookup)


def _drafts_of(request: Request, lookup: Lookup) -> Iterator[tuple[Draft, DryRun, list[str]]]:
    level = logging.WARNING if request.has_users_axes else logging.INFO
    for shapes, hints in _plans(request):
        free = request.call.symbols(shapes) or []
        try:
            traced = lookup.trace(request, shapes, hints)
        except CompileError as error:
            if not hints:
                raise
            if hints == free[: len(hints)]:
                lookup.trace(request, request.call.shapes, [])  # If this fails too, the free axes are not to blame.
                logger.log(
                    level, "compiling for these shapes only, since with free axes %s", getattr(error, "reason", error)
                )
            continue
        conditions = traced.graph.conditions
        if first_broken(conditions, free):
            continue
        recording = Recording(shapes, hints, conditions, traced.passes, traced.doubt, request.wanted, request.parts)
        is_on_path = not first_broken(traced.path, free)
        observed, doubt = None, traced.doubt
        if not doubt:
            try:
                observed = replay(request, recording, free)
            except TellsFreeSizes as mismatch:
                logger.log(level, "compiling for these shapes only, since %s", mismatch)
                continue
            except Mismatch as mismatch:
                if is_on_path and (obstacle := _unsteadiness(mismatch, request, recording, traced)):
                    if not hints:
                        raise obstacle from None
                    logger.log(level, "compiling for these shapes only, since with free axes %s", obstacle.reason)
                    continue
            except Obstacle as met:
                if hints:
                    continue
                met.evidence = Evidence(traced.passes, False)
                raise
        elif request.call.carried_ints:
            continue  # Only replay notes where Python's ints part ways with a library's.
        if not observed and not is_on_path:
            continue
        if doubt:
            recording = recording._replace(passes=[])
        if fixed := [index for index, size in enumerate(hints) if f"s{index} == {size}" in conditions]:
            logger.log(level, "%s fixes a free axis, so each new size of it compiles again", request.line)
        bucket = request.free_bucket if len(fixed) < len(hints) else request.exact_bucket
        key = lookup.key_for(traced.graph)
        draft = Draft(
            key,
            traced.graph,
            bucket,
            recording,
            request.target,
            str(request.device),
            request.config.options,
            request.lock,
            request.contents(shapes),
        )
        run, path = observed or (traced.run, traced.path)
        yield draft, run, path


def _plans(request: Request) -> Iterator[tuple[list[Shape], list[int]]]:
    """Shapes to trace at, and hints for their free sizes."""
    free = sizes_in(request.wanted, request.call.inputs)
    if free and 0 not in free:
        # At 1 torch cannot tell a broadcast from an axis that agrees, so first see whether a longer trace covers it.
        yield request.wanted, [_HINT_FOR_ONE if size == 1 else size for size in free]
        if 1 in free and ((rest := [size for size in free if size != 1]) or request.call.carried):
            kept = [f"s{index}" for index, size in enumerate(free) if size != 1]
            renamed: dict[int | str, int | str] = {f"s{index}": 1 for index in range(len(free))}
            renamed |= {old: f"s{index}" for index, old in enumerate(kept)}
            yield [[renamed.get(size, size) for size in shape] for shape in request.wanted], rest
    if not (free and request.call.carried):  # Otherwise a draft with plain numbers comes next, with its axes free.
        yield request.call.shapes, []


def _unsteadiness(mismatch: Mismatch, request: Request, recording: Recording, traced: Any) -> Obstacle | None:
    """Replay refuses a recording in the very process that made it. That is right only if the trace filled a cache."""
    from ..capture.record import trace

    logger.debug("replay refuses a new recording: %s", mismatch)
    with compiler.exclusive():
        second, third = (digest(trace(request, recording.shapes, recording.hints).graph) for _ in range(2))
    if second == third != digest(traced.graph):
        return None
    place, _, difference = str(mismatch).partition(": ")
    cause = "it does something else on each call" if second != third else "it can tell a stand-in from a real tensor"
    obstacle = Obstacle(place if difference.startswith("cached") else request.line, f"{cause} ({difference})")
    obstacle.evidence = Evidence(traced.passes, False)
    return obstacle
