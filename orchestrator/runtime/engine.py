"""The executables of one model, and the choice among them on each call."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..errors import CompileError, UsageError
from ..outcome import Outcome
from ..timing.log import logger
from . import private, tree
from .acquire import acquire
from .binding import Binding
from .call import Call, outline_arguments, require_no_foreign_modes
from .executable import Executable
from .request import Config, Request

if TYPE_CHECKING:
    from .update import Update

MAX_EXECUTABLES = 256
"""A process that keeps meeting new shapes closes the oldest executable past this count."""
_MAX_BINDINGS_A_KEY = 8
_MAX_KEYS = 1024
_SHAPES_BEFORE_ADVICE = 8
_shape_of = Tensor.size


class Engine:
    def __init__(self, model: nn.Module, config: Config, update: "Update | None" = None) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"the model is a {type(model).__name__}; expected a torch.nn.Module")
        self.model, self.config, self.update = model, config, update
        self.outcomes: list[Outcome] = []
        self.loaded: dict[str, Executable] = {}
        # Calls read these without the lock, so a value is replaced and never changed.
        self._bindings: dict[Any, tuple[Binding, ...]] = {}
        self._lock = threading.RLock()
        self._static_shapes: dict[str, set[str]] = {}
        _engines.add(self)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], hooks: bool = True) -> Any:
        outline, leaves = outline_arguments(args, kwargs)
        binding = self.find((outline, private.modes(), hooks), leaves.tensors)
        if binding is None:
            if private.is_observing():  # This is a part of a model that is being compiled whole.
                return self.plain(args, kwargs, hooks)
            binding = self.bind(args, kwargs, hooks)
        return binding.rebuild(binding.run(leaves.tensors), leaves)

    def plain(self, args: Sequence[Any], kwargs: Mapping[str, Any], hooks: bool) -> Any:
        return (self.model if hooks else self.model.forward)(*args, **kwargs)

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
        key = self.bind(args, kwargs).executable.key
        return next(outcome for outcome in reversed(self.outcomes) if outcome.key == key)

    def close(self) -> None:
        with self._lock:
            self._bindings, self.loaded = {}, {}

    def find(self, kind: Any, tensors: list[Tensor]) -> Binding | None:
        """`kind` holds all that must be equal, but the shapes."""
        for binding in self._bindings.get((kind, None), ()):
            if binding.accepts(tensors):
                return binding
        try:
            shapes = (*map(_shape_of, tensors),)
            candidates = self._bindings.get((kind, shapes), ())
        except (RuntimeError, TypeError):  # Nested or symbolic tensors have no plain shape.
            return None
        for binding in candidates:
            if binding.accepts(tensors):
                return binding
        return None

    def kind(self, outline: tree.Outline, hooks: bool = True) -> Any:
        return (outline, private.modes(), self.update.structure() if self.update else hooks)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], hooks: bool = True) -> Binding:
        outline, leaves = outline_arguments(args, kwargs)
        kind = self.kind(outline, hooks)
        with self._lock:
            if binding := self.find(kind, leaves.tensors):
                return binding
            require_no_foreign_modes()
            call = Call(self.model, args, kwargs)
            is_contiguous = all(tensor.is_contiguous() for tensor in call.inputs)
            try:
                binding = self._acquire(call, hooks)
            except CompileError:
                if is_contiguous:
                    raise  # Otherwise a view may work only with the strides as they are.
            if not binding or not binding.can_lay_out(call.inputs):
                binding = self._acquire(Call(self.model, args, kwargs, exact=True), hooks)
            self._keep((kind, None if binding.is_free else (*map(_shape_of, leaves.tensors),)), binding)
            return binding

    def _acquire(self, call: Call, hooks: bool) -> Binding:
        request = Request(self.model, self.config, call, self.update, hooks)
        executable, match, outcome = acquire(request, self.loaded)
        self.loaded[executable.key] = executable
        if outcome:
            self.outcomes.append(outcome)
            self._advise(request, match.bucket)
        snapshots = {binding.snapshot: None for bindings in self._bindings.values() for binding in bindings}
        return Binding(executable, call, match.recording.shapes, match.conditions, match.observation, snapshots)

    def _keep(self, key: Any, new: Binding) -> None:
        """Add a binding, and drop what is too old, or holds weights that the model has let go."""
        for stale in [*self.loaded][:-MAX_EXECUTABLES]:
            if stale != new.executable.key:
                del self.loaded[stale]
        snapshots = {binding.snapshot for bindings in self._bindings.values() for binding in bindings}
        outdated = {snapshot for snapshot in snapshots if not snapshot.has_same_weights()}
        kept = {}
        for old_key, bindings in [*self._bindings.items()][-_MAX_KEYS:]:
            alive = (old for old in bindings if old.snapshot not in outdated and old.executable.key in self.loaded)
            kept[old_key] = tuple(alive)
        kept[key] = (new, *kept.pop(key, ()))[:_MAX_BINDINGS_A_KEY]
        self._bindings = kept

    def _advise(self, request: Request, bucket: str) -> None:
        seen = self._static_shapes.setdefault(request.recipe, set())
        if bucket == request.exact_bucket and len(seen) < _SHAPES_BEFORE_ADVICE and not self.config.dynamic:
            seen.add(bucket)
            if len(seen) == _SHAPES_BEFORE_ADVICE:
                logger.warning(
                    "%s has needed %d executables for different shapes; with free axes one serves all, as in "
                    "orchestrator.compile(model, dynamic={%r: {0: 'batch'}})",
                    type(self.model).__name__,
                    len(seen),
                    request.call.names[0],
                )


def _renew_locks() -> None:
    """The thread that held one does not exist in a forked child."""
    for engine in _engines:
        engine._lock = threading.RLock()


_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
