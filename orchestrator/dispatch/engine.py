"""The executables of one model, and the choice among them on each call."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..acquire.acquire import acquire
from ..acquire.executable import Executable
from ..acquire.request import Config, Request
from ..arguments.call import Call, Dynamic, outline_arguments, parameter_names, require_no_foreign_modes
from ..compat import children, private
from ..errors import CompileError, UsageError
from ..guards.snapshot import Snapshot
from ..outcome import Outcome
from ..timing.log import logger
from .binding import Binding, Plan

if TYPE_CHECKING:
    from ..api.update import Update
    from ..arguments import tree

MAX_EXECUTABLES = 256
"""A process that keeps meeting new shapes closes the oldest executable past this count."""
_MAX_BINDINGS_A_KEY = 8
_MAX_KEYS = 1024
_EXECUTABLES_BEFORE_ADVICE = 8
_REPLAYS_BEFORE_ADVICE = 32


class Engine:
    def __init__(self, model: nn.Module, config: Config, update: "Update | None" = None) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"the model is a {type(model).__name__}; expected a torch.nn.Module")
        self.model, self.config, self.update = model, config, update
        self.outcomes: list[Outcome] = []
        self.loaded: dict[str, Executable] = {}
        self.infer_axes: Callable[[Call], Dynamic] = lambda call: {}
        """Stands in for `dynamic`."""
        # Calls read this without the lock, so it is replaced and never changed.
        self._bindings: dict[Any, tuple[Binding, ...]] = {}
        self._lock = threading.RLock()
        self._untraceable: set[Any] = set()
        self._variants: dict[str, dict[str, str]] = {}  # For each recipe, the shapes of each executable.
        self._replays = 0
        _engines.add(self)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], hooks: bool = True) -> Any:
        outline, leaves = outline_arguments(args, kwargs)
        binding = self.find((outline, private.modes(), hooks), leaves.tensors)
        if binding is None or binding.executable.is_promise:
            binding = self.resolve(binding, args, kwargs, hooks)
            if binding is None:
                return self.plain(args, kwargs, hooks)
        return binding.rebuild(binding.run(leaves.tensors), leaves)

    def plain(self, args: Sequence[Any], kwargs: Mapping[str, Any], hooks: bool = True) -> Any:
        return (self.model if hooks else self.model.forward)(*args, **kwargs)

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
        executable: Any = self._bind(args, kwargs, hooks=True).executable
        if executable.is_promise:
            return Outcome("pending", executable.key, "", executable.reason)
        return next(outcome for outcome in reversed(self.outcomes) if outcome.key == executable.key)

    def close(self) -> None:
        with self._lock:
            self._bindings, self.loaded = {}, {}

    def bindings(self) -> list[Binding]:
        return [binding for bindings in self._bindings.values() for binding in bindings]

    def kind(self, outline: "tree.Outline", hooks: bool = True) -> Any:
        """All about a call that must be equal, but its shapes."""
        return outline, private.modes(), self.update.structure() if self.update else hooks

    def find(self, kind: Any, tensors: list[Tensor]) -> Binding | None:
        try:
            exact = self._bindings.get((kind, (*map(Tensor.size, tensors),)))
        except (RuntimeError, TypeError):  # Nested or symbolic tensors have no plain shape.
            return None
        for binding in exact or ():
            if binding.accepts(tensors):
                return binding
        for binding in self._bindings.get((kind, None), ()):
            if binding.accepts(tensors):
                return binding
        return None

    def resolve(
        self, found: Binding | None, args: Sequence[Any], kwargs: Mapping[str, Any], hooks: bool = True
    ) -> Binding | None:
        """A binding that can run, where `find` gave none. None means that the plain model answers."""
        if children.must_be_plain():  # This is a part of a model that is being compiled whole.
            return None
        if self.config.on_miss != "eager":
            return self._bind(args, kwargs, hooks)
        kind = self.kind(outline_arguments(args, kwargs)[0], hooks)
        if (found and not found.executable.is_kept) or kind in self._untraceable:
            return None
        if not self._lock.acquire(blocking=False):  # Another thread is tracing.
            return None
        try:
            binding = self._bind(args, kwargs, hooks)
        except CompileError as error:
            from ..acquire.background import report_failure

            self._untraceable.add(kind)
            report_failure(type(self.model).__name__, str(error))
            return None
        finally:
            self._lock.release()
        return None if binding.executable.is_promise else binding

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], hooks: bool) -> Binding:
        outline, leaves = outline_arguments(args, kwargs)
        kind = self.kind(outline, hooks)
        with self._lock, children.plainly():
            if kept := [key for key, executable in self.loaded.items() if executable.is_kept]:
                self._forget(kept)
            if binding := self.find(kind, leaves.tensors):
                return binding
            require_no_foreign_modes()
            parameters = parameter_names(self.model.forward)
            call = Call(parameters, args, kwargs)
            try:
                binding = self._acquire(call, hooks)
            except CompileError:
                if all(tensor.is_contiguous() for tensor in call.inputs):
                    raise  # Otherwise a view may work only with the strides as they are.
            if not binding or not binding.can_lay_out(call.inputs):
                binding = self._acquire(Call(parameters, args, kwargs, exact=True), hooks)
            self._forget([key for key in [*self.loaded][:-MAX_EXECUTABLES] if key != binding.executable.key])
            key = kind, None if binding.is_free else (*map(Tensor.size, leaves.tensors),)
            self._bindings = self._bindings | {key: (binding, *self._bindings.get(key, ()))[:_MAX_BINDINGS_A_KEY]}
            return binding

    def _acquire(self, call: Call, hooks: bool) -> Binding:
        config = self.config._replace(dynamic=self.config.dynamic or self.infer_axes(call))
        request = Request(self.model, config, call, self.update, hooks)
        executable, match, outcome = acquire(request, self.loaded)
        self.loaded[executable.key] = executable
        if outcome:
            self.outcomes.append(outcome)
            self._advise(request, outcome.key)
        else:
            self._count_replay()
        interceptor, reach, result, updates, assignments = match.run
        # A buffer that is held elsewhere too stays watched, since after this call the two will be different tensors.
        if all(reach.notes.count(assignment.old) == 1 for assignment in assignments):
            for table in {id(assignment.table): assignment.table for assignment in assignments}.values():
                reach.notes.leave_out(table, [each.name for each in assignments if each.table is table])
        snapshot = Snapshot(reach.notes)
        snapshot = next((other for other in self._snapshots() if other.can_stand_for(snapshot)), snapshot)
        shapes, captured = match.recording.shapes, interceptor.captured
        plan = Plan(shapes, match.conditions, interceptor.reads_layout, captured, result, updates, assignments)
        binding = Binding(executable, call, plan, snapshot, [*interceptor.consulted.values()])
        binding.listing = request.listing()
        return binding

    def _snapshots(self) -> set[Snapshot]:
        return {binding.snapshot for binding in self.bindings()}

    def _forget(self, keys: list[str]) -> None:
        """Drop these executables, and the bindings that are too old or hold weights which the model has let go."""
        for key in keys:
            del self.loaded[key]
        outdated = {snapshot for snapshot in self._snapshots() if not snapshot.has_same_weights()}
        if keys or outdated or len(self._bindings) > _MAX_KEYS:
            self._bindings = {
                key: tuple(
                    old for old in bindings if old.snapshot not in outdated and old.executable.key in self.loaded
                )
                for key, bindings in [*self._bindings.items()][-_MAX_KEYS:]
            }

    def _advise(self, request: Request, key: str) -> None:
        seen = self._variants.setdefault(request.recipe, {})
        if len(seen) < _EXECUTABLES_BEFORE_ADVICE:
            seen[key] = request.exact_bucket
            if len(seen) == _EXECUTABLES_BEFORE_ADVICE:
                advice = "a number that keeps changing should be passed as a tensor"
                if len({*seen.values()}) > len(seen) / 2:
                    name = request.call.names[0]
                    advice = f"with free axes, as in dynamic={{{name!r}: {{0: 'batch'}}}}, one serves every shape"
                logger.warning("%s has needed %d executables; %s", type(self.model).__name__, len(seen), advice)

    def _count_replay(self) -> None:
        self._replays += 1
        if self._replays == _REPLAYS_BEFORE_ADVICE:
            logger.warning(
                "an attribute or an argument of %s that is no tensor keeps changing, and each change costs a replay",
                type(self.model).__name__,
            )


def _renew_locks() -> None:
    """The thread that held one does not exist in a forked child."""
    for engine in _engines:
        engine._lock = threading.RLock()


_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
