"""Acquiring an executable: look up, lock, look again, compile, publish, load. The library and every worker call this."""

import contextlib
import time
from collections.abc import Mapping

from .. import settings
from ..cache.store import Entry, digest
from ..errors import CacheMiss, Damaged
from ..outcome import Outcome
from ..timing.log import Timer
from . import sizes
from .call import sizes_in
from .executable import Executable
from .lookup import Lookup, Match
from .request import Request


def acquire(request: Request, loaded: Mapping[str, Executable]) -> tuple[Executable, Match, Outcome | None]:
    """There is no outcome if the executable is among those `loaded` already."""
    start = time.perf_counter()
    timer = Timer(request.config.cache, type(request.model).__name__)
    lookup = Lookup(request, loaded, timer)
    if (match := lookup.find_loaded()) and isinstance(match.source, Executable):
        return match.source, match, None
    with timer.phase("outcome", status=None, reason=None, cause=None, saved=None) as facts:
        executable, match = _find_or_compile(lookup, timer, facts)
        if (match.bucket, match.recording) not in executable.recordings:
            executable.recordings.append((match.bucket, match.recording))
        if executable.key in loaded:
            return executable, match, None
        compiled = "compile" in timer.totals
        facts["status"] = "compiled" if compiled else "loaded"
        if not compiled:
            facts.update(reason=None, cause=None, saved=executable.entry.compile_time)
    totals = timer.totals
    compile_time = totals["trace"] + totals["compile"] + totals["publish"] if compiled else 0.0
    outcome = Outcome(
        status=facts["status"],
        key=executable.key,
        path=str(executable.path),
        reason=facts["reason"],
        lock_wait=totals["lock_wait"],
        lock_held=totals["lock_held"],
        compile_time=compile_time,
        load_time=totals["load"] if compiled else time.perf_counter() - start - totals["lock_wait"],
    )
    return executable, match, outcome


def _find_or_compile(lookup: Lookup, timer: Timer, facts: dict[str, object]) -> tuple[Executable, Match]:
    request = lookup.request
    while True:
        match = lookup.find()
        if not match and not lookup.remote and settings.environment("REMOTE"):
            from ..cache.remote import connect

            lookup.remote = connect(request.config.cache)
            match = lookup.find() if lookup.has_news() else None
        if match := match or _after_a_miss(lookup, timer, facts):
            with contextlib.suppress(Damaged):  # It was pruned a moment ago.
                return _open(match.source, request, timer), match


def _after_a_miss(lookup: Lookup, timer: Timer, facts: dict[str, object]) -> Match | None:
    """None means that another process has published something meanwhile."""
    from .explain import explain

    request = lookup.request
    cause, reason = explain(lookup)
    facts.update(cause=cause, reason=reason)
    if request.config.on_miss != "compile":
        # A trace costs seconds. It can find an executable only if a model like this one has been compiled.
        if cause not in ("empty", "shapes") and (match := _by_graph_key(lookup, timer, may_build=False)):
            return match
        facts["status"] = "missed"
        raise CacheMiss(reason)
    from .. import compiler
    from ..cache import lock, upkeep

    name = digest([request.recipe, request.wanted, request.target])
    with contextlib.ExitStack() as locks:
        locks.enter_context(lock.held(request.config.cache, name, timer))
        if lookup.remote and not lookup.has_news():
            locks.enter_context(lookup.remote.held(name, timer))
        if lookup.has_news():
            return None
        compiler.warm_up(request.config.cache, request.target)
        match = _by_graph_key(lookup, timer, may_build=True)
    with contextlib.suppress(OSError):
        upkeep.enforce_cap(request.config.cache, keep=timer.key)
    return match


def _by_graph_key(lookup: Lookup, timer: Timer, may_build: bool) -> Match | None:
    from .draft import build, drafts, point

    request = lookup.request
    cache = request.config.cache
    for draft, observation, conditions in drafts(lookup):
        timer.key = draft.key
        source = lookup.source(draft.key)
        if not source and may_build:
            opened: list[Executable] = []
            entry = build(draft, cache, timer, lambda entry: opened.append(_open(entry, request, timer)))
            source = opened[-1]
            source.moved_to(entry)
        if not source:
            continue
        entry = source if isinstance(source, Entry) else source.entry
        point(draft, cache, entry, lookup.remote)
        recording = draft.covering(source.details)
        if not sizes.first_broken(recording.conditions, sizes_in(recording.shapes, request.call.inputs) or []):
            return Match(source, draft.bucket, recording, observation, recording.conditions + conditions)
    return None


def _open(source: Entry | Executable, request: Request, timer: Timer) -> Executable:
    if isinstance(source, Executable):
        return source
    with timer.phase("load"):
        return Executable(source, request.device, request.host)
