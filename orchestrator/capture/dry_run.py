"""Run a model's forward for an `Interceptor`, and leave the model as it was.

The forward runs on the user's own modules with their own weights: the interceptor swaps tensors inside each torch call,
so a thread that calls the plain model meanwhile sees nothing of it. A copy of the modules would not do, as code that
asks `layer is target` would go another way on it.

An executable cannot repeat Python side effects. So a forward may keep a computed tensor only in its result, its
arguments or a buffer, and may change other state only once, as a table that is built on first use does.
"""

import contextlib
import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..arguments import tree
from ..compat import compiling, private
from ..errors import CompileError
from ..guards import effects, origins
from ..guards.effects import Change
from ..guards.reach import Reach
from . import encoders
from .forward import Forward
from .intercept import Interceptor

_SET_ATTRIBUTE = nn.Module.__setattr__.__code__
_SEEDERS = ("manual_seed", "seed", "set_rng_state")
_REGISTER_BUFFER = nn.Module.register_buffer.__code__
PARTS_HINT = "or compile the parts that can be traced, as in `model.block = orchestrator.compile(model.block)`"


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


def dry_run(forward: Forward, listen: Callable[[bool], Interceptor]) -> DryRun:
    """`listen(again)` makes the interceptor for the first pass and, if that changed any state, for a second."""
    gradients = forward.mode != "inference"
    changes: list[Change] = []
    with (
        compiling.as_compiling(),
        encoders.as_in_eager(),
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
    ):
        try:
            first = _run_once(forward, listen(False), changes)
            if changed := [change.name for change in changes if change.matters]:
                count = len(changes)
                second = _run_once(forward, listen(True), changes)
                changed_again = [change.name for change in changes[count:] if change.matters]
                if changed_again or first.interceptor.computation() != second.interceptor.computation(
                    first.interceptor.constants
                ):
                    raise CompileError(
                        f"the forward at {forward_line(forward.model)} changes `{(changed_again or changed)[0]}`, "
                        f"which an executable cannot repeat; keep such state in a buffer, {PARTS_HINT}"
                    )
        finally:
            for change in reversed(changes):
                change.undo()
    return first


def keeps_tensor(place: str, name: str) -> CompileError:
    return CompileError(
        f"{place} keeps a computed tensor in {name}, which an executable cannot repeat; "
        f"return it or keep it in a buffer of fixed shape, {PARTS_HINT}"
    )


def _run_once(forward: Forward, interceptor: Interceptor, changes: list[Change]) -> DryRun:
    reach = Reach(forward.model, interceptor.call.values(tree.OPAQUE))
    interceptor.known = reach.seen
    args, kwargs, boxes = interceptor.call.rebuild(interceptor.inputs)
    before = [_identities(box) for box in boxes]
    tracker = _FunctionTracker(reach, interceptor)
    try:
        with tracker.following(), interceptor:
            result = _run_forward(forward, args, kwargs)
        if interceptor.failure:
            raise interceptor.failure
        leaves = tree.Leaves(boxes, interceptor.size_text)
        changed = [index for index, box in enumerate(boxes) if _identities(box) != before[index]]
        updates = [(index, leaves.outline_box(boxes[index])) for index in changed]
        outline = leaves.outline(result)
        assignments = tracker.assigned_buffers(leaves)
        with tracker.following():  # A hand-written backward runs in here.
            interceptor.finish(leaves.tensors, forward.update.loss_of(result) if forward.update else None)
    finally:
        tracker.restore_buffers()
        changes += (found := [*effects.changes(reach, tracker.assigned)])
    for change in found:
        leaves = tree.Leaves()
        leaves.outline(change.new)
        if any(map(interceptor.is_computed, leaves.tensors)):
            raise keeps_tensor(f"the forward at {forward_line(forward.model)}, or a hook,", f"`{change.name}`")
    return DryRun(interceptor, reach, outline, updates, assignments)


def _run_forward(forward: Forward, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`origins.users_line` knows this frame by its name."""
    return forward.model(*args, **kwargs) if forward.hooks else forward.model.forward(*args, **kwargs)


class _FunctionTracker:
    """Sees each Python function start, on this thread alone."""

    def __init__(self, reach: Reach, interceptor: Interceptor) -> None:
        self.assigned: set[str] = set()
        """The attributes that the forward has set on modules."""
        self._reach = reach
        self._interceptor = interceptor
        self._passed: dict[int, CodeType] = {}
        self._is_aside = False
        self._buffers: dict[tuple[int, str], tuple[dict[str, Any], str, Tensor]] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        debugger, collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # Its callbacks and finalizers would pass for the forward's own code.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(debugger)
            if collecting:
                gc.enable()

    def assigned_buffers(self, leaves: tree.Leaves) -> list[Assignment]:
        """Each new value becomes an output."""
        buffers = self._buffers.values()
        return [
            Assignment(table, name, old, leaves.outline(table[name]))
            for table, name, old in buffers
            if table[name] is not old
        ]

    def restore_buffers(self) -> None:
        for table, name, old in self._buffers.values():
            table[name] = old

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if id(code) in self._passed:
            return None
        if self._is_aside:
            return None
        if origins.is_aside(frame):
            self._is_aside, frame.f_trace_lines = True, False
            return self._on_aside
        if code is _SET_ATTRIBUTE or code is _REGISTER_BUFFER:
            with private.without_function_modes():
                self._on_assignment(frame)
            return None
        if code.co_filename == torch.random.__file__ and code.co_name in _SEEDERS:
            self._refuse(frame, lambda place: CompileError(f"{place} seeds torch, which an executable cannot repeat"))
        self._passed[id(code)] = code
        if not origins.is_neutral_file(code.co_filename):
            self._reach.enter(code, frame.f_globals)
        return None

    def _on_aside(self, frame: FrameType, event: str, arg: Any) -> Any:
        self._is_aside = event != "return"
        return self._on_aside

    def _on_assignment(self, frame: FrameType) -> None:
        """Refuse before the assignment is made, so that no other thread can find a placeholder there."""
        module, name, value = (frame.f_locals[variable] for variable in frame.f_code.co_varnames[:3])
        self.assigned.add(name)
        table = vars(module).get("_buffers", {})
        old = table.get(name)
        if not isinstance(value, Tensor) or value is old:
            return
        if old is not None and (old.shape, old.dtype) == (value.shape, value.dtype):
            self._buffers.setdefault((id(module), name), (table, name, old))
        elif self._interceptor.is_computed(value) and id(module) in self._reach.seen:
            self._refuse(frame, lambda place: keeps_tensor(place, f"`{type(module).__name__}.{name}`"))

    def _refuse(self, frame: FrameType, error_at: Callable[[str], CompileError]) -> None:
        self._interceptor.failure = error_at(origins.users_line(traceback.walk_stack(frame)))
        raise self._interceptor.failure


def _identities(box: Any) -> tuple[Any, ...]:
    keys, items, attributes = tree.contents(box)
    return keys, [*attributes], [*map(tree.Identity, (*items, *attributes.values()))]


def forward_line(model: nn.Module) -> str:
    code = getattr(type(model).forward, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(model).__name__
