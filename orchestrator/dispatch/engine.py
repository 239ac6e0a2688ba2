"""The executables of one module's whole forward, and the choice among them on each call."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..acquire.acquire import acquire
from ..acquire.changes import Changes
from ..acquire.request import Config, Request
from ..arguments import tree
from ..arguments.call import Call, Dynamic, outline_arguments, parameter_names, require_no_foreign_modes
from ..arguments.loose import Places
from ..capture.forward import Entry, line_of, way_in
from ..compat import children, private
from ..errors import Obstacle, UsageError
from ..outcome import Outcome
from .advice import Advice
from .binding import Binding, make_binding
from .holdings import Holdings

if TYPE_CHECKING:
    from ..api.update import Update

_MAX_BINDINGS_A_KEY = 8
# A forward may need the very value of a loose number, as the count of a loop, and then each value has a binding.
_MAX_BINDINGS_A_LOOSE_KEY = 64
_MAX_KEYS = 1024


class Engine:
    """The engines of a split model's parts share their `holdings`."""

    def __init__(
        self, model: nn.Module, config: Config, update: Update | None = None, holdings: Holdings | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"the model is a {type(model).__name__}; expected a torch.nn.Module")
        self.model, self.config, self.update = model, config, update
        self.holdings = holdings or Holdings()
        self.infer_axes: Callable[[Call], Dynamic] = lambda call: {}
        """Stands in for `dynamic`."""
        self._advice = None if holdings else Advice()
        self._changes: dict[str, Changes] = {}  # By recipe.
        # Calls read these without the lock, so they are replaced and never changed.
        self._bindings: dict[Any, tuple[Binding, ...]] = {}
        self.loose_places: tuple[Places, ...] = ()
        """Each way in which a binding leaves arguments loose, the newest first."""

    def plain(self, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry = "call") -> Any:
        return way_in(self.model, entry)(*args, **kwargs)

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry = "call") -> Outcome:
        return self.holdings.outcome_of(self.bind(args, kwargs, entry).executable)

    def close(self) -> None:
        with self.holdings.lock:
            self._bindings, self._changes, self.loose_places = {}, {}, ()
            self.holdings.loaded.clear()

    def bindings(self) -> list[Binding]:
        return [binding for bindings in self._bindings.values() for binding in bindings]

    def has_bindings(self) -> bool:
        return bool(self._bindings)

    def kind(self, outline: tree.Outline, entry: Entry = "call") -> Any:
        """All about a call that must be equal, but its shapes."""
        return outline, private.modes(), self.update.structure() if self.update else entry

    def find(self, kind: Any, leaves: tree.Leaves) -> Binding | None:
        try:
            exact = self._bindings.get((kind, (*map(Tensor.size, leaves.tensors),)))
        except RuntimeError, TypeError:  # Nested or symbolic tensors have no plain shape.
            return None
        for binding in exact or ():
            if binding.accepts(leaves):
                return binding
        for binding in self._bindings.get((kind, None), ()):
            if binding.accepts(leaves):
                return binding
        return None

    def find_loose(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry = "call"
    ) -> tuple[Binding, tree.Leaves] | tuple[None, None]:
        """A binding that leaves some of these arguments loose, and the leaves as it takes them."""
        for places in self.loose_places:
            outline, leaves = outline_arguments(args, kwargs, places)
            if binding := self.find(self.kind(outline, entry), leaves):
                return binding, leaves
        return None, None

    def resolve(
        self, found: Binding | None, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry = "call"
    ) -> Binding | None:
        """A binding that can run, where `find` gave none. None means that the plain model answers for now."""
        if children.must_be_plain():  # This is a child of a model that is being compiled whole.
            return None
        if self.config.on_miss != "eager":
            return self.bind(args, kwargs, entry)
        if (found and not found.executable.is_kept) or not self.holdings.lock.acquire(blocking=False):
            return None  # A worker is building it, or another thread is tracing.
        try:
            binding = self.bind(args, kwargs, entry)
        finally:
            self.holdings.lock.release()
        return None if binding.executable.is_promise else binding

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry) -> Binding:
        outline, leaves = outline_arguments(args, kwargs)
        with self.holdings.lock, children.plainly():
            self._drop_outdated()
            if binding := self.find(self.kind(outline, entry), leaves) or self.find_loose(args, kwargs, entry)[0]:
                return binding
            require_no_foreign_modes()
            parameters = parameter_names(self.model.forward)
            call = Call(parameters, args, kwargs)
            try:
                binding, call = self._acquire(call, entry)
            except Obstacle as obstacle:
                if not obstacle.is_about_shapes or call.is_dense(call.inputs):
                    raise  # Otherwise a view may work only with the strides as they are.
            if not binding or not binding.can_lay_out(call.inputs):
                binding, call = self._acquire(Call(parameters, args, kwargs, exact=True), entry)
            if objection := binding.arguments.objection(call.leaves):
                raise Obstacle(line_of(self.model), objection)
            self._drop_outdated()
            self._keep(binding, call, entry)
            return binding

    def _acquire(self, call: Call, entry: Entry) -> tuple[Binding, Call]:
        """The binding, and the call in the form that it is for."""
        config = self.config._replace(dynamic=self.config.dynamic or self.infer_axes(call))
        request = Request(self.model, config, call, self.update, entry)
        request.has_users_axes = bool(self.config.dynamic)
        request.also_free(self.holdings.axes_to_free(request))
        request.changes = self._changes.setdefault(request.recipe, request.changes)
        request.changes.note(call)
        if config.frees_axes != "never" and not call.exact:
            request.carried = request.changes.numbers(call, of_every_argument=config.frees_axes == "always")
        executable, match, outcome = acquire(request, self.holdings.on(request.device))
        self.holdings.add(executable, outcome)
        if self._advice:
            self._advice.note(request, outcome)
        known = {binding.snapshots[0] for binding in self.bindings()}
        return make_binding(executable, match, known), match.request.call

    def _keep(self, binding: Binding, call: Call, entry: Entry) -> None:
        key = self.kind(call.outline, entry), None if binding.is_free else (*map(Tensor.size, call.leaves.tensors),)
        most = _MAX_BINDINGS_A_LOOSE_KEY if call.places else _MAX_BINDINGS_A_KEY
        self._bindings = self._bindings | {key: (binding, *self._bindings.get(key, ()))[:most]}
        if call.places:
            self.loose_places = (*dict.fromkeys((call.places, *self.loose_places)),)[:_MAX_BINDINGS_A_LOOSE_KEY]

    def _drop_outdated(self) -> None:
        """Drop the bindings that are too old, lack an executable, or hold weights which the model has let go."""
        loaded = self.holdings.drop_kept_promises()
        bindings = self.bindings()
        outdated = {each for each in {binding.snapshots[0] for binding in bindings} if not each.has_same_weights()}

        def stays(binding: Binding) -> bool:
            return binding.snapshots[0] not in outdated and binding.executable in loaded

        if len(self._bindings) > _MAX_KEYS or not all(map(stays, bindings)):
            newest = [*self._bindings.items()][-_MAX_KEYS:]
            self._bindings = {key: kept for key, held in newest if (kept := (*filter(stays, held),))}
