"""Arguments whose stand-ins would not do.

In a dry run the forward is given stand-ins for its tensors and copies of its other arguments. It could tell the
difference if it compared one with an object of its own, or read an attribute that was put on a tensor. The
functions here judge one line of a dry run, and the guard judges each later call.
"""

from collections.abc import Sequence
from itertools import product
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ..arguments.tree import SYMBOLIC, Leaves
from . import bytecode, origins
from .bytecode import Expression, Use
from .places import CANNOT_TELL, NEW, parts_of, values_of
from .reach import Reach

_STAND_INS = "orchestrator.capture"
"""The package that has their classes."""
_TYPE, _GETATTR, _ISINSTANCE = (Expression("global", name) for name in ("type", "getattr", "isinstance"))


class ArgumentGuard:
    """With no `reach`, as for an export, it lets all pass."""

    def __init__(self, reach: Reach | None = None, box_types: Sequence[type] = ()) -> None:
        self._names = reach.names if reach else set()
        kinds = {*box_types}
        codes = filter(origins.is_users, reach.entered.values()) if reach else ()
        if (reach and reach.has_tensors_as_keys) or any(bytecode.has(code, "IS_OP") for code in codes):
            kinds |= {Tensor, nn.Parameter}
        self._held = {identity for identity, value in reach.seen.items() if type(value) in kinds} if reach else set()
        self._held |= reach.weak_keys if reach else set()
        self._asks_for_parameters = "Parameter" in self._names
        self._opens_tensors = bool(reach and reach.opens_tensors)

    def objection(self, leaves: Leaves) -> str | None:
        """This runs on every call."""
        if self._held and not self._held.isdisjoint(map(id, (*leaves.tensors, *leaves.boxes))):
            return "it is given an object that it also holds, and could tell that from a copy"
        for tensor in leaves.tensors:
            if (own := tensor.__dict__) and (names := own if self._opens_tensors else self._names.intersection(own)):
                return f"it may read `{min(names)}`, which is an attribute of an input tensor"
            if type(tensor) is nn.Parameter and self._asks_for_parameters:
                return "it may ask whether an input is a Parameter, and this one is"
        return None


def may_identify(copies: dict[int, Any], frame: FrameType) -> bool:
    """Whether the present line may ask if one of these `copies`, which are by id, `is` something equal to it."""
    uses = bytecode.uses_by_line(frame.f_code).get(frame.f_lineno, ())
    sides = [values_of(use.target, frame) for use in uses if use.action == "identify"]
    kinds = {*map(type, copies.values())}

    def may_be_one(copy: Any, other: Any) -> bool:
        if _is_unknown(copy):
            return _is_unknown(other) or type(other) in kinds
        return id(copy) in copies and (_is_unknown(other) or _may_be_equal(copy, other))

    return any(
        may_be_one(one, other) or may_be_one(other, one)
        for left, right in zip(sides[::2], sides[1::2], strict=False)
        for one, other in product(left, right)
    )


def may_tell_a_stand_in(use: Use, frame: FrameType) -> bool:
    """Whether this use may ask for the identity or the exact type of what stands for a loose argument."""
    values = values_of(use.target, frame) if use.action == "identify" else _given_to_type(use, frame)
    return any(_is_unknown(value) or type(value) in SYMBOLIC or is_a_stand_in(value) for value in values)


def may_tell_a_parameter(parameters: set[int], use: Use, frame: FrameType) -> bool:
    """Whether this use may ask for the class of one of these stand-ins, which are given by id."""
    target, values = use.target, _given_to_type(use, frame)
    if use.action == "read" and target.kind == "attribute" and target.name == "__class__":
        values = values_of(target.of, frame)
    elif use.action == "call" and target.of == _GETATTR and Expression("constant", "__class__") in target.arguments:
        values = values_of(target.arguments[0], frame)
    elif use.action == "call" and target.of == _ISINSTANCE and len(target.arguments) == 2:
        # As in `isinstance(x, type(self.weight))`. Code that names the class is left to the `ArgumentGuard`.
        asked = [kind for each in values_of(target.arguments[1], frame) for kind in (each, *parts_of(each))]
        values = values_of(target.arguments[0], frame) if any(kind is nn.Parameter for kind in asked) else []
    return any(_is_unknown(value) or id(value) in parameters for value in values)


def is_a_stand_in(value: Any) -> bool:
    return type(value).__module__.startswith(_STAND_INS)


def _given_to_type(use: Use, frame: FrameType) -> list[Any]:
    if use.action == "call" and use.target.of == _TYPE:
        return [value for argument in use.target.arguments for value in values_of(argument, frame)]
    return [CANNOT_TELL] if use.action == "pass on" and use.target == _TYPE else []


def _may_be_equal(first: Any, second: Any) -> bool:
    """A tuple may hold tensors, so only the plainest values are compared."""
    return type(first) is type(second) and (type(first) not in (str, bytes, int, float) or first == second)


def _is_unknown(value: Any) -> bool:
    """What a line makes, as by calling a layer, may be what it was given."""
    return value is CANNOT_TELL or value is NEW
