"""A dry run: a model's forward on stand-ins, for an `Interceptor`, after which the model is as it was.

The forward runs on the user's own modules with their own weights: the interceptor swaps tensors inside each torch call,
so a thread that calls the plain model meanwhile sees nothing of it. A copy of the modules would not do, as code that
asks `layer is target` would go another way on it.

A forward can be skipped only if all that it does is understood. A `Barrier` halts it at anything else, before that
happens, and the dry run then raises `Obstacle`.
"""

import contextlib
import contextvars
import enum
import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import collector
from ..arguments import tree
from ..arguments.call import build_with
from ..arguments.identities import Copier, Identities
from ..compat import attention, compiling, encoders, gil, instructions, private, purity
from ..errors import Obstacle
from ..guards import natives
from ..guards.effects import Barrier, Halt, Stop, Write
from ..guards.reach import AN_ARGUMENT, Reach
from ..guards.snapshot import ABSENT, Notes
from . import interrupts
from .baseline import Baseline, baseline_of
from .calls import tensors_in
from .forward import Forward
from .intercept import Interceptor

if TYPE_CHECKING:
    from ..guards.vigil import Vigil

_AskForTurn = Callable[[int], None]


class Assignment(NamedTuple):
    """`self.buffer = new` in a forward."""

    table: dict[str, Any]
    name: str
    old: Tensor
    output: int
    """The index of the new value among the tensors that the executable returns."""


class DryRun(NamedTuple):
    """What a call needs beside the executable."""

    interceptor: Interceptor
    reach: Reach
    result: tree.Outline
    updates: list[tuple[int, tree.Outline]]
    """The boxes among the arguments that the forward changed, such as a KV cache, and what each holds afterwards."""
    assignments: list[Assignment]
    writes: list[Write]
    """The constants that the forward assigns, such as a table that it builds on first use."""
    read_in_backward: Notes
    identities: Identities
    vigil: Vigil | None
    """It is kept only until the baseline is made."""
    baseline: Baseline = Baseline()


class _BeginAgain(Stop):
    """What halted a dry run has been put right."""


