"""Replay: run the model's Python with no arithmetic, and check that it makes the calls of a recording.

Whatever steers the model (an attribute, a global, a file, the rank) shows in its calls, and whatever does not costs no
miss. Each call is answered with a placeholder of the recorded shape.
"""

import gc
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import layouts, sizes, tree
from ..arguments.call import Shape
from ..compat import private
from ..errors import Obstacle
from ..guards import bytecode, origins
from ..guards.effects import Halt, Stop
from ..notation import evaluate, name_of
from .calls import Function, replace, tensors_in, written_by
from .dry_run import DryRun, begun_again_as_needed, dry_run
from .forward import Forward
from .intercept import LAYOUT_READS, RUN, SIZE_READS, SIZE_SLOT, Interceptor, Step

CARRIED_PART = "carried numbers"
_META = torch.device("meta")
_DEVICE_READS = frozenset({"device", "get_device", "is_cpu", "is_cuda", "is_meta", "_parse_to"})
_SEQUENCES = {"tuple": tuple, "list": list}


class Evidence(NamedTuple):
    """The steps that led to an obstacle."""

    passes: list[list[Step]]
    is_enough: bool
    """Whether to have made these steps is to have met the obstacle. Otherwise replay meets it by itself."""


class Verdict(NamedTuple):
    """That a forward cannot be compiled."""

    place: str
    """The line, with only the last part of its file's path, since the cache holds no paths."""
    cause: str
    steps_are_enough: bool
    is_about_shapes: bool
    code: int | None = None
    """Where the steps are enough: a checksum of the user's functions that have run by the last of them."""


class Recording(NamedTuple):
    """What a pointer holds. Earlier releases that share the cache read these very fields, so none can be added."""

    shapes: list[Shape]
    hints: list[int]
    """The free sizes at which it was traced."""
    conditions: list[str]
    """What the free sizes must meet."""
    passes: list[list[Step]]
    """The steps of the forward and, if it changed state, of a second call. None at all if replay cannot vouch."""
    doubt: str | Verdict | None
    """Why it cannot. A verdict means that the recording leads to no executable, and shows that there can be none."""
    wanted: list[Shape]
    """The shapes that `dynamic` asked for, which may be freer than `shapes`."""
    parts: dict[str, str]
    """The recipe, to explain a miss. Under `CARRIED_PART` are the paths of any numbers that the executable takes."""

    @property
    def carried(self) -> list[str]:
        return self.parts[CARRIED_PART].split("\n") if CARRIED_PART in self.parts else []

    @property
    def verdict(self) -> Verdict | None:
        return Verdict(*self.doubt) if isinstance(self.doubt, (tuple, list)) else None


class Mismatch(Stop):
    """The model does not do what was recorded."""

    def __init__(self, reason: str, progress: int = 0) -> None:
        super().__init__(reason)
        self.progress = progress
        """How many steps matched."""


class Failed(Mismatch):
    """The forward has raised an error."""


class OtherCode(Mismatch):
    """A verdict's steps have been made, but by other functions than those that it was passed on."""

    def __init__(self, code: int, progress: int) -> None:
        super().__init__("the forward that had to run plainly has been changed", progress)
        self.code = code


class TellsFreeSizes(Mismatch):
    """As `type(x.shape[0]) is int` does. The trace took a path that the plain model does not."""


def replay(forward: Forward, recording: Recording, free: Sequence[int]) -> tuple[DryRun, list[str]]:
    """The dry run, and the conditions on the free sizes under which it holds. Raises `Mismatch` or `Obstacle`."""
    assumptions = sizes.Assumptions(free)
    run = _replay(forward, recording, assumptions)
    if free and any(
        origins.is_users(code) and bytecode.may_tell_free_sizes(code) for code in run.reach.entered.values()
    ):
        try:
            _replay(forward, recording, sizes.Assumptions(free, plain=True))
        except Mismatch as mismatch:
            raise TellsFreeSizes(f"the model treats a free size otherwise than an int, at {mismatch}") from None
    return run, [*assumptions.conditions]


@begun_again_as_needed
def _replay(forward: Forward, recording: Recording, assumptions: sizes.Assumptions) -> DryRun:
    replayers: list[Replayer] = []
    verdict = recording.verdict

    def intercept(is_second: bool) -> Replayer:
        steps = recording.passes[-1] if is_second else recording.passes[0]
        replayers.append(Replayer(forward, recording.shapes, steps, assumptions, verdict))
        return replayers[-1]

    try:
        run = dry_run(forward, intercept)
    except Obstacle as obstacle:
        obstacle.is_about_shapes = bool(verdict and verdict.is_about_shapes)
        raise
    except Exception as error:  # A real trace will say what is wrong, if anything is.
        raise Failed(f"replay raised {type(error).__name__}: {error}") from error
    placeholders = [reference for replayer in replayers for reference in replayer.let_go()]
    if any(reference() is not None for reference in placeholders):
        gc.collect()
        if any(reference() is not None for reference in placeholders):
            raise Obstacle(forward.line, "it keeps a computed tensor, which an executable cannot repeat")
    return run


