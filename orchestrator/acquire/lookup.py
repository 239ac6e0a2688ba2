"""Finding a cached executable for a request, by its recipe and then by replay. It takes no lock and writes nothing."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from ..arguments.call import Shape
from ..cache import targets
from ..cache.store import Entry, Pointer
from ..capture.dry_run import DryRun
from ..capture.replay import Mismatch, Recording, replay
from ..errors import Damaged, Obstacle, Unopenable
from ..notation import first_broken
from ..timing.log import Timer
from .executable import Executable
from .request import Request


class Match(NamedTuple):
    source: Entry | Executable
    bucket: str
    recording: Recording
    run: DryRun
    conditions: list[str]
    """What the free sizes must meet for the run to hold, and the executable too."""

    @property
    def request(self) -> Request:
        return request_of(self.run)


def request_of(run: DryRun) -> Request:
    """In the form that the run was made for."""
    return cast(Request, run.interceptor.forward)


class Refusal(NamedTuple):
    """Why a candidate will not do."""

    cause: str
    reason: str
    progress: int = 0
    """How many steps replay matched."""
    key: str = ""


class Lookup:
    """Each candidate is tried once, however often `find` is called."""

    def __init__(self, request: Request, loaded: Mapping[str, Executable], timer: Timer) -> None:
        self.request = request
        self.refusals: list[Refusal] = []
        self.remote: Any = None
        """A `cache.remote.Remote` to read through, once the local cache has missed."""
        self._loaded = loaded
        self._timer = timer
        self._buckets = (request.exact_bucket, request.free_bucket)[: 1 if request.call.exact else 2]
        self._tried: set[tuple[Pointer, int]] = set()
        self._passed_over: dict[str, Refusal] = {}
        self._traces: dict[str, Any] = {}

    def find_loaded(self) -> Match | None:
        """Among the executables that this process has open, whatever has become of the cache."""
        for executable in reversed([*self._loaded.values()]):
            for bucket, recording in executable.recordings:
                if bucket in self._buckets and (
                    match := self.try_recording(bucket, executable.target, executable.key, recording)
                ):
                    return match
        return None

    def find(self) -> Match | None:
        """An executable that fits. If there is none, and a verdict says that there can be none, `Obstacle`."""
        verdicts = []
        with self._timer.phase("lookup"):
            for bucket, pointer, stamp in self._untried():
                self._tried.add((pointer, stamp))
                try:
                    recording = Recording(*pointer.read())
                except Damaged as error:
                    self.refusals.append(Refusal("damaged", str(error), key=pointer.key))
                    continue
                if recording.verdict:
                    verdicts.append((pointer, recording))
                elif match := self.try_recording(bucket, pointer.target, pointer.key, recording):
                    self._timer.key = match.source.key
                    return match
            for pointer, recording in verdicts:
                self._recall(pointer, recording)
        return None

    def _recall(self, pointer: Pointer, recording: Recording) -> None:
        """Replay runs at the verdict's own shapes, so one verdict holds for all."""
        try:
            replay(self.request, recording, [])
        except Mismatch as mismatch:
            self.refusals.append(Refusal("code", str(mismatch), mismatch.progress, pointer.key))
        except Obstacle:
            self.source(pointer.key)  # This marks the entry as used, and fetches one that only the remote has.
            raise

    def has_news(self) -> bool:
        """Whether a candidate has come since `find`. This is all that a waiter does under the lock."""
        for bucket in self._buckets if self.remote else ():
            self.remote.pull_pointers(bucket)
        return any(self._untried())

    def pass_over(self, key: str, reason: str, cause: str = "system") -> None:
        """Look past the entry `key` from now on, since this system cannot open it or it has been found wrong."""
        if key in self._passed_over:  # Even the build for this kind of system fails to open, so no other would do.
            raise Unopenable(f"entry {key[:6]}: {reason}")
        self._passed_over[key] = Refusal(cause, reason)
        self.refusals.append(Refusal(cause, reason, key=key))

    def key_for(self, graph: Any) -> str:
        """The key under which this process should find or build `graph`."""
        usual, for_this_system = self.request.keys_of(graph, self.request.target)
        return for_this_system if usual in self._passed_over else usual

    def source(self, key: str) -> Entry | Executable | None:
        cache = self.request.config.cache
        try:
            found = self._loaded.get(key) or cache.entry(key)
        except Damaged as error:
            self.refusals.append(Refusal("damaged", str(error), key=key))
            found = None
        return found or (self.remote.pull_entry(key) if self.remote else None)

    def trace(self, request: Request, shapes: list[Shape], hints: list[int]) -> Any:
        """A `record.Traced`, made once."""
        if (name := str((request.call.roles, shapes, hints))) not in self._traces:
            with self._timer.phase("trace"):
                from .. import compiler

                with compiler.exclusive():
                    from ..capture.record import trace

                    self._traces[name] = trace(request, shapes, hints)
        return self._traces[name]

    def _untried(self) -> Iterator[tuple[str, Pointer, int]]:
        """The best target first, and within one the exact shapes, then the newest."""
        found = [
            (bucket, pointer) for bucket in self._buckets for pointer in self.request.config.cache.pointers(bucket)
        ]
        for bucket, pointer in sorted(found, key=lambda item: -(targets.rank(item[1].target, self.request.host) or 0)):
            with contextlib.suppress(OSError):
                if (pointer, stamp := pointer.path.stat().st_ino) not in self._tried:
                    yield bucket, pointer, stamp

    def try_recording(self, bucket: str, target: str, key: str, recording: Recording) -> Match | None:
        found = self._examine(bucket, target, key, recording)
        if isinstance(found, Refusal):
            self.refusals.append(found._replace(key=key))
            return None
        return found

    def _examine(self, bucket: str, target: str, key: str, recording: Recording) -> Match | Refusal:
        request = self.request
        if key in self._passed_over:
            return self._passed_over[key]
        if request.config.target != "native" and target != request.target:
            return Refusal("target", f"target: cached {target}, asked for {request.target}")
        if request.config.target == "native" and targets.rank(target, request.host) is None:
            return Refusal("target", f"target: cached {target}, but this machine runs {request.target}")
        refusal = Refusal("shapes", f"it takes {', '.join(recording.carried)} as free, but not at these values")
        for form in request.forms(recording.carried, watches=bool(recording.passes)):
            try:
                found = self._examine_form(form, bucket, target, key, recording)
            except Obstacle as obstacle:
                if form is request:
                    raise
                found = Refusal("code", obstacle.reason)
            if isinstance(found, Match) or found.cause != "code":
                return found
            refusal = found
        return refusal

    def _examine_form(
        self, request: Request, bucket: str, target: str, key: str, recording: Recording
    ) -> Match | Refusal:
        free = request.call.symbols(recording.shapes)
        if free is None or not _frees_enough(recording, request):
            return Refusal("shapes", shape_difference(recording, request))
        if broken := first_broken(recording.conditions, free):
            return Refusal("shapes", f"it needs {broken}, where {_symbol_values(recording, request, free)}")
        if recording.passes:
            try:
                run, conditions = replay(request, recording, free)
            except Mismatch as mismatch:
                return Refusal("code", str(mismatch), mismatch.progress)
        else:
            traced = self.trace(request, recording.shapes, recording.hints)
            if key not in request.keys_of(traced.graph, target):
                return Refusal("code", f"the graph differs, and replay cannot say where: {recording.doubt}")
            if broken := first_broken(traced.path, free):
                return Refusal("shapes", f"it needs {broken}, where {_symbol_values(recording, request, free)}")
            run, conditions = traced.run, traced.path
        if not (source := self.source(key)):
            return Refusal("evicted", "its files are no longer in the cache")
        return Match(source, bucket, recording, run, recording.conditions + conditions)


def shape_difference(recording: Recording, request: Request) -> str:
    def show(shape: Iterable[int | str]) -> str:
        return f"({', '.join(map(str, shape))})"

    triples = [*zip(request.call.names, recording.shapes, request.required, strict=False)]  # Carriers come last.
    differing = [f"input `{name}`: cached {show(old)}, got {show(new)}" for name, old, new in triples if old != new]
    return "; ".join(differing[:3]) or "the inputs' strides differ, or two axes that must agree do not"


def _frees_enough(recording: Recording, request: Request) -> bool:
    """With `dynamic`, an entry for these very shapes will do only if nothing better could be built."""
    return recording.wanted == request.wanted or all(
        type(cached) is str or type(wanted) is int
        for shapes in zip(recording.shapes, request.required, strict=True)
        for cached, wanted in zip(*shapes, strict=True)
    )


def _symbol_values(recording: Recording, request: Request, free: list[int]) -> str:
    places: dict[int | str, str] = {}
    for name, shape in zip(request.call.names, recording.shapes, strict=True):
        for axis, size in enumerate(shape):
            places.setdefault(size, f"axis {axis} of `{name}`")
    return ", ".join(f"s{index} ({places.get(f's{index}', 'a number')}) is {size}" for index, size in enumerate(free))
