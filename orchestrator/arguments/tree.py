"""Nested arguments and results, taken apart into tensors and a hashable outline, and put together again.

torch's pytree knows only registered classes. This walks any list, dict, tuple, dataclass or plain object, so
transformers' outputs and caches need no special case. An outline is one of:

    3                                               the tensor at that index
    (VALUE, type, value)                            a constant, compared by value
    (OPAQUE, Identity)                              anything else, compared by identity
    (SIZE, expression)                              a free size, in a result
    (TUPLE, type, items)
    (BOX, type, keys, items, names, attributes)     something mutable: a list, a dict or an object
    (AGAIN, 2)                                      the box at that index, met before
    (LOOSE, type, role, ...)                        an argument whose value is left out; see `loose.py`
"""

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .disguises import DISGUISED

Outline = Any
VALUE, OPAQUE, SIZE, TUPLE, BOX, AGAIN, LOOSE = "value", "opaque", "size", "tuple", "box", "again", "loose"
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, *DISGUISED)
_CONSTANTS = {type(None), bool, int, str, bytes, type(...), torch.dtype, torch.device, torch.memory_format}


class Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class _Keys(tuple[Any, ...]):
    """The keys of a dict, where not all are strings. A forward can tell `1` from `1.0` and `True`, so this does too."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) is _Keys and tuple.__eq__(self, other) and all(map(_are_alike, self, other, strict=False))

    def __ne__(self, other: object) -> bool:
        return not self == other


def _are_alike(first: Any, second: Any) -> bool:
    """Whether two keys that are equal differ in nothing else."""
    kind = type(first)
    if first is second or kind is not type(second):
        return first is second
    if isinstance(first, tuple):
        return all(map(_are_alike, first, second, strict=False))
    return kind in _CONSTANTS or (isinstance(first, (float, complex, np.generic)) and repr(first) == repr(second))


class Leaves:
    """Collects the distinct tensors and boxes of the values that it outlines."""

    __slots__ = ("_indices", "_size_text", "boxes", "tensors", "values")
    numbers: Sequence[float] = ()
    """The loose ones, on which a binding has conditions."""

    def __init__(self, boxes: Sequence[Any] = (), size_text: Callable[[Any], str] = str) -> None:
        self.tensors: list[Tensor] = []
        self.values: list[Any] = []
        """All else that it has met, with the keys of dicts, in order."""
        self.boxes = [*boxes]
        self._indices = {id(box): index for index, box in enumerate(boxes)} if boxes else {}
        self._size_text = size_text

    def outline(self, value: Any) -> Outline:
        if isinstance(value, Tensor):
            index = self._indices.setdefault(id(value), len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(value)
            return index
        self.values.append(value)
        kind: Any = type(value)
        if kind in _CONSTANTS:
            return VALUE, kind, value
        if kind is float or kind is complex:
            # It is compared as text, since 0.0 == -0.0. A NaN is kept too, since a container finds one by its identity.
            return (VALUE, kind, repr(value)) if value == value else (VALUE, kind, repr(value), value)
        if isinstance(value, tuple):
            if kind is not tuple and getattr(value, "__dict__", None):  # A copy would lack its attributes.
                return OPAQUE, Identity(value)
            return TUPLE, kind, tuple(map(self.outline, value))
        if kind in SYMBOLIC:
            return SIZE, self._size_text(value)
        if isinstance(value, np.generic):
            return VALUE, kind, value, value.tobytes()
        if kind is range:
            return VALUE, kind, value, repr(value)  # Two with the same items are equal, whatever their ends.
        if id(value) in self._indices:
            return AGAIN, self._indices[id(value)]
        if _slots(kind) is None:
            return OPAQUE, Identity(value)
        self._indices[id(value)] = len(self.boxes)
        self.boxes.append(value)
        return self.outline_box(value)

    def outline_box(self, box: Any) -> Outline:
        keys, items, attributes = contents(box)
        self.values += keys
        if keys and {*map(type, keys)} != {str}:
            keys = _Keys(keys)
        inside = self.outline
        return BOX, type(box), keys, (*map(inside, items),), (*attributes,), (*map(inside, attributes.values()),)


class Builder:
    """Builds values from outlines. `boxes` starts as the boxes that the outlines may refer to, and grows.

    `size` is given the expression of a free size, and `loose` the builder and the outline of a loose argument.
    """

    __slots__ = ("_loose", "_size", "_tensors", "boxes")

    def __init__(
        self, tensors: Sequence[Any], boxes: Sequence[Any] = (), size: Callable[[str], Any] = str, loose: Any = None
    ) -> None:
        self.boxes = [*boxes]
        self._tensors = tensors
        self._size, self._loose = size, loose

    def build(self, outline: Outline) -> Any:
        if type(outline) is int:
            return self._tensors[outline]
        tag, detail = outline[0], outline[1]
        if tag == VALUE:
            if detail is float or detail is complex:
                return outline[3] if outline[3:] else detail(outline[2])
            return outline[2]
        if tag == TUPLE:
            items = [*map(self.build, outline[2])]
            # A class of Python's may have a constructor of its own, and a native one must use its own.
            is_native = detail.__module__ in ("builtins", "torch", "torch.return_types")
            return detail(items) if is_native else tuple.__new__(detail, items)
        if tag == BOX:
            box = _base(detail).__new__(detail)
            self.boxes.append(box)
            self.put(box, outline)
            return box
        if tag == AGAIN:
            return self.boxes[detail]
        if tag == LOOSE:
            return self._loose(self, outline)
        return self._size(detail) if tag == SIZE else detail.value

    def fill(self, box: Any, outline: Outline) -> None:
        """Make `box` hold what the outline says, past any `__setattr__` or `__setitem__` of its class."""
        base = _base(outline[1])
        if issubclass(base, (list, dict)):
            base.clear(box)
        if (namespace := getattr(box, "__dict__", box)) is not box:
            namespace.clear()
        for name in _slots(outline[1]) or ():
            if hasattr(box, name):
                object.__delattr__(box, name)
        self.put(box, outline)

    def put(self, box: Any, outline: Outline) -> None:
        """The same for a box that is empty."""
        _, kind, keys, items, names, attributes = outline
        if keys:
            put_item = _base(kind).__setitem__
            for at, key in enumerate(keys):
                put_item(box, key, self.build(items[at]))
        elif items:
            list.extend(box, [*map(self.build, items)])
        if names:
            slots, namespace = _slots(kind) or (), getattr(box, "__dict__", {})
            for at, name in enumerate(names):
                if name in slots or name == "__dict__":
                    object.__setattr__(box, name, self.build(attributes[at]))
                else:
                    namespace[name] = self.build(attributes[at])


def contents(box: Any) -> tuple[tuple[Any, ...], Sequence[Any], dict[str, Any]]:
    """The keys, items and attributes of a box."""
    attributes = getattr(box, "__dict__", {})
    if attributes is box:  # A dict that answers to `d.key` by being its own `__dict__`.
        attributes = {"__dict__": box}
    kind: Any = type(box)
    if slots := _slots(kind):
        attributes = attributes | {name: getattr(box, name) for name in slots if hasattr(box, name)}
    if isinstance(box, dict):
        base = _base(kind)
        return (*base.keys(box),), (*base.values(box),), attributes
    return (), (*list.__iter__(box),) if isinstance(box, list) else (), attributes


def walk(outline: Outline, path: str) -> Iterator[tuple[str, Outline]]:
    """Every part of an outline, the whole first, with the Python expression that reaches it."""
    yield path, outline
    for inner_path, inner in children(outline, path):
        yield from walk(inner, inner_path)


def children(outline: Outline, path: str) -> Iterator[tuple[str, Outline]]:
    if type(outline) is int:
        return
    if outline[0] == TUPLE:
        for index, item in enumerate(outline[2]):
            yield f"{path}[{index}]", item
    elif outline[0] == BOX:
        _, _, keys, items, names, attributes = outline
        for key, item in zip(keys or range(len(items)), items, strict=True):
            yield f"{path}[{key!r}]", item
        for name, attribute in zip(names, attributes, strict=True):
            yield f"{path}.{name}", attribute


def stands_alone(outline: Outline) -> bool:
    """Whether it holds no tensor, and no box that was met before."""
    return not any(type(part) is int or part[0] == AGAIN for _, part in walk(outline, ""))


def paired(first: Outline, second: Outline) -> list[tuple[int, int]]:
    """The two numbers of each tensor that both outlines have at the same path."""
    parts = dict(walk(second, ""))
    return [(part, parts[path]) for path, part in walk(first, "") if type(part) is type(parts.get(path)) is int]


def slot_names(kind: type) -> list[str]:
    names = (
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, value in vars(base).items()
        if type(value) is MemberDescriptorType
    )
    return [*names]


@functools.lru_cache(maxsize=1024)
def _base(kind: type) -> Any:
    return next(base for base in (OrderedDict, dict, list, SimpleNamespace, object) if issubclass(kind, base))


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> tuple[str, ...] | None:
    """The attributes that instances keep outside `__dict__`, or None if they are no boxes."""
    slots = slot_names(kind)
    if issubclass(kind, defaultdict):
        return ("default_factory", *slots)
    if hasattr(kind, "__del__"):  # A copy would close what both share as it is dropped.
        return None
    is_plain = kind.__new__ is object.__new__ and kind is not object and not issubclass(kind, Callable)  # type: ignore[arg-type]
    return tuple(slots) if is_plain or _base(kind) is not object else None
