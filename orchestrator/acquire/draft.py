"""What follows a miss: trace a draft of an entry, and build and publish it. Imported only then."""

import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import compiler
from ..arguments import sizes
from ..arguments.call import Shape, sizes_in
from ..cache.store import Cache, Entry, digest, read_entry, seal_entry
from ..capture.dry_run import DryRun, forward_line, keeps_tensor
from ..capture.replay import Escaped, Mismatch, Recording, TellsFreeSizes, replay
from ..errors import CompileError
from ..timing.log import Timer, logger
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

    def covering(self, details: dict[str, Any]) -> Recording:
        """The recording, with any conditions that the build added."""
        return self.recording._replace(conditions=details["conditions"])


def drafts(lookup: Lookup) -> Iterator[tuple[Draft, DryRun, list[str]]]:
    """Drafts that cover the call, each with an run and its conditions. The last is for these very shapes."""
    request = lookup.request
    for shapes, hints in _plans(request):
        free = sizes_in(shapes, request.call.inputs) or []
        try:
            traced = lookup.trace(shapes, hints)
        except CompileError as error:
            if not hints:
                raise
            if hints == free:
                lookup.trace(request.call.shapes, [])  # If this fails too, the free axes are not to blame.
                logger.warning("compiling for these shapes only, since with free axes %s", error)
            continue
        conditions = traced.graph.conditions
        if sizes.first_broken(conditions, free):
            continue
        recording = Recording(shapes, hints, conditions, traced.passes, traced.doubt, request.wanted, request.parts)
        is_on_path = not sizes.first_broken(traced.path, free)
        observed, doubt = None, traced.doubt
        if not doubt:
            try:
                observed = replay(request, recording, free)
            except TellsFreeSizes as mismatch:
                logger.warning("compiling for these shapes only, since %s", mismatch)
                continue
            except Mismatch as mismatch:
                doubt = _doubt_after(mismatch, request, recording, traced.graph) if is_on_path else None
        if not observed and not is_on_path:
            continue
        if doubt:
            recording = recording._replace(passes=[], doubt=doubt)
        if fixed := [index for index, size in enumerate(hints) if f"s{index} == {size}" in conditions]:
            logger.warning("%s fixes a free axis, so each new size of it compiles again", forward_line(request.model))
        bucket = request.free_bucket if len(fixed) < len(hints) else request.exact_bucket
        key = request.key_of(traced.graph, request.target)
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


def build(draft: Draft, cache: Cache, timer: Timer, use: Callable[[Entry], Any] = lambda entry: None) -> Entry:
    """Build and publish. `use` is given the entry first, so that no prune or full disk can take it from the caller."""
    try:
        return _build_in(cache, draft, timer, use)
    except (OSError, CompileError) as error:
        if isinstance(error, CompileError) and "No space left" not in str(error):
            raise
        logger.warning("cannot write to the cache %s (%s); building for this process alone", cache.root, error)
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as folder:
        try:
            return _build_in(Cache(folder), draft, timer, use)
        except OSError as error:
            raise CompileError(f"cannot build in {cache.root} or in {folder}: {error}") from error


def point(draft: Draft, cache: Cache, entry: Entry, remote: Any) -> None:
    """Let replay find the entry from now on, if it could be published."""
    if entry.folder.parent != cache.entries:
        return
    try:
        pointer = cache.point(draft.bucket, entry, draft.covering(entry.details))
    except OSError as error:
        logger.info("cannot add a recording to the cache %s: %s", cache.root, error)
    else:
        if remote:
            remote.push(draft.bucket, pointer)


def _build_in(cache: Cache, draft: Draft, timer: Timer, use: Callable[[Entry], Any]) -> Entry:
    with cache.scratch() as folder:
        start = time.perf_counter()
        with timer.phase("compile") as facts, compiler.exclusive():
            from ..compiler.build.entry import build
            from ..compiler.build.inductor import Site

            site = Site(cache, draft.target, torch.device(draft.device), draft.options)
            details = build(draft.graph, draft.recording.hints, site, folder) | draft.contents
            facts["route"] = details["route"]
        seal_entry(folder, draft.key, draft.target, timer.totals["trace"] + time.perf_counter() - start, details)
        use(entry := read_entry(folder))
        with timer.phase("publish"):
            try:
                entry = cache.publish(folder)
            except OSError as error:
                logger.warning("cannot publish entry %s in %s: %s", entry.key[:6], cache.root, error)
    return entry


def _plans(request: Request) -> Iterator[tuple[list[Shape], list[int]]]:
    """Shapes to trace at, and hints for their free sizes."""
    free = sizes_in(request.wanted, request.call.inputs)
    if free and 0 not in free:
        # At 1 torch cannot tell a broadcast from an axis that agrees, so first see whether a longer trace covers it.
        yield request.wanted, [_HINT_FOR_ONE if size == 1 else size for size in free]
        if 1 in free and (rest := [size for size in free if size != 1]):
            kept = [f"s{index}" for index, size in enumerate(free) if size != 1]
            renamed: dict[int | str, int | str] = {f"s{index}": 1 for index in range(len(free))}
            renamed |= {old: f"s{index}" for index, old in enumerate(kept)}
            yield [[renamed.get(size, size) for size in shape] for shape in request.wanted], rest
    yield request.call.shapes, []


def _doubt_after(mismatch: Mismatch, request: Request, recording: Recording, graph: Any) -> str | None:
    """Why replay refuses a recording in the very process that made it. None if a new process will accept it."""
    from ..capture.record import trace

    logger.debug("replay refuses a new recording: %s", mismatch)
    if isinstance(mismatch, Escaped):
        raise keeps_tensor(
            f"the forward at {forward_line(request.model)}, or a hook,", "an object of its own"
        ) from None
    with compiler.exclusive():  # The first call may have filled a cache of its own, so compare two later ones.
        second, third = (digest(trace(request, recording.shapes, recording.hints).graph) for _ in range(2))
    if second != third:
        raise CompileError(f"the forward does something else on each call, at {mismatch}") from None
    return "it takes another path on placeholders" if second == digest(graph) else None
