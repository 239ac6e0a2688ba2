"""Replay: run the model's Python with no arithmetic, and check that it makes the calls of a recording.

Whatever steers the model (an attribute, a global, a file, the rank) shows in its calls, and whatever does not costs no
miss. Each call is answered with a placeholder of the recorded shape.
"""

import gc
import math
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import sizes, tree
from ..arguments.call import Shape
from ..compat import private
from ..guards import bytecode, origins
from ..notation import evaluate
from .dry_run import DryRun, dry_run
from .forward import Forward
from .intercept import LAYOUT_READS, RUN, SIZE_READS, SIZE_SLOT, Function, Interceptor, Step, Stop, replace

_SEQUENCES = {"tuple": tuple, "list": list}


class Recording(NamedTuple):
    """What a pointer holds."""

    shapes: list[Shape]
    hints: list[int]
    """The free sizes at which it was traced."""
    conditions: list[str]
    """What the free sizes must meet."""
    passes: list[list[Step]]
    """The steps of the forward and, if it changed state, of a second call. None at all if replay cannot vouch."""
    doubt: str | None
    """Why it cannot."""
    wanted: list[Shape]
    """The shapes that `dynamic` asked for, which may be freer than `shapes`."""
    parts: dict[str, str]
    """The recipe, to explain a miss."""


class Mismatch(Stop):
    """The model does not do what was recorded."""

    def __init__(self, reason: str, progress: int = 0) -> None:
        super().__init__(reason)
        self.progress = progress
        """How many steps matched."""


class Escaped(Mismatch):
    """The forward left a placeholder somewhere."""


class TellsFreeSizes(Mismatch):
    """As `isinstance(x.shape[0], int)` does. The trace took a path that the plain model does not."""


def replay(forward: Forward, recording: Recording, free: Sequence[int]) -> tuple[DryRun, list[str]]:
    """The run, and the conditions on the free sizes under which it holds. Raises `Mismatch`."""
    assumptions = sizes.Assumptions(free)
    run = _replay(forward, recording, assumptions)
    codes = [code for code in run.reach.entered.values() if free and origins.is_users_file(code.co_filename)]
    if any(map(bytecode.may_test_for_int, codes)):
        try:
            _replay(forward, recording, sizes.Assumptions(free, plain=True))
        except Mismatch as mismatch:
            raise TellsFreeSizes(f"the model treats a free size otherwise than an int, at {mismatch}") from None
    return run, [*assumptions.conditions]


def _replay(forward: Forward, recording: Recording, assumptions: sizes.Assumptions) -> DryRun:
    replayers: list[Replayer] = []

    def listen(again: bool) -> Replayer:
        replayers.append(Replayer(forward, recording.shapes, recording.passes[-again], assumptions))
        return replayers[-1]

    try:
        run = dry_run(forward, listen)
    except Exception as error:  # A real trace will say what is wrong, if anything is.
        raise Mismatch(f"replay raised {type(error).__name__}: {error}") from error
    placeholders = [reference for replayer in replayers for reference in replayer.let_go()]
    if any(reference() is not None for reference in placeholders):
        gc.collect()
        if any(reference() is not None for reference in placeholders):
            raise Escaped("the forward or a hook keeps a computed tensor")
    return run


