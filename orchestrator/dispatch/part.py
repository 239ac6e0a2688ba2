"""One module of a compiled model: run its executable or, when in doubt, its own Python."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..arguments import tree
from ..arguments.call import outline_arguments
from ..capture.forward import Entry, line_of
from ..compat import children, private
from ..errors import (
    CacheMiss,
    CompileError,
    CompilerMissing,
    Obstacle,
    RunError,
    ToolkitMissing,
    Unsupported,
    UnsupportedMode,
)
from ..outcome import Outcome
from .binding import Binding
from .engine import Engine

if TYPE_CHECKING:
    from .split import Split

# A child that needs more than this for one situation is given something new on each call, and is better left plain.
MAX_EXECUTABLES_A_PART = 8
_MAX_REPLAYS_A_PART = 32
_MAX_SITUATIONS = 64
# To judge a forward again costs about one call of it. Most causes that pass, such as a lazy layer, do so at once.
_PATIENCE_GROWTH = 32


class Fallback:
    """Why a forward runs plainly. Its cause may pass, so it is judged again after `patience` calls."""

    def __init__(self, reason: str, patience: float = 1, tries_children: bool = True) -> None:
        self.reason, self.patience, self.tries_children = reason, patience, tries_children
        self.calls_left = patience - 1


class Part:
    def __init__(self, split: Split, name: str, engine: Engine) -> None:
        self.name, self.engine = name, engine
        """The name is the module's in the model, and empty for the model itself."""
        self.fallbacks: dict[Any, Fallback] = {}
        """By situation."""
        self.seconds = 0.0
        """Spent in its executables."""
        self._split = split
        self._is_child = bool(name)
        self._calls = self._replays = 0
        self._keys: dict[Any, set[str]] = {}  # A child's executables, by situation.

    def as_child(self, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        return self.call(args, kwargs, "hooks")

    def past_hooks(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs, "past hooks")

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry) -> Any:
        engine = self.engine
        if is_dynamo_compiling():  # The caller's own torch.compile is tracing this call, and compiles it itself.
            return engine.plain(args, kwargs, entry)
        if self.fallbacks and not engine.has_bindings() and (fallback := self._standing_fallback(args, kwargs, entry)):
            return self._split.run_plainly(self, fallback, args, kwargs, entry)
        try:
            outline, leaves = outline_arguments(args, kwargs)
            binding = engine.find((outline, private.modes(), entry), leaves)
            binding, given = (binding, leaves) if binding else engine.find_loose(args, kwargs, entry)
            found: Binding | Fallback | None = binding
            if binding is None or binding.executable.is_promise:
                found, given = self._resolve(binding, leaves.tensors, args, kwargs, entry), None
            if type(found) is Binding:
                given = given or outline_arguments(args, kwargs, found.places)[1]
                return self._run(found, given, outline, leaves.tensors, entry)
        except Unsupported as error:
            if engine.config.fullgraph:
                raise
            found = fallback_for(error, engine)
        except RunError as error:
            from .refusals import after_refusal

            assert isinstance(found, Binding)
            return after_refusal(error, found, lambda: self.run_wholly_plain(args, kwargs, entry))
        if isinstance(found, Fallback):
            return self._split.run_plainly(self, found, args, kwargs, entry)
        return self.run_wholly_plain(args, kwargs, entry)

    def prepare(
        self, tensors: list[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry
    ) -> Outcome | Fallback | None:
        """Acquire the executable of a rehearsed call as a call would, without running it."""
        self._calls += 1
        found = self._resolve(None, tensors, args, kwargs, entry, prepares=True)
        if isinstance(found, Fallback):
            self.keep(found, args, kwargs, entry)
        return self.engine.holdings.outcome_of(found.executable) if isinstance(found, Binding) else found

    def has_only_plain_hooks(self) -> bool:
        """Whether its forward is compiled, inside hooks that run plainly."""
        is_forward_plain = any(entry == "past hooks" for entry, *_ in self.fallbacks)
        return not is_forward_plain and any(binding.entry == "past hooks" for binding in self.engine.bindings())

    def run_wholly_plain(self, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry) -> Any:
        return children.call_routed(None, self.engine.plain, (args, kwargs, entry), {})

    def keep(self, fallback: Fallback, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry) -> None:
        """Call this once the plain forward has worked. A call that fails in eager too says nothing about the model."""
        situation = self._situation(args, kwargs, entry)
        if self.fallbacks.get(situation) is not fallback:
            self.fallbacks = dict([*self.fallbacks.items()][-_MAX_SITUATIONS:]) | {situation: fallback}

    def _run(
        self, binding: Binding, leaves: tree.Leaves, outline: tree.Outline, tensors: list[Tensor], entry: Entry
    ) -> Any:
        """`leaves` are as the binding takes them. The outline and its tensors leave nothing loose."""
        start, recompute = time.perf_counter(), None
        if binding.executable.details.gradients:
            from .again import recompute_for

            recompute = recompute_for(binding, partial(self.engine.plain, entry=entry), outline, tensors)
        result = binding.rebuild(binding.run(leaves.tensors, (), recompute), leaves)
        self.seconds += time.perf_counter() - start
        return result

    def _resolve(
        self,
        found: Binding | None,
        tensors: list[Tensor],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        entry: Entry,
        prepares: bool = False,
    ) -> Binding | Fallback | None:
        """What to do where no binding can run. None means that all of this module runs plainly, this once."""
        if children.must_be_plain():
            return None
        if fallback := self._standing_fallback(args, kwargs, entry):
            return fallback
        situation = self._situation(args, kwargs, entry)
        if self._is_child and not found:
            if any(type(tensor) is Tensor and not tensor.numel() for tensor in tensors[:1]):
                return None  # Size 0 would take an executable of its own, for no work.
            if fallback := self._past_a_bound(situation):
                return fallback
        earlier, start = self.fallbacks.get(situation), time.perf_counter()
        try:
            binding = (
                self.engine.bind(args, kwargs, entry) if prepares else self.engine.resolve(found, args, kwargs, entry)
            )
        except CacheMiss:
            if not earlier:
                raise
            return Fallback(earlier.reason, earlier.patience * _PATIENCE_GROWTH)
        except (CompileError, Unsupported) as error:
            config = self.engine.config  # A server with on_miss="eager" goes on answering in any case.
            if type(error) is CompilerMissing or (config.fullgraph and config.on_miss != "eager"):
                raise
            return fallback_for(error, self.engine, earlier.patience * _PATIENCE_GROWTH if earlier else 1)
        finally:
            self._split.seconds -= (time.perf_counter() - start) * self._split.is_running()
        if earlier and (binding or self.engine.has_bindings()):
            self.fallbacks = {other: fallback for other, fallback in self.fallbacks.items() if other != situation}
            if not self.fallbacks and not self._is_child:  # The model is whole now, so its parts are of no more use.
                self._split.parts = {}
        if binding and self._is_child:
            self._keys.setdefault(situation, set()).add(binding.executable.key)
        return binding

    def _past_a_bound(self, situation: Any) -> Fallback | None:
        self._replays += 1
        if len(self._keys.get(situation, ())) >= MAX_EXECUTABLES_A_PART:
            cause = f"it has needed {MAX_EXECUTABLES_A_PART} executables, and would need another"
        elif self._replays > max(_MAX_REPLAYS_A_PART, self._calls / 4):
            cause = "an attribute or an argument that is no tensor keeps changing, and each change costs a replay"
        else:
            return None
        return Fallback(f"{line_of(self.engine.model)} runs plainly: {cause}", float("inf"), tries_children=False)

    def _standing_fallback(self, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry) -> Fallback | None:
        fallback = self.fallbacks.get(self._situation(args, kwargs, entry)) if self.fallbacks else None
        if fallback is None or fallback.calls_left <= 0:
            return None
        fallback.calls_left -= 1
        return fallback

    def _situation(self, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry) -> Any:
        """What a fallback holds for. It is coarse, since a fallback that is applied too widely costs only speed."""
        values = (value if type(value) is bool else type(value) for value in (*args, *kwargs.values()))
        return entry, private.modes(), self.engine.model.training, *kwargs, *values


def fallback_for(error: Exception, engine: Engine, patience: float = 1) -> Fallback:
    if isinstance(error, Obstacle):
        reason = error.reason
    else:
        reason = f"{line_of(engine.model)} cannot be compiled: {str(error).splitlines()[0]}"
    holds_for_children = isinstance(error, (UnsupportedMode, ToolkitMissing))
    return Fallback(reason, patience, tries_children=not (engine.config.fullgraph or holds_for_children))
