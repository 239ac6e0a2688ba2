"""The objects that an expression stands for in a running frame, found without running any of the user's code."""

import functools
import gc
import inspect
import weakref
from collections import deque
from collections.abc import Iterable
from types import FrameType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..compat import frames, private, purity
from . import bytecode, natives
from .bytecode import Expression
from .snapshot import ABSENT, read_field

CANNOT_TELL: Any = object()
"""Stands for a value that only running the code would give."""
NEW: Any = object()
"""Stands for what the line itself makes, which is not shared, though what it holds may be."""

_SIMPLE_KEYS = (str, int, bool, type(None))
_MAY_HAVE_AN_OUT = (np.ufunc, type(np.clip))
_COPIERS = ("list", "dict", "set", "sorted", "tuple")


def values_of(expression: Expression | None, frame: FrameType) -> list[Any]:
    """All that `expression` may be on the frame's present line."""
    assert expression
    match expression:
        case Expression("constant", value):
            return [value]
        case Expression("variable", name):
            return [frame.f_locals[name]] if name in frame.f_locals else []
        case Expression("global", name):
            return [frame.f_globals.get(name, frame.f_builtins.get(name, ABSENT))]
        case Expression("attribute", name, of):
            return [_attribute(owner, name) for owner in values_of(of, frame)]
        case Expression("item", key, of):
            keys = values_of(key, frame)
            return [item for owner in values_of(of, frame) for item in _items(owner, keys)]
        case Expression("call", _, of, arguments):
            assert of
            return _results(of, arguments, frame)
    return [NEW if expression.kind == "new" else CANNOT_TELL]


def own_attributes(owner: Any) -> dict[str, Any]:
    """The object's `__dict__`, past any `__getattribute__` of its class. Empty if it has none."""
    try:
        found = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def classes_behind(owner: Any) -> list[type]:
    """Those in which `getattr` looks, but for torch's and for those that nobody looks inside."""
    kinds = (*(owner.__mro__ if issubclass(type(owner), type) else ()), *type(owner).__mro__)
    return [
        kind
        for kind in filter(natives.is_python_class, kinds)
        if not natives.is_torchs_class(kind) and not natives.is_machinery(kind)
    ]


def parts_of(value: Any) -> Iterable[Any]:
    """What a container or a wrapper of functions holds."""
    kind: Any = type(value)
    if issubclass(kind, dict):
        return [*dict.values(value), *(key for key in [*dict.keys(value)] if type(key) is not weakref.ref)]
    for base in frames.FROZEN_DICT:
        if issubclass(kind, base):
            return [*base.values(value), *base.keys(value)]
    if kind is MappingProxyType:
        return gc.get_referents(value)  # The mapping behind it, which its owner can change.
    if kind is slice:
        return value.start, value.stop, value.step
    if issubclass(kind, (list, tuple, set, frozenset, deque)):
        return [*value]
    if kind is MethodType:
        return value.__func__, value.__self__
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if issubclass(kind, (staticmethod, classmethod)):
        return (value.__func__,)
    return (value.fget, value.fset) if issubclass(kind, property) else ()


def _attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    attributes = own_attributes(owner)
    if name == "__dict__":
        return attributes
    if name == "__class__" and owner is not CANNOT_TELL:
        return kind
    if name in attributes:
        return attributes[name]
    if owner is CANNOT_TELL or issubclass(kind, (Tensor, np.ndarray)):  # As with `x.data`, a write reaches the owner.
        return owner
    for table in private.OWNED_TABLES if issubclass(kind, nn.Module) else ():
        if name in attributes.get(table, ()):
            return attributes[table][name]
    found = inspect.getattr_static(owner, name, CANNOT_TELL)
    if type(found) is MemberDescriptorType:
        return read_field(owner, name)
    return CANNOT_TELL if inspect.isdatadescriptor(found) else found


def _items(owner: Any, keys: list[Any]) -> Iterable[Any]:
    kind = type(owner)
    if issubclass(kind, dict):
        if len(keys) == 1 and type(keys[0]) in _SIMPLE_KEYS:
            return [dict.get(owner, keys[0], ABSENT)]
        return [*dict.values(owner)]
    if kind in frames.FROZEN_DICT:
        return [*owner.values()]
    if kind in (list, tuple, deque):
        return [*owner]
    if issubclass(kind, (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)):
        return [item for table in private.OWNED_TABLES for item in vars(owner)[table].values()]
    return [owner if issubclass(kind, (Tensor, np.ndarray)) else CANNOT_TELL]