class Replayer(Interceptor):
    def __init__(
        self, forward: Forward, shapes: list[Shape], steps: list[Step], assumptions: sizes.Assumptions
    ) -> None:
        super().__init__(forward)
        self._steps = steps
        self._position = 0
        self._assumptions = assumptions
        self._free_shapes: dict[int, Shape] = {}
        self._devices = {"cpu": torch.device("cpu"), "meta": forward.device, forward.device.type: forward.device}
        inputs = [
            self._placeholder(shape, tensor.stride() if self.call.exact else None, tensor.dtype, tensor.device.type)
            for shape, tensor in zip(shapes, self.call.inputs, strict=True)
        ]
        self._stand_in_for_inputs(inputs)

    def size_text(self, size: Any) -> str:
        return sizes.expression_of(size)

    def is_computed(self, tensor: Tensor) -> bool:
        return type(tensor) is private.Placeholder

    def let_go(self) -> list[Callable[[], Tensor | None]]:
        """Drop the placeholders. Any that a returned weak reference still reaches has escaped."""
        references = [weakref.ref(tensor) for tensor in self._tensors.values() if self.is_computed(tensor)]
        self._tensors, self.inputs = {}, []
        return [*references]

    def _read(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(tensor := args[0], Tensor):
            if shape := self._free_shapes.get(id(tensor)):
                if name in SIZE_READS:
                    return _read_size(name, torch.Size(map(self._assumptions.size, shape)), *args[1:], **kwargs)
                if name in LAYOUT_READS:
                    self._assumptions.pin()
            elif tensor.is_meta:
                args = (
                    private.Placeholder.of(tensor.shape, tensor.stride(), tensor.dtype, self.forward.device),
                    *args[1:],
                )
        return func(*args, **kwargs)

    def _step(self, function: Function, text: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        answer = self._match(text)
        if answer != RUN:
            result = self._answer(answer)
            self._note_computation(text)
            return result
        if self._sizes:
            args, kwargs = replace((args, kwargs), tree.SYMBOLIC, sizes.value_of)
        result = func(*args, **kwargs)
        self._name_constants(result)
        return result

    def _finish(self, text: str, outputs: list[Tensor], loss: Tensor | None) -> None:
        self._match(text)
        self._note_computation(text)

    def _match(self, text: str) -> Any:
        """The answer of the next step, if it is this one. Only `return` can match the last, so none is left over."""
        recorded, expressions, answer = self._steps[self._position]
        if text != recorded or expressions:
            free = self._assumptions.sizes
            expected = _fill(recorded, [evaluate(expression, free) for expression in expressions])
            found = _fill(text, [*map(sizes.value_of, self._sizes)])
            if found != expected:
                place = origins.users_line(traceback.walk_stack(sys._getframe()))
                raise Mismatch(f"{place}: cached {expected}, got {found}", self._position)
            if text == recorded:
                for expression, size in zip(expressions, self._sizes, strict=True):
                    if expression != (mine := sizes.expression_of(size)):
                        self._assumptions.assume(f"({expression}) == ({mine})")
            else:
                self._assumptions.pin()
        if self.doubt:
            raise Mismatch(self.doubt, self._position)
        self._position += 1
        return answer

    def _answer(self, answer: Any) -> Any:
        tag = answer[0]
        if tag == "new":
            tensor = self._placeholder(answer[1], answer[2], getattr(torch, answer[3]), answer[4])
            self._name_new(tensor, "t")
            return tensor
        if tag == "same":
            return self._tensors[answer[1]]
        if tag == "value":
            return answer[1]
        return (_SEQUENCES.get(tag) or getattr(torch.return_types, tag))([*map(self._answer, answer[1])])

    def _placeholder(self, shape: Shape, strides: Any, dtype: torch.dtype, device: str) -> Tensor:
        concrete: Any = shape
        if free := self._assumptions.sizes:
            concrete, strides = replace([shape, strides], str, lambda expression: evaluate(expression, free))
        tensor = private.Placeholder.of(concrete, strides, dtype, self._devices[device])
        if concrete != shape:
            self._free_shapes[id(tensor)] = shape
        return tensor


def _read_size(name: str, shape: torch.Size, dim: int | None = None) -> Any:
    if name in ("numel", "nelement"):
        return math.prod(shape)
    if name == "__len__":
        return shape[0]
    return shape if dim is None else shape[dim]


def _fill(text: str, values: list[Any]) -> str:
    return text.replace("%", "%%").replace(SIZE_SLOT, "%r") % tuple(values)