class Replayer(Interceptor):
    def __init__(
        self,
        forward: Forward,
        shapes: list[Shape],
        steps: list[Step],
        assumptions: sizes.Assumptions,
        verdict: Verdict | None,
    ) -> None:
        super().__init__(forward)
        self._steps = steps
        self._position = 0
        self._verdict = verdict if verdict and verdict.steps_are_enough else None
        self._placeholders: dict[int, torch.device] = {}  # By id, the device on which each is said to be.
        self._spoilt: set[int] = set()  # The addresses of constants that a call which was not run has written to.
        self._assumptions = assumptions
        self._free_shapes: dict[int, Shape] = {}
        self._devices = {"cpu": torch.device("cpu"), "meta": forward.device, forward.device.type: forward.device}
        inputs = zip(shapes, self._input_strides(shapes), self.call.inputs, strict=True)
        made = [self._placeholder(shape, strides, each.dtype, each.device.type) for shape, strides, each in inputs]
        self._stand_in_for_arguments(made, assumptions)

    def size_text(self, size: Any) -> str:
        return sizes.expression_of(size)

    def is_computed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._placeholders

    def is_constant(self, tensor: Tensor) -> bool:
        return self._names.get(id(tensor), "t")[0] == "c" and _address(tensor) not in self._spoilt

    def let_go(self) -> list[Callable[[], Tensor | None]]:
        """Drop the placeholders. Any that a returned weak reference still reaches has escaped."""
        references = [weakref.ref(tensor) for tensor in self._tensors.values() if self.is_computed(tensor)]
        self._tensors, self.inputs, self.stand_ins, self._placeholders = {}, [], [], {}
        return [*references]

    def _read(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(tensor := args[0], Tensor):
            if shape := self._free_shapes.get(id(tensor)):
                if name in SIZE_READS:
                    return _read_size(name, torch.Size(map(self._assumptions.size, shape)), *args[1:], **kwargs)
                if name in LAYOUT_READS:
                    self._assumptions.pin()
            if name in _DEVICE_READS and tensor.is_meta:
                device = self._placeholders.get(id(tensor), self.forward.device)
                args = (private.Placeholder.of((), (), tensor.dtype, device), *args[1:])
        return func(*args, **kwargs)

    def _step(self, function: Function, text: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        answer = self._match(text)
        if answer != RUN:
            if self.constants and (function.short_name.endswith("_") or "out" in kwargs):
                written = written_by(function, args, kwargs)
                self._spoilt |= {_address(tensor) for tensor in written if not self.is_computed(tensor)}
            if function.is_custom_operator:
                self._require_same_results(function, answer, func, args, kwargs)
            result = self._answer(answer)
            self._note_computation(text)
            return result
        if self._sizes:
            args, kwargs = replace((args, kwargs), tree.SYMBOLIC, sizes.value_of)
        result = func(*args, **kwargs)
        self._name_constants(result)
        return result

    def _require_same_results(
        self, function: Function, answer: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """The executable calls the operator's present body, but relies on what its fake function once said."""
        args, kwargs = replace((args, kwargs), tree.SYMBOLIC, sizes.value_of)
        args, kwargs = replace((args, kwargs), Tensor, lambda tensor: tensor.detach().to("meta"))
        found = [([*each.shape], [*each.stride()], name_of(each.dtype)) for each in tensors_in(func(*args, **kwargs))]
        free = self._assumptions.sizes
        recorded = [(*replace(part[1:3], str, lambda size: evaluate(size, free)), part[3]) for part in _new_in(answer)]
        if found != recorded:
            raise Mismatch(f"{self._place()}: {function.name} gave {recorded}, and now gives {found}", self._position)

    def _finish(self, text: str, outputs: list[Tensor], loss: Tensor | None) -> None:
        self._match(text)
        self._note_computation(text)

    def _match(self, text: str) -> Any:
        """The answer of the next step, if it is this one. Only `return` can match the last, so none is left over."""
        if self._position == len(self._steps):  # Only a verdict's steps end before the forward does.
            self._confirm_verdict()
            raise Mismatch(f"{self._place()}: the forward now goes on past what stopped it", self._position)
        recorded, expressions, answer = self._steps[self._position]
        if text != recorded or expressions:
            free = self._assumptions.sizes
            expected = _fill(recorded, [evaluate(expression, free) for expression in expressions])
            found = _fill(text, [*map(sizes.value_of, self._sizes)])
            if found != expected:
                place = self._place() or self.forward.line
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
        if self._position == len(self._steps):
            self._confirm_verdict()
        return answer

    def _confirm_verdict(self) -> None:
        if verdict := self._verdict:
            if (code := bytecode.checksum(filter(origins.is_users, self.reach.entered.values()))) != verdict.code:
                raise OtherCode(code, self._position)
            places = (self._place() or "", self.forward.line, verdict.place)
            raise Halt(next(place for place in places if place.endswith(verdict.place)), verdict.cause)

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
        # A subclass would show in `type(x)`. On the meta device it has no data, and `_read` hides where it is.
        with private.without_function_modes():
            tensor = (
                torch.empty(concrete, dtype=dtype, device=_META)
                if strides is None
                else torch.empty_strided(concrete, strides, dtype=dtype, device=_META)
            )
        self._placeholders[id(tensor)] = self._devices[device]
        if concrete != shape:
            self._free_shapes[id(tensor)] = shape
        return tensor


def _new_in(answer: Any) -> list[Any]:
    """The parts of an answer that describe new tensors."""
    if answer[0] in ("new", "same", "value"):
        return [answer] if answer[0] == "new" else []
    return [part for inner in answer[1] for part in _new_in(inner)]


def _address(tensor: Tensor) -> int:
    with private.without_function_modes():
        return layouts.address_of(tensor)


def _read_size(name: str, shape: torch.Size, dim: int | None = None) -> Any:
    if name in ("numel", "nelement"):
        return math.prod(shape)
    if name == "__len__":
        return shape[0]
    return shape if dim is None else shape[dim]


def _fill(text: str, values: list[Any]) -> str:
    return text.replace("%", "%%").replace(SIZE_SLOT, "%r") % tuple(values)
