"""A compiled model, as the tree of its parts.

A forward that is wholly understood is one executable. Any other runs plainly, on every call, and each module that it
calls is judged in the same way, as is the forward itself without its hooks. That one mechanism serves branches on
values, side effects, hidden state, FSDP, tensors that no executable can take, and builds that fail.
"""

import atexit
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import settings
from ..acquire.request import Config
from ..capture.forward import Entry, can_leave_hooks_out, way_in
from ..compat import children
from ..errors import CompileError, CompilerMissing, Unsupported
from ..outcome import Outcome
from ..timing.log import logger
from .engine import Engine
from .part import Fallback, Part, fallback_for

_MAX_GUESTS = 256
"""Parts that are not among the model's modules. Each is kept alive, so a forward must not add them without end."""


class Split:
    def __init__(self, model: nn.Module, config: Config) -> None:
        self.root = Part(self, "", Engine(model, config))
        self.parts: dict[int, Part] = {}
        """The children that have been called, by the ids of their modules."""
        self.seconds = 0.0
        """Spent in the model's own forward where that ran plainly, and in its other methods, but for acquiring."""
        self._names: dict[int, tuple[str, nn.Module]] = {}
        self._strangers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._has_warned = False
        self._last_plain: tuple[Part, Fallback] | None = None

    def run_plainly(
        self, part: Part, fallback: Fallback, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Entry
    ) -> Any:
        router = self._route if fallback.tries_children and not children.must_be_plain() else None
        model = part.engine.model
        leaves_hooks_out = router and can_leave_hooks_out(model, entry)
        plain = children.hooks_around(model, part.past_hooks) if leaves_hooks_out else way_in(model, entry)
        result = self._timed(router, plain, args, kwargs)
        part.keep(fallback, args, kwargs, entry)
        if part is not self.root:
            self._last_plain = part, fallback  # The last to end lies outermost.
        elif not self._has_warned:
            self._warn(part, fallback)
        return result

    def call_with_parts(self, method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call one of the model's other methods, such as `generate`. The children that it calls itself are parts."""
        if children.must_be_plain() or torch.compiler.is_dynamo_compiling():
            return method(*args, **kwargs)
        result = self._timed(self._route, method, args, kwargs)
        if self._last_plain and not self._has_warned and not self.is_running():
            self._warn(*self._last_plain)
        return result

    def is_running(self) -> bool:
        """Whether this thread is inside a plain forward or another method of the model, whose time is being taken."""
        return children.present_router() == self._route

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
        """The outcome is the model's or, if that is split, sums up its parts'."""
        try:
            return self.root.engine.prepare(args, kwargs)
        except (CompileError, Unsupported) as error:
            if isinstance(error, CompilerMissing) or self.root.engine.config.fullgraph:
                raise
            fallback = fallback_for(error, self.root.engine)
        from .preparing import prepare_parts

        outcome = prepare_parts(self, fallback, args, kwargs)
        self.root.keep(fallback, args, kwargs, "call")
        if not self._has_warned:
            self._warn(self.root, fallback)
        return outcome

    def close(self) -> None:
        self.root.engine.close()
        self.root.fallbacks, self.parts, self._names, self.seconds = {}, {}, {}, 0.0
        self._last_plain = None

    def part_for(self, module: nn.Module) -> Part | None:
        """None for a module that is not judged, and simply runs. The modules that it calls may still be."""
        if part := self.parts.get(id(module)):
            return part
        if _is_one_operation(module) or module is self.root.engine.model:
            return None
        if id(module) not in self._names and not self._adopts(module):
            return None
        root = self.root.engine
        # The user's `dynamic` names the arguments of the model, which mean nothing to a child.
        config = root.config._replace(dynamic={}, frees_axes="on change")
        part = Part(self, self._names[id(module)][0], Engine(module, config, holdings=root.holdings))
        return self.parts.setdefault(id(module), part)

    def _adopts(self, module: nn.Module) -> bool:
        """Look for a module among the model's. One from elsewhere, such as a function's closure, counts once it is met
        again. That leaves out those that a forward makes anew each time, such as a slice of a Sequential.
        """
        members = {id(each): (name, each) for name, each in self.root.engine.model.named_modules()}
        if id(module) not in members and self._strangers.get(id(module)) is not module:
            self._strangers[id(module)] = module
            return False
        guests = {key: named for key, named in self._names.items() if named[0].startswith("<")}
        if id(module) not in members and len(guests) >= _MAX_GUESTS:
            return False
        self._names = {id(module): (f"<{type(module).__name__}>", module)} | guests | members
        self.parts = {identity: part for identity, part in self.parts.items() if identity in self._names}
        return True

    def _route(self, module: nn.Module) -> Callable[..., Any] | None:
        part = self.part_for(module)
        return part.as_child if part and not children.will_be_recomputed() else None

    def _timed(self, router: children.Router | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return children.call_routed(router, function, args, kwargs)
        finally:
            if not self.is_running():
                self.seconds += time.perf_counter() - start

    def _warn(self, part: Part, fallback: Fallback) -> None:
        self._has_warned, self._last_plain = True, None
        model = type(part.engine.model).__name__
        way = "and its children are compiled where they can be" if fallback.tries_children else "as a whole"
        logger.warning("%s runs plainly, %s (see orchestrator.explain): %s", model, way, fallback.reason)
        if settings.environment("COLLECT"):
            atexit.register(self._report_if_nothing_compiled, model, fallback.reason)

    def _report_if_nothing_compiled(self, model: str, reason: str) -> None:
        from ..acquire.background import report_failure

        holdings = self.root.engine.holdings
        if not holdings.loaded and not holdings.outcomes:
            report_failure(model, reason)


def _is_one_operation(module: nn.Module) -> bool:
    """One of torch's own layers, with no children, is one kernel as it is. An executable would add only its guards."""
    return type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None