def _results(callee: Expression, arguments: tuple[Expression, ...], frame: FrameType) -> list[Any]:
    """What a call may return. Only layers, built-in functions and the methods of tensors and dicts can be told."""
    match callee:
        case Expression("global", "super"):
            return values_of(Expression("variable", frame.f_code.co_varnames[0]), frame)
        case Expression("global", "vars") if arguments:
            return [*map(own_attributes, values_of(arguments[0], frame))]
        case Expression("global", name) if name in _COPIERS and name not in frame.f_globals:
            return [NEW]
        case Expression("global", "type") if len(arguments) == 1:
            return [_attribute(value, "__class__") for value in values_of(arguments[0], frame)]
        case Expression("global", "getattr") if len(arguments) == 2 and arguments[1].kind == "constant":
            return values_of(Expression("attribute", arguments[1].name, arguments[0]), frame)
    if (called := values_of(callee, frame)) and all(issubclass(type(each), nn.Module) for each in called):
        return [NEW]
    if callee.kind != "attribute":
        return [CANNOT_TELL]
    defaults = [value for argument in arguments[1:] for value in values_of(argument, frame)]
    return [each for owner in values_of(callee.of, frame) for each in _method_results(owner, callee.name, defaults)]


def _method_results(owner: Any, name: str, defaults: list[Any]) -> list[Any]:
    kind = type(owner)
    if issubclass(kind, Tensor):
        return [owner]
    if (
        kind is str
        or (owner is NEW and hasattr(Tensor, name))
        or (issubclass(kind, ModuleType) and owner.__name__.partition(".")[0] == "torch")
    ):
        return [NEW]
    if kind is dict and name in ("get", "setdefault", "pop", "copy"):
        return [NEW] if name == "copy" else [*owner.values(), *defaults]
    return [CANNOT_TELL]


def written_by_numpy(call: Expression, frame: FrameType) -> tuple[Expression, ...]:
    """The arguments that may be an `out`, by keyword or past the operands, or the first of `ufunc.at`."""
    assert call.of
    if "out" in bytecode.mentioned(frame.f_code):
        return call.arguments
    if call.of.kind == "attribute" and call.of.name == "at":
        return call.arguments[:1]
    if call.of.kind == "attribute" and np.ndarray in map(type, values_of(call.of.of, frame)):
        return call.arguments[1:]  # As in `array.cumsum(0, None, array)`.
    functions = [each for each in values_of(call.of, frame) if type(each) in _MAY_HAVE_AN_OUT]
    places = [place for place in map(_place_of_out, functions) if place is not None]
    return call.arguments[min(places) :] if places else ()


@functools.lru_cache(maxsize=256)
def _place_of_out(function: Any) -> int | None:
    if type(function) is np.ufunc:
        return function.nin
    try:
        names = [*inspect.signature(function).parameters]
    except ValueError:  # In older releases, `dot` and `concatenate` have no signature.
        return 2
    return names.index("out") if "out" in names else None


def entry_of(target: Expression, owner: Any, frame: FrameType) -> tuple[dict[Any, Any] | None, list[Any]]:
    """The dict that an assignment writes to, if there is one, and the keys that it may use."""
    if target.kind == "global":
        return owner, [target.name]
    if target.kind == "item":
        return (owner if type(owner) is dict else None), values_of(target.name, frame)
    attributes = own_attributes(owner)
    kind = type(owner)
    # A class may store its attributes elsewhere, as a dict that answers to `d.key` does.
    has_own_way = issubclass(kind, (type, dict)) or not kind.__dictoffset__
    is_plain = not has_own_way and not _is_slot(owner, target.name)
    return (attributes if is_plain and owner is not CANNOT_TELL else None), [target.name]


def _is_slot(owner: Any, name: str) -> bool:
    """Whether the class itself handles the attribute, as with a slot, a property or a tensor's `data`."""
    return any(hasattr(type(vars(base).get(name)), "__set__") for base in type(owner).__mro__)


def holds_a_buffer(module: Any, name: str) -> bool:
    return name in vars(module)[purity.BUFFER_TABLE]


def name_of(expression: Expression | None) -> str:
    """The last name in an expression, for messages."""
    while expression and expression.kind in ("item", "call"):
        expression = expression.of
    name = expression and expression.name
    return name if isinstance(name, str) and name not in natives.LOOKUPS else "an object"
