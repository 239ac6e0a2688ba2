"""Acquiring an executable: look up, lock, look again, compile, publish, load. The library and the workers call this."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import settings
from ..cache.store import Entry
from ..capture.dry_run import DryRun
from ..details import Details
from ..errors import CacheMiss, CompileError, CompilerMissing, Damaged, Unopenable
from ..notation import first_broken
from ..outcome import Outcome
from ..timing.log import Timer, logger
from .executable import Executable
from .lookup import Lookup, Match, request_of
from .request import Request

if TYPE_CHECKING:
    from .draft import Draft


def acquire(request: Request, loaded: Mapping[str, Executable]) -> tuple[Executable, Match, Outcome | None]:
    """There is no outcome if the executable is among those `loaded` already, or is only promised."""
    timer = Timer(request.config.cache, type(request.model).__name__)
    lookup = Lookup(request, loaded, timer)
    match = lookup.find_loaded()
    if match and isinstance(match.source, Executable) and _passes_check(match.source, match, lookup, timer):
        return match.source, match, None
    with timer.outcome() as facts, _noting_verdicts(lookup, facts):
        executable, match = _find_or_compile(lookup, timer, facts)
        if (match.bucket, match.recording) not in executable.recordings:
            executable.recordings.append((match.bucket, match.recording))
        if executable.is_promise:
            facts["status"] = "missed"
            return executable, match, None
        timer.settle(facts, 0.0 if executable.key in loaded else executable.entry.compile_time)
        if executable.key in loaded:
            return executable, match, None
    if settings.environment("REMOTE"):
        from ..cache import outbox

        outbox.send(request.config.cache, wait=False)
    return executable, match, outcome_of(timer, facts, executable.entry)


def outcome_of(timer: Timer, facts: dict[str, Any], entry: Entry) -> Outcome:
    library = Details.read(entry.details).libraries.get("forward", "")  # A model may compute nothing.
    return Outcome.timed(timer.totals, facts, entry.key, str(entry.folder / library))


@contextlib.contextmanager
def _noting_verdicts(lookup: Lookup, facts: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except CompilerMissing:
        raise
    except CompileError as error:
        from . import verdicts

        verdicts.note(error, lookup, facts)
        raise


def _find_or_compile(lookup: Lookup, timer: Timer, facts: dict[str, Any]) -> tuple[Executable, Match]:
    request = lookup.request
    while True:
        match = lookup.find()
        if not match and not lookup.remote and settings.environment("REMOTE"):
            from ..cache.remote import connect

            lookup.remote = connect(request.config.cache)
            match = lookup.find() if lookup.has_news() else None
        if match := match or _after_a_miss(lookup, timer, facts):
            try:
                executable = _open(match.source, request, timer)
                if _passes_check(executable, match, lookup, timer):
                    return executable, match
            except Damaged:
                continue  # The entry was pruned a moment ago, so the next round misses.
            except Unopenable as error:
                lookup.pass_over(match.source.key, str(error))


def _passes_check(executable: Executable, match: Match, lookup: Lookup, timer: Timer) -> bool:
    """Make the check that the entry's builder had no real call for. The lookup looks past an entry that fails it."""
    if executable.details.awaits_check and executable.is_runnable and _has_values(match.run):
        from .check.first_call import check_and_record

        with timer.phase("load") as facts:
            check_and_record(executable, lookup, match)
            facts["check"] = executable.details.check
    if executable.details.is_wrong:
        reason = f"its library {executable.details.check}"
        try:
            lookup.pass_over(executable.key, reason, cause="wrong")
        except Unopenable:  # The build that was to take its place is wrong too.
            raise CompileError(f"entry {executable.key[:6]}: {reason}") from None
    return not executable.details.is_wrong


def _has_values(run: DryRun) -> bool:
    return not any(tensor.is_meta for tensor in (*run.interceptor.call.inputs, *run.interceptor.captured))


def _after_a_miss(lookup: Lookup, timer: Timer, facts: dict[str, Any]) -> Match | None:
    """None means that another process has published something meanwhile."""
    from .explain import explain
    from .unread import find_for_other_shapes

    if match := find_for_other_shapes(lookup):
        return match
    request = lookup.request
    cause, reason = explain(lookup)
    facts.update(cause=cause, reason=reason)
    if request.config.on_miss == "error":
        # A trace costs seconds. It can find an executable only if a model like this one has been compiled.
        if cause not in ("empty", "shapes") and (match := _by_graph_key(lookup, timer, lambda draft, run: None)):
            return match
        facts["status"] = "missed"
        raise CacheMiss(reason)
    from .. import compiler  # A local worker starts again here, in a process that has imported it.
    from ..cache import once
    from . import background
    from .build import build
    from .check.samples import RealCall

    cache = request.config.cache
    if request.config.on_miss == "eager":
        facts["status"] = "missed"
        return _by_graph_key(lookup, timer, lambda made, run: background.promise(made, cache, reason))

    def build_and_open(made: Draft, run: DryRun) -> Executable:
        opened: list[Executable] = []
        call = RealCall(request_of(run), run) if _has_values(run) else None
        entry = build(made, cache, timer, call, lambda entry: opened.append(_open(entry, request, timer)))
        opened[-1].entry = entry  # Where it was published. It may be another process's build of the same graph.
        return opened[-1]

    def trace_and_build() -> Match | None:
        compiler.warm_up(cache, request.target)
        return _by_graph_key(lookup, timer, build_and_open)

    return once.in_turn(cache, lookup.remote, request.lock, timer, lookup.has_news, trace_and_build)


def _by_graph_key(lookup: Lookup, timer: Timer, make: Callable[[Draft, DryRun], Executable | None]) -> Match | None:
    """Trace, and take the executable of that graph, or else what `make` gives."""
    from .build import point
    from .draft import drafts

    request = lookup.request
    for draft, run, conditions in drafts(lookup):
        timer.key = draft.key
        source = lookup.source(draft.key)
        # A background build publishes a pointer only for the recording that started it, so this one needs its own.
        if not source or (isinstance(source, Executable) and source.is_promise):
            try:
                source = make(draft, run)
            except CompileError as error:
                if not (draft.recording.hints or draft.recording.carried) or isinstance(error, CompilerMissing):
                    raise
                logger.warning("compiling for these shapes only, since with free axes %s", error)
                continue
        if not source:
            continue
        if isinstance(source, Entry) or not source.is_promise:
            point(draft, request.config.cache, source if isinstance(source, Entry) else source.entry, lookup.remote)
        recording = draft.covering(Details.read(source.details) if isinstance(source, Entry) else source.details)
        if not first_broken(recording.conditions, run.interceptor.call.symbols(recording.shapes) or []):
            return Match(source, draft.bucket, recording, run, recording.conditions + conditions)
    return None


def _open(source: Entry | Executable, request: Request, timer: Timer) -> Executable:
    if isinstance(source, Executable):
        return source
    with timer.phase("load"):
        return Executable(source, request.device, request.host)