def begun_again_as_needed[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """For each caller of `dry_run`, so that none keeps anything of a run that stopped to make a lazy import."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        while True:
            with contextlib.suppress(_BeginAgain):
                return function(*args, **kwargs)

    return call


def dry_run(forward: Forward, intercept: Callable[[bool], Interceptor], is_slow: bool = False) -> DryRun:
    """`intercept(is_second)` makes the interceptor for the first pass and, if that assigned anything, for a second.

    If another thread has run meanwhile, all is done again with a `Vigil`. A run that `is_slow` has one from the start.
    """
    if not instructions.are_known():
        raise Obstacle(forward.line, "this release of Orchestrate cannot follow the instructions of this Python")
    switches = gil.switches()
    if switches is gil.UNKNOWN and threading.active_count() > 1:
        raise Obstacle(forward.line, "other threads may change what it reads, and this Python hides when they run")
    try:
        with interrupts.held(), collector.paused():
            if not is_slow:
                count = switches.value
                run = _run_passes(forward, intercept, None)
                if switches.value == count:
                    return run
            with gil.turn.at_least(0) as ask_for_turn:
                return _run_passes(forward, intercept, ask_for_turn)
    except Halt as halt:
        if halt.remedy():
            raise _BeginAgain from None
        raise Obstacle(halt.place or forward.line, halt.cause) from None


def _run_passes(forward: Forward, intercept: Callable[[bool], Interceptor], ask_for_turn: _AskForTurn | None) -> DryRun:
    """With `ask_for_turn`, each pass has a vigil."""
    after_writes = Baseline()
    with contextlib.ExitStack() as undo:
        first = _one_pass(forward, lambda: intercept(False), ask_for_turn, undo)
        if first.writes:
            second = _one_pass(forward, lambda: intercept(True), ask_for_turn, undo)
            own, again = first.interceptor, second.interceptor
            if second.writes or own.computation() != again.computation(own.constants):
                name = (second.writes or first.writes)[0].name
                raise Halt(None, f"it changes `{name}`, which an executable cannot repeat")
            after_writes = baseline_of(second, first)
    return first._replace(baseline=baseline_of(first, first).followed_by(after_writes), vigil=None)


def _one_pass(
    forward: Forward, intercept: Callable[[], Interceptor], ask_for_turn: _AskForTurn | None, undo: contextlib.ExitStack
) -> DryRun:
    """What the forward has assigned stays until `undo` is closed."""
    with (
        compiling.as_compiling(),
        encoders.as_in_eager(),
        attention.masks_as_in_eager(),
        torch.inference_mode(False),
        torch.set_grad_enabled(forward.mode != "inference"),
    ):
        return _run_once(forward, intercept(), ask_for_turn, undo)


def _run_once(
    forward: Forward, interceptor: Interceptor, ask_for_turn: _AskForTurn | None, undo: contextlib.ExitStack
) -> DryRun:
    """`origins.users_line` knows this frame by its name."""
    interceptor.reach = reach = Reach(forward.model, forward.call.shared())
    for found in reach.opaque.get(AN_ARGUMENT, {}).values():
        raise Halt(
            None, f"it is given an object of type {type(found).__name__}, whose state or effects no guard can see"
        )
    copier = forward.call.builder(Copier, interceptor.inputs, interceptor.stand_ins)
    args, kwargs, boxes = build_with(copier, forward.call.outline)
    before = [_identities(box) for box in boxes]
    barrier, modes = Barrier(reach, interceptor.is_constant, bool(interceptor.stand_ins)), private.modes()
    barrier.copies = {identity: copier.values[at] for identity, at in copier.copies.items()}
    inputs = zip(interceptor.inputs, forward.call.inputs, strict=True)
    barrier.parameters = {id(stand_in) for stand_in, given in inputs if type(given) is nn.Parameter}
    if ask_for_turn:
        from ..guards.vigil import Vigil

        barrier.vigil = Vigil(reach, Forward.run.__code__, barrier.places_written, ask_for_turn)
        interceptor.copies_arguments = True
    vigil, classes = barrier.vigil, [*map(type, boxes)]
    try:
        with barrier.following(), interceptor:
            context = contextvars.copy_context()  # It is copied here, since torch keeps a trace's settings in it.
            result = context.run(forward.run, args, kwargs)
        if failure := barrier.halt or interceptor.failure:
            raise failure
        barrier.after_line(sys._getframe())  # A constant that was assigned may have been written to since.
        if forward.call.found_read:  # The halt has been caught, by the model or by a library.
            raise Halt(None, f"it reads `{min(forward.call.found_read)}`")
        if [*map(type, boxes)] != classes:
            raise Halt(None, "it changes the class of an argument, which an executable cannot repeat")
        _require_same_settings(reach, context, modes)
        leaves = _Results(boxes, interceptor, {} if forward.update else copier.copies)  # A step splits its arguments.
        changed = [index for index, box in enumerate(boxes) if _identities(box) != before[index]]
        updates = [(index, leaves.outline_box(boxes[index])) for index in changed]
        outline = leaves.outline(result)
        assignments = [Assignment(*each[:3], leaves.outline(each.new)) for each in barrier.release_buffers()]
        barrier.begin_backward(boxes)
        with barrier.following():  # A hand-written backward runs in here.
            interceptor.finish(leaves.tensors, forward.update.loss_of(result) if forward.update else None)
    except Exception:
        if barrier.halt:  # The model has caught it, and raised something else.
            raise barrier.halt from None
        raise
    finally:
        barrier.copies = {}  # They may hold stand-ins, and the interceptor keeps the barrier.
        barrier.vigil = None  # It refers to the barrier, and that cycle would keep replaced weights in memory.
        barrier.release_buffers()
        writes = barrier.writes()
        for write in writes:
            undo.callback(write.undo)
        polluted = _clear_polluted_caches(reach, interceptor)
    if polluted:
        raise Halt(None, f"it keeps a computed tensor in the cache of `{polluted}`, which an executable cannot repeat")
    reach.finish()
    writes = [write for write in writes if write.changes_anything()]
    return DryRun(
        interceptor, reach, outline, updates, assignments, writes, barrier.read_in_backward, leaves.identities, vigil
    )


def _require_same_settings(reach: Reach, context: contextvars.Context, modes: Any) -> None:
    for variable, value in context.items():
        if id(variable) in reach.seen and variable.get(ABSENT) is not value:
            raise Halt(None, f"it leaves the ContextVar `{variable.name}` changed, which an executable cannot repeat")
    if private.modes() != modes:
        raise Halt(None, "it leaves one of torch's modes changed, which an executable cannot repeat")


def _clear_polluted_caches(reach: Reach, interceptor: Interceptor) -> str | None:
    """Empty each `lru_cache` that has taken a stand-in, and name one."""
    name = None
    for function in reach.cached_functions.values():
        table, held = purity.cache_of(function)
        if any(map(interceptor.is_computed, tensors_in([[*table], held]))):
            function.cache_clear()
            name = function.__name__
    return name


class _Results(tree.Leaves):
    """Each call makes its result anew from the outline, so the outline may keep only what was there before."""

    def __init__(self, boxes: list[Any], interceptor: Interceptor, copies: dict[int, int]) -> None:
        super().__init__(boxes, interceptor.size_text)
        self._seen, self._has_stand_ins = interceptor.reach.seen, bool(interceptor.stand_ins)
        self.identities = Identities()
        self._copies = copies
        self._first: dict[int, int] = {}  # By the id of a tuple or a free number, that of its first outline.

    def outline(self, value: Any) -> tree.Outline:
        outline = self._outline(value)
        if type(outline) is int:
            return outline
        if id(value) in self._copies:
            self.identities.given[id(outline)] = self._copies[id(value)]
        elif (outline[0] == tree.TUPLE and id(value) in self._seen) or _is_a_rebuilt_constant(value):
            self.identities.held[id(outline)] = value
        elif outline[0] in (tree.TUPLE, tree.SIZE) and self._first.setdefault(id(value), id(outline)) != id(outline):
            self.identities.repeated[id(outline)] = self._first[id(value)]
        return outline

    def _outline(self, value: Any) -> tree.Outline:
        if self._has_stand_ins:
            from .stand_ins import FreeFloat, Unread

            if isinstance(value, FreeFloat):
                return tree.SIZE, value.text
            if isinstance(value, Unread):
                return super().outline(value)
        if id(value) in self._seen and not isinstance(value, (Tensor, tuple)):
            return tree.OPAQUE, tree.Identity(value)
        outline = super().outline(value)
        is_unchanging = type(value) in natives.ATOMS or isinstance(value, type)
        if type(outline) is not int and outline[0] == tree.OPAQUE and not is_unchanging:
            raise Halt(None, f"it returns a new object of type {type(value).__name__}, which an executable cannot make")
        return outline

    def outline_box(self, box: Any) -> tree.Outline:
        outline = super().outline_box(box)
        for key in outline[2]:
            if id(key) in self._copies:
                self.identities.given[id(key)] = self._copies[id(key)]
            if not self._can_be_kept(key):
                raise Halt(None, f"it returns a new {type(key).__name__} as a key, which an executable cannot make")
        return outline

    def _can_be_kept(self, key: Any) -> bool:
        if isinstance(key, tuple):
            return all(map(self._can_be_kept, key))
        return type(key) in natives.ATOMS or id(key) in self._seen or isinstance(key, (type, enum.Enum, np.generic))


def _is_a_rebuilt_constant(value: Any) -> bool:
    """An outline would give a copy of these, and they may be the model's own."""
    return type(value) in (float, complex) or (type(value) is torch.Size and {*map(type, value)} <= {int})


def _identities(box: Any) -> tuple[Any, ...]:
    keys, items, attributes = tree.contents(box)
    return keys, [*attributes], [*map(tree.Identity, (*items, *attributes.values()))]
